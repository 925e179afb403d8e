"""Any update: what it may contain, take and return."""

from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from tensordict import TensorDict, lazy_stack, tensorclass
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchrl import objectives
from torchrl.modules import GRUModule, LSTMModule, set_recurrent_mode

import rlnb
from rlnb.benchmarks.updates import learner, make_batch
from tests.losses import builders
from tests.recording.twins import batch_of, error_of, network, trainer, twins


@pytest.mark.parametrize(
    ("agent", "losses"),
    [
        *((name, objectives) for name in ["DQN", "SAC", "PPO", "DDPG", "TD3", "IQL", "CQL"]),
        *((name, objectives) for name in ["REDQ", "CrossQ"]),
        *((name, rlnb) for name in ["DQN", "SAC", "TD3"]),
    ],
)
def test_losses(agent, losses):
    def script(wrap):
        loss, optimizer, update = learner(agent, losses, losses, width=8, fused=losses is rlnb)
        update = wrap(update)
        for _ in range(5):
            batch = make_batch(agent, 6)
            yield update(batch), batch, loss, optimizer

    assert twins(script).replayed == 3


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(2, 3, num_layers=2)

    def forward(self, x):
        with torch.no_grad():
            frozen = self.rnn(x.view(-1, 1, 2))[0]
        return (self.rnn(x.view(-1, 1, 2))[0] + frozen).view(len(x), 6)[:, :4]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()

    def forward(self, x):
        with torch.no_grad():
            frozen = self.layer(x[None])  # takes a fused kernel of its own
        return (self.layer(x[None]) + frozen)[0]


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: 2 * gradient)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


LAYERS = {
    "dropout": lambda: [nn.Dropout(0.3)],
    "batch norm": lambda: [nn.BatchNorm1d(4)],
    "layer norm": lambda: [nn.LayerNorm(4), nn.GELU(), nn.SiLU(), nn.ELU(), nn.LeakyReLU()],
    "convolution": lambda: [
        *(nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4)),
        *(nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Flatten()),
    ],
    "lstm": lambda: [Recurrent(nn.LSTM)],
    "gru": lambda: [Recurrent(nn.GRU)],
    "attention": lambda: [Attention()],
    "spectral norm": lambda: [nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))],
    "own gradient": lambda: [Calling(Doubled.apply)],
    "checkpoint": lambda: [
        Calling(lambda x: checkpoint(torch.sin, x, use_reentrant=False, preserve_rng_state=False))
    ],
    "indexing": lambda: [Calling(lambda x: x[:, [3, 0, 0, 1]] * torch.tensor([1.0, 2, 3, 4]))],
    "sampling": lambda: [Calling(lambda x: x + torch.multinomial(x.softmax(-1), 1))],
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    def script(wrap):
        net = network(*LAYERS[name]())
        optimizer = torch.optim.Adam(net.parameters(), fused=True)
        update = wrap(trainer(net, optimizer))
        for _ in range(6):
            yield update(batch_of()), net, optimizer

    outcome = twins(script)
    assert outcome.replayed >= 3, outcome.explanation


def test_autocast():
    def script(wrap):
        net = network()
        update = wrap(trainer(net, torch.optim.SGD(net.parameters(), 0.1)))
        for step in range(12):
            with torch.autocast("cpu", enabled=step % 2 == 0):
                result = update(batch_of())
            yield result, net

    assert twins(script).replayed >= 6


@pytest.mark.parametrize("set_to_none", [True, False])
def test_two_optimizers_with_clipping(set_to_none):
    def script(wrap):
        a, b = network(), network()
        optimizers = (
            torch.optim.RMSprop(a.parameters()),
            torch.optim.AdamW(b.parameters(), fused=True),
        )

        @wrap
        def update(batch):
            norms = []
            for net, optimizer in zip((a, b), optimizers, strict=True):
                (error_of(net, batch) + a(batch["x"]).mean()).backward()
                norms.append(nn.utils.clip_grad_norm_(net.parameters(), 0.1))
                optimizer.step()
                optimizer.zero_grad(set_to_none)
            return norms

        for _ in range(7):
            yield update(batch_of()), a, b, optimizers

    assert twins(script).replayed >= 4


def test_gradients_accumulate_over_calls_and_are_cleared_outside():
    def script(wrap):
        net = network()
        accumulate = wrap(lambda batch: error_of(net, batch).backward())
        for step in range(12):
            held = net[0].weight.grad
            accumulate(batch_of())
            yield net, held, held is net[0].weight.grad
            if step % 3 == 2:
                net.zero_grad()

    assert twins(script).replayed == 9


def test_an_optimizer_that_edits_the_gradients():
    class Halving(torch.optim.SGD):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.grad /= 2
            super().step()

    def script(wrap):
        net = network()
        optimizer = Halving(net.parameters(), 0.1)
        train = trainer(net, optimizer)
        update = wrap(lambda batch: (train(batch), net[0].weight.grad.norm()))
        for _ in range(5):
            yield update(batch_of()), net

    assert twins(script).replayed == 3


@pytest.mark.parametrize("library", [objectives, rlnb])
@pytest.mark.parametrize("cell", [LSTMModule, GRUModule])
def test_a_recurrent_batch_replays_while_its_episodes_lie_as_they_did(library, cell):
    def script(wrap):
        loss = builders.build(library, "DQNLoss", critic=cell)
        optimizer = torch.optim.Adam(loss.parameters(), fused=True)

        @wrap
        def update(batch):
            with set_recurrent_mode(True):
                loss(batch)["loss"].backward()
            optimizer.step(), optimizer.zero_grad()

        for step in range(8):
            batch = builders.make_batch("DQNLoss", (2, 4), seed=step, states=True)
            for part in (batch, batch["next"]):
                part["is_init"] = (torch.arange(8) == (2 if step < 7 else 5)).view(2, 4, 1)
            update(batch)
            yield batch, loss

    outcome = twins(script)
    assert outcome.replayed >= 4, outcome.explanation


