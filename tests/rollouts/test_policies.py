"""The engine's way of running a policy gives what calling the policy gives."""

import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    InteractionType,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
    set_skip_existing,
)
from torch import nn
from torch.distributions import Categorical
from torchrl import modules
from torchrl.data import Bounded
from torchrl.envs import ExplorationType, exploration_type, set_exploration_type
from torchrl.modules import MLP, GRUModule, LSTMModule, ProbabilisticActor

import rlnb
from tests.rollouts.support import (
    Walk,
    assert_collections_agree,
    assert_rollouts_agree,
    assert_same,
    cartpole,
    dqn_policy,
    mlp_policy,
    pendulum,
    recurrent,
    sac_policy,
    with_policy,
)

pytestmark = pytest.mark.filterwarnings("ignore")

batch = partial(Walk, [3, 5])
categorical = partial(cartpole, categorical_action_encoding=True)


def of(network, **kwargs):
    return TensorDictModule(network, ["observation"], ["action"], **kwargs)


def choosing(env, kind=Categorical, **kwargs):
    logits = TensorDictModule(MLP(4, 2, num_cells=[8]), ["observation"], ["logits"])
    kwargs = {"default_interaction_type": InteractionType.RANDOM, **kwargs}
    return ProbabilisticActor(logits, in_keys=["logits"], distribution_class=kind, **kwargs)


def two_stages(**kwargs):
    first = TensorDictModule(nn.Linear(3, 4), ["observation"], [("hidden", "a")])
    second = TensorDictModule(MLP(7, 1, num_cells=[4]), [("hidden", "a"), "observation"], "action")
    return TensorDictSequential(first, second, **kwargs)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Negated(TensorDictModule):
    def forward(self, td):
        return td.set("action", -super().forward(td)["action"])


def hooked(where):
    policy = mlp_policy(None)
    if where == "policy":
        policy.register_forward_hook(lambda _, __, td: td.set("action", td["action"] + 1))
    else:
        module = policy.module if where == "network" else policy.module[0]
        module.register_forward_hook(lambda _, __, output: output + 1)
    return policy


def with_swapped_weights():
    policy = mlp_policy(None)
    (TensorDict.from_module(policy).data * 2).to_module(policy, preserve_module_state=False)
    return policy


def weight_normed():
    return of(nn.utils.parametrizations.weight_norm(nn.Linear(3, 1)))


def noisy(kind):
    spec = pendulum().action_spec
    return TensorDictSequential(mlp_policy(None), kind(spec))


ON_ANY_WALK = {
    "relu and dropout": lambda: of(MLP(3, 1, 2, 4, activation_class=nn.ReLU, dropout=0.5)),
    "no bias": lambda: of(nn.Sequential(nn.Linear(3, 1, bias=False), nn.Tanh())),
    "lazy": lambda: of(MLP(None, 1, num_cells=[4])),
    "shaped output": lambda: of(nn.Sequential(MLP(3, (1, 1), num_cells=[4]), nn.Flatten(-2))),
    "layer subclass": lambda: of(nn.Sequential(Doubled(3, 1))),
    "parametrized": weight_normed,
    "swapped weights": with_swapped_weights,
    "module subclass": lambda: Negated(nn.Linear(3, 1), ["observation"], ["action"]),
    "not in place": lambda: of(nn.Linear(3, 1), inplace=False),
    "keywords": lambda: TensorDictModule(
        lambda x: x[..., :1], {"observation": "x"}, ["action"], out_to_in_map=False
    ),
    "discarded output": lambda: TensorDictModule(
        lambda x: (x, x[..., :1]), ["observation"], ["_", "action"]
    ),
    "dict output": lambda: of(lambda x: {"action": x[..., :1]}),
    "projected": lambda: modules.Actor(Doubled(3, 1), spec=Bounded(-0.1, 0.1, (1,)), safe=True),
    "nested keys": two_stages,
    "selected outputs": lambda: two_stages(selected_out_keys=["action"]),
    "partial tolerant": lambda: two_stages(partial_tolerant=True),
    "gaussian noise": partial(noisy, modules.AdditiveGaussianModule),
    **{f"hook on the {part}": partial(hooked, part) for part in ("policy", "network", "layer")},
}

