"""A replayed step gives TorchRL's data, and stops being replayed when it would not."""

import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs, modules
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, GymWrapper, SerialEnv, TransformedEnv

import rlnb
from rlnb import lab
from rlnb.benchmarks.envs import Drift
from rlnb.recording import cache
from tests.rollouts.support import (
    Count,
    FreshGymCount,
    GymCount,
    Walk,
    assert_collections_agree,
    assert_rollouts_agree,
    assert_same,
    mlp_policy,
    pendulum,
    sac_policy,
    seeded,
    with_policy,
)
from tests.rollouts.test_envs import NO_COLLECTOR, OWN_IDS
from tests.rollouts.test_policies import RANDOM_POLICIES, Doubled, of
from tests.rollouts.zoo import GYMNASIUM, TRANSFORMS, ZOO, Sampling, bookkeeping, transformed

pytestmark = pytest.mark.filterwarnings("ignore")
early = pytest.mark.usefixtures("records_early")


def collect_both(make, between=None, capture=None, frames=8, batches=3):
    """Compare with TorchRL, calling `between(env, policy)` after each batch. Return `explain`."""
    results = []
    for kind in (Collector, partial(rlnb.Collector, capture=capture)):
        env, policy = seeded(make)
        collector = kind(env, policy, frames_per_batch=frames * env.batch_size.numel())
        results.append([])
        for _ in range(batches):
            results[-1].append(collector.next())
            if between is not None:
                between(env, policy)
        results[-1].append(torch.get_rng_state())
    for pair in zip(*results, strict=True):
        assert_same(*pair)
    return rlnb.explain(collector)


def assert_replayed(explanation, at_least=16):
    assert explanation.fast, explanation
    assert explanation.facts["steps replayed whole"] >= at_least


REPLAYED = [name for name in GYMNASIUM if "vector" not in name and "skipping" not in name]


@early
@pytest.mark.parametrize("name", REPLAYED)
def test_gymnasium_envs_are_replayed(name):
    assert_replayed(collect_both(ZOO[name]))


@early
@pytest.mark.parametrize("name", sorted(ZOO.keys() - set(REPLAYED) - NO_COLLECTOR - OWN_IDS))
def test_any_other_env_gives_the_same_when_all_may_be_recorded(name):
    collect_both(ZOO[name], capture=True, frames=6, batches=2)


@early
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    def make():
        return TransformedEnv(pendulum(), TRANSFORMS[name]())

    with torch.no_grad():
        assert_rollouts_agree(make, 14, break_when_any_done=False)


def noisy(kind, **options):
    def make():
        env = TransformedEnv(pendulum(), envs.InitTracker())
        return env, TensorDictSequential(mlp_policy(None), kind(env.action_spec, **options))

    return make


def convolutional():
    import gymnasium

    spaces = gymnasium.spaces.Box(0, 1, (1, 6, 6)), gymnasium.spaces.Box(-1, 1, (1,))
    layers = modules.ConvNet(1, num_cells=[2], kernel_sizes=3), nn.Linear(32, 1)
    return GymWrapper(Sampling(*spaces)), of(nn.Sequential(*layers))


def multi_agent():
    team = modules.MultiAgentMLP(1, 1, n_agents=3, centralized=False, share_params=False)
    return pendulum(), of(
        nn.Sequential(nn.Unflatten(-1, (3, 1)), team, nn.Flatten(-2), nn.Linear(3, 1))
    )


POLICIES = {
    **{name: make for name, make in RANDOM_POLICIES.items() if "batch" not in name},
    "gaussian noise": noisy(modules.AdditiveGaussianModule),
    "convolutional": convolutional,
    "multi-agent": multi_agent,
}
del POLICIES["tanh-normal, default bounds"], POLICIES["tanh-normal, log-probability"]


@early
@pytest.mark.parametrize("name", POLICIES)
def test_policies_are_replayed(name):
    assert_replayed(collect_both(POLICIES[name]))


@early
def test_noise_with_a_state():
    collect_both(noisy(modules.OrnsteinUhlenbeckProcessModule))


