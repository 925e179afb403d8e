"""Small networks and batches for every loss, and a check of two losses against each other."""

import warnings
from contextlib import contextmanager
from unittest import mock

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import (
    NormalParamExtractor,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn
from torchrl import objectives
from torchrl.data import Bounded
from torchrl.modules import (
    MLP,
    FlowMatchingPolicy,
    GRUModule,
    LSTMModule,
    OneHotCategorical,
    OneStepPolicy,
    ProbabilisticActor,
    QValueActor,
    TanhModule,
    TanhNormal,
    ValueOperator,
)

import rlnb.losses

OBS, ACT, WIDTH = 3, 2, 5
FAST = ["SACLoss", "DiscreteSACLoss", "TD3Loss", "DQNLoss"]
ALL = [name for name in rlnb.losses.__all__ if name.endswith("Loss")]
DISCRETE = {"DiscreteSACLoss", "DiscreteIQLLoss", "DQNLoss"}


def mlp(inputs, outputs, **options):
    return MLP(inputs, outputs, num_cells=[WIDTH], **options)


class Custom(nn.Module):
    """A network that rlnb knows nothing about."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.body = mlp(inputs, outputs)
        self.gain = nn.Parameter(torch.rand(outputs) + 0.5)

    def forward(self, *inputs):
        return self.body(*inputs) * self.gain


class Fused(nn.Module):
    """A bare nn.LSTM or nn.GRU, which reads the features of each row as a sequence."""

    def __init__(self, inputs, outputs, kind=nn.LSTM):
        super().__init__()
        self.rnn = kind(1, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, outputs)

    def forward(self, *inputs):
        x = torch.cat(inputs, -1)
        return self.head(self.last_output(x.reshape(-1, x.shape[-1], 1)).view(*x.shape[:-1], -1))

    def last_output(self, x):
        return self.rnn(x)[0][:, -1].contiguous()


class Stepped(Fused):
    """The same function from plain operations, which vmap can run."""

    def last_output(self, x):
        rnn = self.rnn
        h = c = torch.zeros(len(x), WIDTH)
        for step in x.unbind(1):
            a = step @ rnn.weight_ih_l0.T + rnn.bias_ih_l0
            b = h @ rnn.weight_hh_l0.T + rnn.bias_hh_l0
            if isinstance(rnn, nn.LSTM):
                i, f, g, o = (a + b).chunk(4, -1)
                c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                h = o.sigmoid() * c.tanh()
            else:
                (ar, az, an), (br, bz, bn) = a.chunk(3, -1), b.chunk(3, -1)
                z = (az + bz).sigmoid()
                h = (1 - z) * (an + (ar + br).sigmoid() * bn).tanh() + z * h
        return h


def rnn_module(kind, name, **options):
    states = [f"{name}_h", f"{name}_c"] if kind is LSTMModule else [f"{name}_h"]
    return kind(
        input_size=OBS,
        hidden_size=WIDTH,
        in_keys=["observation", *states],
        out_keys=[f"{name}_features", *[("next", state) for state in states]],
        **options,
    )


def network(name, body, inputs, outputs, out_keys, last=None):
    """`body` is a layer class, or LSTMModule or GRUModule for one of those and an MLP after it."""
    steps, keys, size = [], ["observation", *inputs], OBS + sum(inputs.values())
    if body in (LSTMModule, GRUModule):
        steps = [rnn_module(body, name)]
        body, keys[0], size = mlp, f"{name}_features", size - OBS + WIDTH
    layer = body(size, outputs)
    if last is None:
        steps.append(TensorDictModule(layer, keys, out_keys))
    else:
        steps.append(TensorDictModule(layer, keys, [f"{name}_out"]))
        steps.append(TensorDictModule(last, [f"{name}_out"], out_keys))
    return TensorDictSequential(*steps) if steps[1:] else steps[0]


def gaussian_actor(body=mlp, inputs=None, **distribution_kwargs):
    module = network("actor", body, inputs or {}, 2 * ACT, ["loc", "scale"], NormalParamExtractor())
    return ProbabilisticActor(
        module,
        ["loc", "scale"],
        spec=Bounded(-1, 1, (ACT,)),
        distribution_class=TanhNormal,
        distribution_kwargs=distribution_kwargs,
    )


def categorical_actor(body=mlp, distribution=OneHotCategorical):
    module = network("actor", body, {}, ACT, ["logits"])
    return ProbabilisticActor(module, ["logits"], distribution_class=distribution)


def deterministic_actor(body=mlp):
    module = network("actor", body, {}, ACT, ["raw"])
    return TensorDictSequential(module, TanhModule(["raw"], ["action"]))


def q_critic(body=mlp, outputs=1, inputs=None):
    inputs = {**(inputs or {}), "action": ACT}
    return network("critic", body, inputs, outputs, ["state_action_value"])


def arguments(name, critic=mlp, actor=mlp):
    """The positional and keyword arguments for the loss called `name`."""
    if name == "DQNLoss":
        module = network("critic", critic, {}, ACT, ["action_value"])
        return [QValueActor(module, action_space="one_hot")], {"action_space": "one_hot"}
    if name == "DiscreteSACLoss":
        networks = [categorical_actor(actor), network("critic", critic, {}, ACT, ["action_value"])]
        return networks, {"action_space": "one_hot", "num_actions": ACT}
    if name == "DiscreteIQLLoss":
        q = network("critic", critic, {}, ACT, ["state_action_value"])
        return [categorical_actor(actor), q, ValueOperator(mlp(OBS, 1))], {
            "action_space": "one_hot"
        }
    if name in ("TD3Loss", "TD3BCLoss"):
        return [deterministic_actor(actor), q_critic(critic)], {"bounds": (-1.0, 1.0)}
    if name == "IQLLoss":
        return [gaussian_actor(actor), q_critic(critic), ValueOperator(mlp(OBS, 1))], {}
    if name == "TQCLoss":
        return [gaussian_actor(actor), q_critic(critic, 4)], {"num_qvalue_nets": 3}
    if name == "FQLLoss":
        flow = FlowMatchingPolicy(mlp(OBS + ACT + 1, ACT), ACT, num_steps=2)
        return [flow, OneStepPolicy(mlp(OBS + ACT, ACT), ACT), q_critic(critic)], {}
    if name == "TransitiveQLoss":
        networks = [gaussian_actor(actor, {"goal": OBS}), q_critic(critic, 1, {"goal": OBS})]
        return networks, {"actor_action": "rsample"}
    options = {"REDQLoss": {"num_qvalue_nets": 3}, "CQLLoss": {"num_random": 3}}
    return [gaussian_actor(actor), q_critic(critic)], options.get(name, {})


def build(library, name, critic=mlp, actor=mlp, *, edit=None, **options):
    """The same loss, to the last bit, from either library. It has an updater if it needs one."""
    torch.manual_seed(1)
    networks, defaults = arguments(name, critic, actor)
    if name == "TransitiveQLoss":
        networks[0][-1].distribution_class = ModalNormal
    if edit is not None:
        networks = edit(networks) or networks
    loss = getattr(library, name)(*networks, **defaults | options)
    return with_targets_apart(loss)


class ModalNormal(torch.distributions.Independent):
    def __init__(self, loc, scale):
        super().__init__(torch.distributions.Normal(loc, scale), 1)


def with_targets_apart(loss):
    targets = [child for name, child in loss.named_children() if name.startswith("target_")]
    if targets:
        objectives.SoftUpdate(loss, tau=0.1)
    for target in targets:
        for key, tensor in target.items(True, True):
            if "weight" in key[-1]:
                tensor.data.mul_(0.9)
    return loss


def make_batch(name, shape=(6,), *, seed=2, states=False):
    """Consecutive steps along the last dimension. `states` adds stored recurrent states."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*size):
        return torch.randn(*size, generator=generator)

    if name == "TransitiveQLoss":
        shape = (*shape, 4)
    observations = normal(*shape[:-1], shape[-1] + 1, OBS)
    action = normal(*shape, ACT).tanh()
    if name in DISCRETE:
        action = nn.functional.one_hot(action.argmax(-1), ACT)
    terminated = torch.zeros(*shape, 1, dtype=torch.bool)
    terminated[..., -1, :] = True
    is_init = terminated.roll(1, -2)
    following = {"observation": observations[..., 1:, :], "reward": normal(*shape, 1)}
    following |= {"done": terminated, "terminated": terminated.clone(), "is_init": is_init.clone()}
    root = {"observation": observations[..., :-1, :], "action": action, "is_init": is_init}
    batch = TensorDict(root | {"next": following}, shape)
    if name == "TransitiveQLoss":
        batch["step_offset"] = torch.tensor([0, 2, 5, 3]).expand(shape)
    if states:
        for key in ("actor_h", "actor_c", "critic_h", "critic_c"):
            batch[key], batch["next", key] = normal(*shape, 1, WIDTH), normal(*shape, 1, WIDTH)
    return batch


def total(output):
    return sum(value.sum() for key, value in output.items() if key.startswith("loss"))


def evaluate(loss, batch, seed=3):
    """Everything that one call gives: its outputs, the TD error and each parameter's gradient."""
    batch = batch.clone()
    loss.zero_grad()
    torch.manual_seed(seed)
    output = loss(batch)
    result = {"draw": torch.rand(1), "batch_size": torch.tensor(output.batch_size)}
    total(output).backward()
    result |= output.to_dict()
    if (td_error := batch.get(getattr(loss.tensor_keys, "priority", "td_error"), None)) is not None:
        result["td_error"] = td_error
    return result | {name: p.grad for name, p in loss.named_parameters() if p.grad is not None}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=2e-4)


