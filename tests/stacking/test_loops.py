"""What a loop may do with a stack's parts, and what gets an error in place of a mixed result."""

import random
import types
import warnings

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torch import nn
from torchrl import data

import rlnb
from rlnb.stacking import MembersDiffer
from tests.stacking.agents import assert_as_alone, dqn

pytestmark = pytest.mark.filterwarnings("ignore")
GAIN = 1.0
OUTSIDE = torch.zeros(9)


def regression(seed, lr=0.1, optimizer=torch.optim.SGD, middle=nn.Tanh):
    net = nn.Sequential(nn.Linear(3, 4), middle(), nn.Linear(4, 1))
    stepper = optimizer(net.parameters(), lr)

    @rlnb.capture
    def update(x):
        stepper.zero_grad()
        error = GAIN * (net(x) - x.sum(1, keepdim=True)).square().mean()
        error.backward()
        stepper.step()
        return {"error": error.detach(), "first": x[0]}

    return net, stepper, update


def fit(net, stepper, update):
    return [update(torch.randn(5, 3)) for _ in range(5)]


@pytest.mark.parametrize("middle", [nn.GELU, nn.Dropout, lambda: nn.BatchNorm1d(4), nn.RReLU])
@pytest.mark.parametrize("fused", [True, False])
def test_layers_and_optimizers(middle, fused):
    def build(seed):
        return regression(seed, 0.01, lambda *a: torch.optim.AdamW(*a, fused=fused), middle)

    if not isinstance(middle(), nn.BatchNorm1d):  # Adam magnifies the rounding in a dead bias
        assert rlnb.explain(assert_as_alone(build, fit)).facts["update"] == "once for all"
    else:
        assert_as_alone(lambda seed: regression(seed, middle=middle), fit)


OPERATIONS = [
    lambda x: x.t().contiguous().t() * 2,
    lambda x: x.softmax(0) + x.sum(),
    lambda x: x @ x.t() / 9,
    lambda x: x.sort(1).values,
    lambda x: torch.where(x > 0, x, 0.5),
    lambda x: x + torch.randn_like(x),
    lambda x: x * torch.bernoulli(x.sigmoid()),
    lambda x: x[torch.randperm(3)],
    lambda x: x.gather(1, torch.multinomial(x.softmax(1), 1)) + x,
    lambda x: x.clone().index_fill_(0, torch.tensor([1]), 3.0),
    lambda x: torch.cat([x[1:], x[:1].double().float()]),
    lambda x: torch.linalg.inv(x.tanh() + 9 * torch.eye(3)),
    lambda x: x * (2 if x.isfinite().all() else 3),
    lambda x: x * (2 if x.sum() > 0 else 3),
]


@settings(max_examples=10)
@given(st.lists(st.sampled_from(OPERATIONS), min_size=1, max_size=5), st.integers(1, 3))
def test_any_kernels_on_state_that_is_changed_in_place_or_assigned(operations, seeds):
    def build(seed):
        state = types.SimpleNamespace(total=torch.randn(3, 3), last=torch.zeros(3, 3))

        @rlnb.capture
        def update(batch):
            x = batch["x"] + state.last
            for operation in operations:
                x = operation(x)
            state.total.lerp_(x, 0.5)
            batch["y"], state.last = x, x.tanh()
            return state.total * 1

        return (update,)

    def loop(update):
        batches = [TensorDict(x=torch.randn(3, 3), batch_size=[3]) for _ in range(5)]
        return [update(batch) for batch in batches], batches, torch.rand(1)

    assert_as_alone(build, loop, seeds)


def test_a_global_that_the_loop_anneals():
    def loop(net, stepper, update):
        global GAIN
        errors = []
        for call in range(10):
            GAIN = 1.0 if call < 5 else 0.25
            errors.append(update(torch.randn(5, 3)))
        GAIN = 1.0
        return errors

    assert rlnb.explain(assert_as_alone(regression, loop)).facts["update"] == "once for all"


def test_a_member_that_the_loop_reaches_by_a_variable():
    gains = [{"gain": 1.0} for _ in range(2)]

    def loop(scale):
        results = []
        for call in range(8):
            gains[1]["gain"] = 5.0 if call >= 5 else 1.0
            results.append(scale(torch.ones(())))
        return torch.stack(results)

    def build(seed):
        own = gains[seed]
        return rlnb.capture(lambda x: x * own["gain"])

    assert rlnb.stack(build, 2).run(loop).tolist() == [[1] * 8, [1] * 5 + [5] * 3]


def test_any_other_part_reaches_each_member():
    def build(seed, lr):
        net, stepper, update = regression(seed, lr)
        buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(20), batch_size=5)
        return net, stepper, update, buffer, lambda: np.random.rand() + random.random(), lr

    def loop(net, stepper, update, buffer, draw, lr):
        for turn in range(6):
            buffer.extend(torch.randn(2, 3))
            for group in stepper.param_groups:
                group["lr"] = lr / (1 + turn)
            update(buffer.sample())
        net.eval()
        net[0].bias.data.mul_(0.5)
        net(torch.ones(3)).sum().backward()
        assert len(buffer) == 12 and net.training is False
        return net[0].bias.grad, net[0].weight.norm().detach(), draw() * 2

    agents = assert_as_alone(build, loop, seeds=2, grid={"lr": [0.1, 0.01]})
    assert rlnb.explain(agents).facts["ReplayBuffer.sample"] == "each member in turn"