@tensorclass
class Pair:
    x: torch.Tensor
    label: str


@dataclass
class Box:
    x: torch.Tensor
    scale: float


Named = namedtuple("Named", "x scale")


def test_containers_and_python_values_go_in_and_come_out():
    def script(wrap):
        @wrap
        def function(pair, stack, box, *, nested, scale=2):
            total = pair.x * scale + stack["x"] + box.x * box.scale + nested["a"][0].x
            stack["sum"], box.x = total, total + 1
            nested["a"].append(total.sum())
            del nested["b"]
            out = TensorDict(total=total, inner={"x": total + 2}, batch_size=[2], names=["row"])
            return out, Named(total.max(0), pair.label), {"none": None, "box": Box(total, 1.5)}

        for _ in range(5):
            x = torch.randn(4, 2)
            stack = lazy_stack([TensorDict(x=value) for value in x[1].clone()])
            box, nested = Box(x[2], 0.5), {"a": [Named(x[3], 1)], "b": 0}
            out, named, rest = function(
                Pair(x[0], "text", batch_size=[2]), stack, box, nested=nested
            )
            yield out, named, vars(rest["box"]), rest["none"], stack["sum"], box.x, nested

    outcome = twins(script)
    assert outcome.replayed == 3, outcome.explanation


def test_results_share_memory_just_as_they_do_in_the_function():
    weight = torch.ones(3)

    @rlnb.capture
    def function(batch):
        doubled = batch["x"] * 2
        return batch, batch["x"], batch["x"][1], doubled, doubled, doubled[0], weight[1:], weight

    for _ in range(4):
        batch = TensorDict(x=torch.randn(6, 3)[2:4], batch_size=[2])
        same, x, row, doubled, again, first, part, whole = function(batch)
        assert same is batch and x is batch["x"] and again is doubled and whole is weight
        assert row.data_ptr() == x[1].data_ptr() and first.data_ptr() == doubled.data_ptr()
        assert part.data_ptr() == weight[1:].data_ptr() and torch.equal(doubled, x * 2)
        assert not doubled.is_inference() and not first.is_inference()
    assert function.counts["replayed"] == 2


def test_arguments_that_share_memory():
    def script(wrap):
        weight = torch.randn(4)

        @wrap
        def function(a, b):
            a.mul_(2), weight.add_(1)
            return a + b

        for _ in range(2):
            for choose in (
                lambda x: (x[:4], torch.randn(4)),
                lambda x: (x[:4], x[4:]),
                lambda x: (x[:4], x[:4]),
                lambda x: (x[1:5], x[:4]),
                lambda x: (x[:4], x[2:6]),
                lambda x: (x[:4], weight),
                lambda x: (x[:4], x[0].expand(4)),
                lambda x: (x[::2], x[1::2]),
            ):
                for _ in range(3):
                    x = torch.randn(8)
                    yield function(*choose(x)), x, weight

    assert twins(script).replayed >= 15


def test_a_replay_counts_as_an_edit_of_the_weights():
    net = network()
    update = rlnb.capture(trainer(net, torch.optim.Adam(net.parameters(), fused=True)))
    for _ in range(3):
        update(batch_of())
    before = net[0].weight._version
    update(batch_of())
    assert update.counts["replayed"] and net[0].weight._version > before


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_policy_in_either_mode_without_gradients(mode):
    def script(wrap):
        actor = wrap(builders.gaussian_actor())
        for _ in range(5):
            with mode():
                yield actor(TensorDict(observation=torch.randn(builders.OBS)))

    assert twins(script).replayed == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("size", [3, 20])  # from 16 numbers on, torch draws normals in another way
def test_every_way_to_draw_gives_the_same_numbers(size, dtype):
    def script(wrap):
        own = torch.Generator().manual_seed(1)

        @wrap
        def draw(x):
            return [
                *(each(size, dtype=dtype) for each in (torch.rand, torch.randn)),
                *(each(size, dtype=dtype, generator=own) for each in (torch.rand, torch.randn)),
                *(each(x.t()) for each in (torch.rand_like, torch.randn_like, torch.zeros_like)),
                torch.randint(7, (size,)),
                torch.randint(-3, 7, (size, 2), dtype=dtype, generator=own),
                torch.randint(2**40, (), generator=own),
                torch.randint_like(x, 5),
            ]

        for _ in range(5):
            yield draw(torch.ones(size, 2, dtype=dtype)), own.get_state()

    assert twins(script).replayed == 3


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("distance", [nn.functional.mse_loss, nn.functional.smooth_l1_loss])
def test_distances_and_their_gradients(distance, reduction):
    def script(wrap):
        weight = nn.Parameter(torch.randn(4, 6))

        @wrap
        def update(columns, target):
            weight.grad = None
            picked = weight.t().gather(1, columns) + weight.t().max(1, keepdim=True).values
            distance(picked, target, reduction=reduction).sum().backward()

        for _ in range(5):
            update(torch.randint(4, (6, 2)), torch.randn(2, 6).t())
            yield weight.grad

    assert twins(script).replayed == 3