def assert_train_alike(ours, theirs, batch, steps=2, updater=objectives.SoftUpdate):
    """The same outputs, gradients, random stream and state over several optimizer steps."""
    runs = []
    for loss, make_updater in ((ours, updater), (theirs, objectives.SoftUpdate)):
        has_targets = any(name.startswith("target_") for name, _ in loss.named_children())
        targets = make_updater(loss, tau=0.1) if has_targets else None
        optimizer = torch.optim.SGD(loss.parameters(), lr=0.05)
        runs.append([])
        for step in range(steps):
            runs[-1].append(evaluate(loss, batch, seed=step))
            optimizer.step()
            if targets is not None:
                targets.step()
        runs[-1].append(tensors_of(loss))
    assert_close(*runs)


def tensors_of(loss):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        state = loss.state_dict()
    return {key: value.clone() for key, value in state.items() if isinstance(value, torch.Tensor)}


def pair(name, *bodies, **options):
    """rlnb's loss and TorchRL's, alike."""
    return build(rlnb, name, *bodies, **options), build(objectives, name, *bodies, **options)


def assert_agree(ours, theirs, batch):
    assert_close(evaluate(ours, batch), evaluate(theirs, batch))


@contextmanager
def counting(owner, name):
    """The list of the calls of a function or a method, which goes on working."""
    calls, original = [], getattr(owner, name)

    def counted(*args, **kwargs):
        calls.append(args)
        return original(*args, **kwargs)

    with mock.patch.object(owner, name, counted):
        yield calls