def test_an_object_and_a_captured_method():
    class Agent(nn.Module):
        def __init__(self, seed):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(2))

        @rlnb.capture
        def learn(self, x):
            self.weight.data.lerp_(x, 0.5)

    def loop(agent):
        for _ in range(5):
            agent.learn(torch.rand(2))

    agents = assert_as_alone(lambda seed: (Agent(seed),), loop)
    assert rlnb.explain(agents).facts["learn"] == "once for all"


MIXING = {
    "item": lambda x: x.sum().item(),
    "if": lambda x: [1 if each > 0 else 2 for each in x],
    "float": lambda x: float(x[0]),
    "format": lambda x: f"{x[0]:.2f}",
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "mask": lambda x: x[x > 0],
    "a shared tensor": lambda x: OUTSIDE.add_(x),
    "a view of the loop's": lambda x: torch.zeros(2, 9)[0].add_(x),
    "NumPy's generator": lambda x: np.random.rand(),
    "a seed": lambda x: torch.manual_seed(0) and None,
}


@pytest.mark.parametrize("way", MIXING)
def test_members_are_never_mixed(way):
    agents = rlnb.stack(lambda seed: None, seeds=4)
    with pytest.raises(MembersDiffer, match="build returns"):
        agents.run(lambda _: MIXING[way](torch.randn(9)))
    assert not torch._C._are_functorch_transforms_active()
    assert agents.run(lambda _: torch.randn(9).reshape(-1).mean()).shape == (4,)


def test_a_value_that_is_the_same_for_all_can_be_read():
    def loop(_):
        x = torch.randn(3)
        zero = x * 0
        return zero.sum().item(), bool(x.isfinite().all()), x[zero == 0] - x

    number, flag, masked = rlnb.stack(lambda seed: None, seeds=2).run(loop)
    assert (number, flag) == (0, True) and masked.tolist() == [[0] * 3] * 2


def test_members_that_share_a_tensor_that_they_train_get_a_warning():
    shared = torch.zeros(1)
    agents = rlnb.stack(lambda seed: rlnb.capture(lambda: shared.add_(1) * 1), seeds=2)
    with pytest.warns(rlnb.recording.CaptureWarning, match="share the memory"):
        agents.run(lambda update: [update() for _ in range(6)])
    assert shared == 12


def test_bad_input(monkeypatch):
    with pytest.raises(ValueError, match="width=8 or 16"):
        rlnb.stack(dqn, seeds=2, grid={"lr": [1e-3], "width": [8, 16]})
    with pytest.raises(TypeError, match="cannot be called with seed, depth"):
        rlnb.stack(dqn, grid={"depth": [1]})
    built = []
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=10**6))
    with pytest.raises(MemoryError, match="holds 1 and not 9"):
        rlnb.stack(lambda seed: built.append(seed) or nn.Linear(500, 500), seeds=9)
    assert built == [0]


def test_the_callers_random_state_is_left_alone():
    before = torch.get_rng_state(), random.getstate()
    rlnb.stack(regression, seeds=2).run(fit)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()


def rows(net, stepper, update):
    for turn, result in enumerate(fit(net, stepper, update)):
        yield {"turn": turn, "error": result["error"]}


def singly(seed, **settings):
    yield from rows(*build_in_width(seed, **settings))


def build_in_width(seed, lr=0.1, wide=False):
    net, stepper, update = regression(seed, lr, middle=lambda: nn.Linear(4, 4, bias=wide))
    if lr < 0.01 and seed == 1:
        net[0].weight.requires_grad_(False), net.register_forward_hook(lambda *_: 1 / 0)
    return net, stepper, update


def test_an_experiment_gives_the_same_rows_stacked_or_not(monkeypatch):
    sizes, run = [], rlnb.stacking.Agents.run
    monkeypatch.setattr(
        rlnb.stacking.Agents, "run", lambda a, loop: sizes.append(len(a)) or run(a, loop)
    )
    options = {"seeds": 2, "grid": {"lr": [0.1, 0.001], "wide": [False, True]}, "workers": 1}
    stacked = rlnb.experiment(rows, build=build_in_width, progress=False, **options)
    expected = rlnb.experiment(singly, progress=False, **options)
    assert sizes == [4, 4, 3, 3] and len(stacked.failures) == len(expected.failures) == 2
    np.testing.assert_allclose(stacked.table.to_numpy(float), expected.table.to_numpy(float), 1e-4)


@pytest.mark.parametrize(
    ("build", "loop", "why"),
    [
        (regression, lambda *parts: {"error": fit(*parts)[-1]["error"].item()}, "item"),
        (lambda seed: nn.Linear(1, 1), lambda net: {"bias": net.bias.sum()}, "rlnb.capture"),
        (lambda seed: (nn.Linear(500, 500), rlnb.capture(abs)), lambda *_: {"x": 1}, "no faster"),
    ],
)
def test_an_experiment_says_why_it_runs_singly(build, loop, why):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = rlnb.experiment(loop, build=build, seeds=3, workers=1, progress=False)
    assert len(results.table) == 3 and not results.failures
    assert any(
        f"{each.message}".startswith("3 runs were not") and why in str(each.message)
        for each in caught
    )


def test_stacks_are_shared_among_workers():
    options = {"build": regression, "seeds": 6, "progress": False}
    ours, theirs = (rlnb.experiment(rows, workers=n, **options).table for n in (1, 2))
    np.testing.assert_allclose(ours.to_numpy(float), theirs.to_numpy(float), 1e-4)