RANDOM_POLICIES = {
    "epsilon-greedy": with_policy(cartpole, dqn_policy),
    "epsilon-greedy, categorical": with_policy(categorical, dqn_policy),
    "tanh-normal": with_policy(pendulum, sac_policy),
    "tanh-normal, batch": with_policy(batch, sac_policy),
    "tanh-normal, default bounds": with_policy(batch, partial(sac_policy, distribution_kwargs={})),
    "tanh-normal, odd bounds": with_policy(
        pendulum, partial(sac_policy, distribution_kwargs={"low": -0.3, "high": 1.7})
    ),
    "tanh-normal, tanh_loc": with_policy(
        pendulum, partial(sac_policy, distribution_kwargs={"tanh_loc": True})
    ),
    "tanh-normal, log-probability": with_policy(batch, partial(sac_policy, return_log_prob=True)),
    "categorical": with_policy(categorical, choosing),
    "categorical, log-probability": with_policy(
        categorical, partial(choosing, return_log_prob=True)
    ),
    "one-hot": with_policy(cartpole, partial(choosing, kind=modules.OneHotCategorical)),
}


@pytest.mark.parametrize("make_env", [pendulum, batch], ids=["gymnasium", "batch"])
@pytest.mark.parametrize("name", ON_ANY_WALK)
def test_modules(name, make_env):
    assert_rollouts_agree(lambda: (make_env(), ON_ANY_WALK[name]()), 5)


@pytest.mark.parametrize("mode", [None, ExplorationType.RANDOM, ExplorationType.DETERMINISTIC])
@pytest.mark.parametrize("name", RANDOM_POLICIES)
def test_exploration(name, mode):
    with nullcontext() if mode is None else set_exploration_type(mode), torch.no_grad():
        assert_rollouts_agree(RANDOM_POLICIES[name], 5)
    if mode is not None:
        options = {"frames_per_batch": 4, "total_frames": 8, "exploration_type": mode}
        assert_collections_agree(RANDOM_POLICIES[name], **options)