def is_fast(loss, batch):
    """Whether a call gets by without swapping parameters, as TorchRL's own code always does."""
    with counting(TensorDictBase, "to_module") as swaps:
        loss(batch.clone())
    return not swaps


def layered(*middle):
    """A body with the given layers, or makers of layers, between two linear ones."""

    def body(inputs, outputs):
        layers = [make() for make in middle]
        body = MLP(inputs, WIDTH, depth=0)
        body.extend([*layers, nn.Linear(WIDTH, outputs)])
        body.out_features = outputs
        return body

    return body


def rename(networks, names):
    """Makes the networks read and write other keys."""
    for network in networks:
        for module in network.modules():
            for part in (module, vars(module).get("_det_part", module)):
                for keys in ("in_keys", "out_keys"):
                    if isinstance(vars(part).get(keys, vars(part).get(f"_{keys}")), list):
                        old = getattr(part, keys)
                        old[:] = [names.get(key, key) for key in old]


def share_a_trunk(networks):
    """An `edit` that makes the actor and the critic read the observation through the same layer."""
    trunk = TensorDictModule(nn.Linear(OBS, OBS), ["observation"], ["hidden"])
    actor, critic, *others = networks
    rename(networks[:2], {"observation": "hidden"})
    if isinstance(actor, ProbabilisticActor):
        spec, actor = actor.spec, ProbabilisticTensorDictSequential(trunk, *actor.module)
        actor.spec = spec
    else:
        actor = TensorDictSequential(trunk, actor)
    return [actor, TensorDictSequential(trunk, critic), *others]