@early
def test_a_torch_env_is_not_recorded_by_default():
    explanation = collect_both(RANDOM_POLICIES["tanh-normal, log-probability"])
    assert [(each.where, each.cure) for each in explanation.reasons] == [
        ("Walk", "Pass capture=True to record it too.")
    ]


@early
def test_an_env_that_assigns_its_state_is_replayed():
    assert_replayed(collect_both(ZOO["cue recall"], capture=True))


@early
@pytest.mark.parametrize("hazard", [0.0, 0.2])
def test_a_torch_env_is_replayed_on_request(hazard):
    make = with_policy(transformed(partial(Drift, 3, hazard=hazard), *bookkeeping), sac_policy)
    assert_replayed(collect_both(make, capture=True))


@early
def test_the_users_code_is_recorded_only_on_request():
    def make():
        return pendulum(), of(Doubled(3, 1))

    for capture, where in ((None, "Doubled"), (False, "capture=False")):
        explanation = collect_both(make, capture=capture)
        assert [reason.where for reason in explanation.reasons] == [where]
        assert explanation.facts["steps replayed whole"] == 0
    assert_replayed(collect_both(make, capture=True))


@early
def test_training_and_annealing_keep_the_recording():
    def train(env, policy):
        policy[1].step(10)
        for weight in policy.parameters():
            weight.data.mul_(0.9)

    assert_replayed(collect_both(RANDOM_POLICIES["epsilon-greedy"], train), at_least=20)


EDITS = {
    "a new weight": lambda net: setattr(net[0], "bias", nn.Parameter(torch.ones(8))),
    "new memory": lambda net: setattr(net[0].bias, "data", torch.ones(8)),
    "a new layer": lambda net: net.append(nn.Tanh()),
    "a hook": lambda net: net.register_forward_hook(lambda _, __, output: -output),
    "a mode": lambda net: net.train(not net.training),
}


@early
@pytest.mark.parametrize("make_env", [pendulum, Walk], ids=["whole step", "not recorded"])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_policy_that_is_edited_between_batches(edit, make_env):
    def make():
        return make_env(), of(
            nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.GLU(), nn.Linear(4, 1))
        )

    collect_both(make, lambda env, policy: edit(policy.module))


@early
def test_a_simulator_that_edits_the_policy_between_two_steps():
    class Meddling(FreshGymCount):
        def step(self, action):
            if self.count[0] == 10:
                self.layer.bias = nn.Parameter(torch.tensor([9.0, -9.0]))
            return super().step(action)

    def make():
        simulator = Meddling()
        simulator.layer = nn.Linear(2, 2)
        env = GymWrapper(simulator)
        return env, modules.QValueActor(simulator.layer, spec=env.action_spec)

    assert collect_both(make).facts["steps replayed whole"] > 0


class Branching(nn.Module):
    def forward(self, observation):
        noise = torch.rand(1)
        return noise if observation[0] < 7 else -noise


class Bonus(envs.Transform):
    def _call(self, outcome):
        noise = torch.rand(1)
        return outcome.set("reward", noise if outcome["observation"][0] < 7 else -noise)


class BranchingEnv(Count):
    def _step(self, tensordict):
        return Bonus()._call(super()._step(tensordict))


@early
@pytest.mark.parametrize(
    "make",
    [
        lambda: (Count("fresh"), of(Branching())),
        lambda: TransformedEnv(GymWrapper(FreshGymCount()), Bonus()),
        partial(BranchingEnv, "fresh"),
    ],
    ids=["policy", "transform", "env"],
)
def test_code_that_takes_another_branch_later(make):
    assert_replayed(collect_both(make, capture=True))


class Reading(nn.Module):
    def forward(self, observation):
        return torch.rand(1) * observation.item()


class Widening(Count):
    def _step(self, tensordict):
        outcome = super()._step(tensordict)
        return outcome if outcome["observation"] < 7 else outcome.set("extra", torch.ones(1))


def adding_a_key(td):
    td["action"] = torch.rand(1)
    return td if td["observation"] < 7 else td.set("extra", torch.ones(1))


