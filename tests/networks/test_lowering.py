"""A lowered network computes what the module does, and says what it could not look into."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule as Mod
from tensordict.nn import TensorDictSequential as Seq
from tensordict.nn import set_skip_existing
from torch import nn
from torch.nn.utils import parametrizations
from torchrl.envs import ExplorationType, exploration_type, set_exploration_type
from torchrl.modules import MLP, ConvNet, ProbabilisticActor, QValueActor, TanhModule

import rlnb
from rlnb.benchmarks.networks import mlp, tanh_normal_actor
from rlnb.networks import Caller, function_of, lower
from tests.losses.builders import Custom, assert_close

POOLED = {"aggregator_class": nn.AdaptiveAvgPool2d, "aggregator_kwargs": {"output_size": (1, 1)}}
LAYERS = {
    "mlp": (lambda: MLP(3, (2, 2), num_cells=[4]), (3,)),
    "relu": (lambda: mlp(3, 2, 4), (3,)),
    "conv net": (lambda: ConvNet(2, num_cells=[3], kernel_sizes=2, strides=2), (2, 4, 4)),
    "pooled": (lambda: ConvNet(2, num_cells=[3], squeeze_output=True, **POOLED), (2, 4, 4)),
    "conv 1d": (lambda: nn.Conv1d(2, 4, 2, padding=1, dilation=2, groups=2, bias=False), (2, 5)),
    "conv 3d": (lambda: nn.Conv3d(1, 2, 3, padding="same"), (1, 2, 2, 2)),
    "group norm": (lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.MaxPool2d(2)), (4, 2, 2)),
    "flatten": (lambda: nn.Sequential(nn.Flatten(), nn.Linear(6, 2)), (2, 3)),
    "opaque: reflecting": (lambda: nn.Conv1d(2, 2, 2, padding=1, padding_mode="reflect"), (2, 5)),
    "opaque: a user's": (lambda: nn.Sequential(nn.Linear(3, 3), Custom(3, 2), nn.Tanh()), (3,)),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("shared", [True, False])
def test_an_ensemble_gives_each_members_values_and_gradients(name, shared):
    make, shape = LAYERS[name]
    members = [Mod(make(), ["x"], ["y"]) for _ in range(3)]
    stacked = TensorDict.from_modules(*members, as_module=True)
    data = TensorDict(x=torch.randn(3, 5, *shape), batch_size=[3, 5])
    data = data[0] if shared else data
    program = lower(Mod(make(), ["x"], ["y"]))
    assert program.opaque == name.startswith("opaque")
    y = program.ensemble(program.weights(stacked), 3, data, shared=shared)["y"]
    inputs = [data["x"]] * 3 if shared else data["x"]
    expected = torch.stack([member.module(x) for member, x in zip(members, inputs, strict=True)])
    assert_close(y, expected)
    (y.sin().sum() + expected.sin().sum()).backward()
    for key, weight in stacked.items(True, True):
        assert_close(weight.grad[2], members[2].get_parameter(".".join(key)).grad)


def test_only_drops_what_is_not_needed_and_has_no_effect():
    def names(*steps):
        return [step.writes[0] for step in lower(Seq(*steps)).only("c").steps]

    first, last = Mod(nn.Tanh(), ["a"], ["b"]), Mod(nn.Tanh(), ["b"], ["c"])
    assert names(first, Mod(nn.Tanh(), ["a"], ["spare"]), last) == ["b", "c"]
    for kept in (nn.Dropout(), torch.sin):
        assert names(first, Mod(kept, ["a"], ["spare"]), last) == ["b", "spare", "c"]
    greedy = lower(QValueActor(nn.Linear(3, 2), action_space="one_hot"))
    assert [len(greedy.only(key).steps) for key in ("action_value", "action")] == [1, 2]


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
def test_an_activation_overwrites_only_what_nobody_else_holds(activation):
    network, seen = nn.Sequential(activation(), *mlp(3, 2, 4, 3, activation)), []
    network[3].register_forward_hook(lambda _, __, out: seen.append((out, out.clone())))
    x = torch.randn(5, 3)
    original = x.clone()
    with torch.no_grad():
        assert torch.equal(function_of(network)(x), network(x))
    assert torch.equal(x, original) and all(torch.equal(*pair) for pair in seen)


def categorical():
    logits = Mod(mlp(3, 4, 4), ["observation"], ["logits"])
    return ProbabilisticActor(
        logits, ["logits"], distribution_class=torch.distributions.Categorical
    )


def normal(**options):
    return tanh_normal_actor(mlp(3, 4, 4), distribution_kwargs=options)


POLICIES = {
    "one-hot": lambda: QValueActor(mlp(3, 4, 4), action_space="one_hot"),
    "index": lambda: QValueActor(mlp(3, 4, 4), action_space="categorical"),
    "tanh": lambda: Seq(Mod(mlp(3, 2, 4), ["observation"], ["action"]), TanhModule(["action"])),
    "categorical": categorical,
    "normal": normal,
    "numbers": lambda: normal(low=-0.3, high=2.1),
    "tensors": lambda: normal(low=torch.tensor([-0.3, 0.0]), high=torch.tensor([0.7, 3.0])),
    "tanh_loc": lambda: normal(tanh_loc=True),
    "log-probability": lambda: tanh_normal_actor(mlp(3, 4, 4), return_log_prob=True),
    "selection": lambda: rlnb.select_subsequence(normal(), out_keys=["action"]),
}


def assert_same_call(caller, policy, shape=(), seed=0):
    data, results = TensorDict(observation=torch.randn(*shape, 3), batch_size=shape), []
    data["other"] = -data["observation"]
    for call in (caller, policy):
        torch.manual_seed(seed)
        results.append([call(data.copy()).to_dict(), torch.rand(1)])
    torch.testing.assert_close(*results, atol=0, rtol=0)


@given(
    name=st.sampled_from(sorted(POLICIES)),
    shape=st.lists(st.integers(1, 3), max_size=2),
    mode=st.sampled_from([None, ExplorationType.RANDOM, ExplorationType.DETERMINISTIC]),
    gradients=st.booleans(),
    seed=st.integers(0, 99),
)
def test_a_caller_is_the_policy_bit_for_bit(name, shape, mode, gradients, seed):
    policy = POLICIES[name]()
    with set_exploration_type(mode), torch.set_grad_enabled(gradients):
        assert_same_call(Caller(policy), policy, shape, seed)


def body_of(policy):
    return next(part for part in policy.modules() if type(part) is MLP)


EDITS = {
    "a hook": lambda p: body_of(p)[0].register_forward_hook(lambda _, __, y: -y),
    "a new layer": lambda p: body_of(p).__setitem__(1, nn.Sigmoid()),
    "one more layer": lambda p: body_of(p).append(nn.Sigmoid()),
    "a new weight": lambda p: setattr(body_of(p)[0], "bias", nn.Parameter(torch.ones(4))),
    "a new class": lambda p: parametrizations.spectral_norm(body_of(p)[0]).eval(),
    "a forward": lambda p: setattr(body_of(p)[1], "forward", torch.sin),
    "a key": lambda p: setattr(p[0], "in_keys", ["other"]),
    "a method": lambda p: setattr(p[-1], "get_dist", normal(low=3.0, high=4.0)[-1].get_dist),
    "an option": lambda p: p[-1].distribution_kwargs.update(high=5.0),
}


@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_a_caller_follows_an_edit(edit):
    policy = normal()
    caller = Caller(policy)
    assert_same_call(caller, policy)
    assert caller.is_current()
    EDITS[edit](policy)
    assert_same_call(caller, policy)


def test_a_caller_follows_global_modes_and_pickles():
    policy = POLICIES["tanh"]()
    caller, data = Caller(policy), TensorDict(observation=torch.ones(3), action=torch.ones(2))
    with set_skip_existing(True):
        assert caller(data)["action"].tolist() == [1, 1]
    assert_same_call(pickle.loads(pickle.dumps(caller)), policy)


def test_an_actors_network_runs_under_its_default_exploration_type():
    policy, seen = normal(), []
    policy[-1].default_interaction_type = ExplorationType.RANDOM
    body_of(policy).register_forward_hook(lambda *_: seen.append(exploration_type()))
    assert_same_call(Caller(policy), policy)
    assert seen == [ExplorationType.RANDOM] * 2


def test_explain_names_the_layer_and_the_cause():
    policy = normal()
    assert rlnb.explain(policy).fast
    body_of(policy)[1] = nn.PReLU()
    (reason,) = rlnb.explain(policy).reasons
    assert reason.where == "module.0.module.0.1 (PReLU)" and "no rule" in reason.cause
    policy[0].register_forward_hook(print)
    assert "hook" in rlnb.explain(policy).reasons[0].cause and not rlnb.explain(policy).fast