@pytest.mark.parametrize("kind", [LSTMModule, GRUModule])
@pytest.mark.parametrize("options", [{"python_based": True}, {"bias": False}], ids=str)
def test_recurrent_options(kind, options):
    assert_rollouts_agree(lambda: recurrent(kind, batch(), **options), break_when_any_done=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
@pytest.mark.parametrize(("low", "high"), [(-3, 7), (1, 1), ([[0], [-5]], [[100], [-4]])])
def test_random_actions(low, high, dtype):
    def make():
        env = batch()
        env.action_spec = Bounded(torch.tensor(low), torch.tensor(high), (2, 1), dtype=dtype)
        return env

    assert_rollouts_agree(make, break_when_any_done=False)


def with_a_critic(make):
    """The policy's members and a critic, in an ordinary sequence."""
    env, policy = make()
    critic = TensorDictModule(torch.neg, ["observation"], ["value"])
    return env, policy, TensorDictSequential(policy, critic)


def alone(make):
    env, policy = make()
    return env, policy, policy


def network_of_an_actor():
    """A selection that stops short of the distribution, and reads its exploration type."""

    def act(observation):
        return observation[..., :1] * (exploration_type() is ExplorationType.RANDOM)

    network = of(act)
    sampler = ProbabilisticTensorDictModule(
        {"param": "action"}, ["sample"], default_interaction_type=InteractionType.RANDOM
    )
    return (
        Walk(),
        TensorDictSequential(network),
        ProbabilisticTensorDictSequential(network, sampler),
    )


SELECTIONS = {
    f"{name}, {around.__name__}": partial(around, make)
    for around in (alone, with_a_critic)
    for name, make in {
        "epsilon-greedy": RANDOM_POLICIES["epsilon-greedy"],
        "tanh-normal": RANDOM_POLICIES["tanh-normal"],
        "categorical": RANDOM_POLICIES["categorical"],
        "lstm": lambda: recurrent(LSTMModule, batch()),
    }.items()
} | {"an actor's network": network_of_an_actor}


def selected(name):
    env, policy, parent = SELECTIONS[name]()
    return env, rlnb.select_subsequence(parent, out_keys=policy.out_keys)


def forward_methods_called(run):
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_name == "forward":
            names.append(frame.f_globals["__name__"])

    sys.setprofile(note)
    try:
        run()
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_selection_gets_the_fast_path_of_its_parent(name):
    env, policy, _ = SELECTIONS[name]()
    calls = []
    for pair in ((env, policy), selected(name)):
        assert "Subsequence" not in str(rlnb.explain(*pair))
        batches = rlnb.collect(*pair, frames_per_batch=2, capture=False)
        with torch.no_grad():
            calls.append(forward_methods_called(partial(rlnb.rollout, pair[0], 2, pair[1])))
        calls.append(forward_methods_called(partial(next, batches)))
    assert calls[:2] == calls[2:]
    assert not any(home.startswith(("tensordict.nn.seq", "rlnb")) for home in calls[2] + calls[3])


@pytest.mark.parametrize("name", SELECTIONS)
def test_a_selection_gives_torchrls_data(name):
    assert_rollouts_agree(partial(selected, name), 5)
    assert_collections_agree(partial(selected, name), frames_per_batch=4, total_frames=8)


def test_a_recurrent_state_restarts_with_its_own_episode():
    env, policy = recurrent(GRUModule, Walk([2, 3]))
    data = rlnb.rollout(env, 5, policy, break_when_any_done=False)
    is_blank = (data["recurrent_state"] == 0).flatten(-2).all(-1)
    assert is_blank.int().tolist() == [[1, 0, 1, 0, 1], [1, 0, 0, 1, 0]]


def test_a_hook_on_all_modules_sees_every_layer():
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(type(m))):
        rlnb.rollout(Walk(), 1, mlp_policy(None))
    assert seen == [nn.Linear, nn.Tanh, nn.Linear, MLP, TensorDictModule]


def test_skip_existing_is_honoured():
    with set_skip_existing(True):
        assert_rollouts_agree(lambda: (Walk(), two_stages()))


def test_a_policy_may_be_edited_between_steps():
    policy = of(nn.Sequential(nn.Linear(3, 1)))

    def silence(env, data):
        policy.module.append(nn.Threshold(1e9, 0.0))

    assert rlnb.rollout(Walk(), 2, policy, silence)["action"].flatten().bool().tolist() == [1, 0]


def test_a_compiled_policy_gives_the_same_data():
    def compiled():
        env, policy = make()
        return env, torch.compile(policy, backend="eager")

    make = with_policy(pendulum, mlp_policy)
    with torch.no_grad():
        assert_same(*(assert_rollouts_agree(each, 4) for each in (make, compiled)))
    options = {"frames_per_batch": 4, "total_frames": 4}
    assert_same(*(assert_collections_agree(each, **options)[0] for each in (make, compiled)))


def test_a_layer_compiled_in_place_is_called():
    graphs = []
    policy = of(nn.Sequential(Doubled(3, 1)))
    policy.module[0].compile(backend=lambda graph, _: graphs.append(graph) or graph)
    rlnb.rollout(Walk(), 2, policy)
    assert graphs


def test_inside_a_compiled_function():
    def total(env, policy):
        data = rlnb.rollout(env, 3, policy)
        return data["next", "reward"].sum() + next(batches)["action"].sum()

    results = []
    for function in (total, torch.compile(total, backend="eager")):
        torch.manual_seed(0)
        batches = rlnb.collect(Walk(), frames_per_batch=2)
        results.append(function(Walk(), mlp_policy(None)))
    assert results[0] == results[1]