@early
@pytest.mark.parametrize("capture", [True, None])
@pytest.mark.parametrize(
    "make",
    [
        lambda: (Count("fresh"), of(Reading())),
        partial(Widening, "fresh"),
        lambda: (Count("fresh"), adding_a_key),
    ],
    ids=["a branch for each step", "env", "policy"],
)
def test_code_whose_results_do_not_fit_the_memory(make, capture):
    with torch.no_grad():
        assert_rollouts_agree(make, 12, capture=capture)


@early
def test_code_that_keeps_what_it_sees_is_called_at_every_step():
    seen = []

    def act(observation):
        seen.append(observation)
        return torch.zeros(1)

    policy = TensorDictModule(act, ["observation"], ["action"])
    with torch.no_grad():
        rlnb.rollout(Count("fresh"), 12, policy, capture=True)
    assert torch.cat(seen).tolist() == list(range(12))


@early
@pytest.mark.parametrize(
    "make",
    [
        *(partial(Count, style, 7) for style in ("state", "array", "input", "container")),
        lambda: GymWrapper(GymCount(7)),
    ],
)
def test_an_env_that_updates_in_place(make):
    with torch.no_grad():
        data = rlnb.rollout(make(), 16, break_when_any_done=False, capture=True)
    assert data["observation"][:, 0].tolist() == [t % 7 for t in range(16)]
    assert data["next", "observation"][:, 0].tolist() == [t % 7 + 1 for t in range(16)]


@early
@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    lengths=st.lists(st.integers(1, 12), min_size=1, max_size=3),
    steps=st.integers(1, 16),
    stops=st.booleans(),
)
def test_any_episode_lengths_and_batch_sizes(lengths, steps, stops):
    makers = [partial(GymEnv, "Pendulum-v1", max_episode_steps=n) for n in lengths]
    make = with_policy(
        transformed(partial(SerialEnv, len(makers), makers), envs.RewardSum), mlp_policy
    )
    with torch.no_grad():
        assert_rollouts_agree(make, steps, break_when_any_done=stops)
    assert_collections_agree(make, frames_per_batch=steps, total_frames=14, init_random_frames=5)


@early
def test_rollouts_share_a_recording_while_it_holds(monkeypatch):
    def evaluations(roll):
        env, policy = seeded(ZOO["as in the sac script"])
        results = []
        for mode in ("RANDOM", "RANDOM", "DETERMINISTIC", "DETERMINISTIC", "RANDOM"):
            with torch.no_grad(), envs.set_exploration_type(envs.ExplorationType[mode]):
                results.append(roll(env, 9, policy, break_when_any_done=False))
            counts.append(len(recordings))
        return results

    recordings, counts, record = [], [], cache.record
    monkeypatch.setattr(cache, "record", lambda *a: recordings.append(a) or record(*a))
    for pair in zip(evaluations(envs.EnvBase.rollout), evaluations(rlnb.rollout), strict=True):
        assert_same(*pair)
    assert counts[5:7] == [2, 2]  # the policy and the transforms, once


@early
def test_a_kept_recording_is_not_pickled_and_does_not_keep_its_env_alive():
    env = pendulum()
    with torch.no_grad():
        rlnb.rollout(env, 6, mlp_policy(None))
    assert b"rlnb.rollouts" not in pickle.dumps(env)
    reference = weakref.ref(env)
    del env
    gc.collect()
    assert reference() is None


def test_a_short_run_records_nothing(monkeypatch):
    monkeypatch.setattr(cache, "record", pytest.fail)
    env, policy = seeded(ZOO["pendulum, tanh-normal"])
    with torch.no_grad():
        assert len(rlnb.rollout(env, 50, policy, break_when_any_done=False)) == 50
    assert len(list(rlnb.Collector(env, policy, frames_per_batch=25, total_frames=50))) == 2


def test_a_replayed_step_calls_little_python():
    def calls(kind):
        env = TransformedEnv(GymEnv("Pendulum-v1"), envs.RewardSum())
        collector = kind(env, sac_policy(env, return_log_prob=True), frames_per_batch=50)
        collector.next()
        return lab.count({"batch": collector.next})["batch"].python_calls

    assert calls(rlnb.Collector) < calls(Collector) / 10
