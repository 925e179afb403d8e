"""The same data and the same random draws as TorchRL, on every kind of env."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.envs import (
    GymWrapper,
    InitTracker,
    NextObservationDelta,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
)

import rlnb
from tests.rollouts.support import (
    Team,
    Walk,
    assert_collections_agree,
    assert_rollouts_agree,
    assert_same,
    cartpole,
    mlp_policy,
    pendulum,
    seeded,
    with_policy,
)
from tests.rollouts.zoo import PATHS, SPACES, TRANSFORMS, ZOO, Sampling, batch, transformed

pytestmark = pytest.mark.filterwarnings("ignore")

# TorchRL leaves a scratch key in a group with flags of its own; see the test below.
LEAKS_SCRATCH_KEY = {"nested", "nested, bookkeeping", "differing agents", "differing agents, batch"}
# TorchRL itself raises on these.
NO_WAITING = {"vector, disabled"}
NO_COLLECTOR = {"nested, bookkeeping"}
# TorchRL's random policy ignores the mask; see test_cases.py.
NO_COLLECTOR |= {"masked"}
# TorchRL gives a new trajectory id when one agent is done; see test_cases.py.
OWN_IDS = {"multi-key", "nested, root done", "serial teams"}


@pytest.mark.parametrize(("path", "name"), [(p, name) for p in PATHS for name in PATHS[p]])
def test_until_any_episode_ends(path, name):
    assert path in rlnb.explain(*seeded(ZOO[name])).facts["each step calls"]
    assert_rollouts_agree(ZOO[name])


@pytest.mark.parametrize("name", ZOO)
def test_through_resets(name):
    assert assert_rollouts_agree(ZOO[name], break_when_any_done=False).shape[-1] == 12


@pytest.mark.parametrize("name", sorted(ZOO.keys() - LEAKS_SCRATCH_KEY - NO_WAITING))
def test_until_all_episodes_end(name):
    assert_rollouts_agree(ZOO[name], break_when_all_done=True)


@pytest.mark.parametrize("name", sorted(LEAKS_SCRATCH_KEY))
def test_waiting_for_all_leaves_no_scratch_key(name):
    expected = seeded(ZOO[name])[0].rollout(12, break_when_all_done=True)
    actual = rlnb.rollout(seeded(ZOO[name])[0], 12, break_when_all_done=True)
    assert "_neg_step" not in str(actual)
    for key in seeded(ZOO[name])[0].done_keys:
        assert_same(expected["next", key], actual["next", key])


@pytest.mark.parametrize("name", sorted(ZOO.keys() - NO_COLLECTOR))
def test_collection(name):
    options = {"frames_per_batch": 6, "total_frames": 24, "init_random_frames": 6}
    assert_collections_agree(ZOO[name], same_ids=name not in OWN_IDS, **options)


@pytest.mark.parametrize("make_env", [pendulum, batch], ids=["gymnasium", "batch"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name, make_env):
    def make():
        return TransformedEnv(make_env(), TRANSFORMS[name]())

    assert_rollouts_agree(make, 9, break_when_any_done=False)


@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize("name", SPACES)
def test_gymnasium_spaces(name, categorical):
    def make():
        return GymWrapper(Sampling(*SPACES[name]), categorical_action_encoding=categorical)

    assert_rollouts_agree(make, 5, break_when_any_done=False)


def test_a_transform_that_edits_the_record_edits_the_last_step_too():
    make = transformed(pendulum, NextObservationDelta)
    expected = seeded(make)[0].rollout(5)
    assert_same(expected, rlnb.rollout(seeded(make)[0], 5, break_when_any_done=False))
    assert "observation" not in expected["next"]


@settings(max_examples=15)
@given(
    lengths=st.integers(1, 4) | st.lists(st.integers(1, 4), min_size=1, max_size=3),
    makers=st.lists(
        st.sampled_from([partial(StepCounter, 3), InitTracker, RewardSum]), unique=True, min_size=1
    ),
    steps=st.integers(1, 7),
    mode=st.sampled_from([{}, {"break_when_any_done": False}, {"break_when_all_done": True}]),
)
def test_any_episode_lengths_and_bookkeeping(lengths, makers, steps, mode):
    make = with_policy(transformed(partial(Walk, lengths), *makers), mlp_policy)
    assert_rollouts_agree(make, steps, **mode)
    assert_collections_agree(make, frames_per_batch=steps, total_frames=9)


def test_agents_that_differ_each_advance():
    expected = seeded(Team)[0].rollout(9, break_when_any_done=False)
    actual = rlnb.rollout(seeded(Team)[0], 9, break_when_any_done=False)
    assert_same(expected["next"], actual["next"])
    # TorchRL keeps the reset's value of an entry that one agent alone has.
    assert actual["agents"][:, 0]["lidar"][:, 0].tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 0]
    assert actual["agents"][:, 1]["position"].shape == (9, 3)


def test_one_agent_being_done_does_not_end_the_episode():
    assert rlnb.rollout(Team(), 9).shape == (4,)


def test_agents_that_differ_can_be_collected():
    first, second = rlnb.collect(Team(), frames_per_batch=3, total_frames=6)
    assert first["agents"][:, 0]["lidar"][:, 0].tolist() == [0, 1, 2]
    assert second["agents"][:, 0]["lidar"][:, 0].tolist() == [3, 0, 1]
    assert second["next", "agents"][:, 1]["position"].shape == (3, 3)


def test_a_batch_given_to_an_env_that_has_none():
    def run(roll):
        env = seeded(ZOO["stateless"])[0]
        return roll(env, 5, tensordict=env.reset(env.gen_params(batch_size=[4])), auto_reset=False)

    actual = run(rlnb.rollout)
    assert actual.shape == (4, 5)
    assert_same(run(lambda env, *args, **kwargs: env.rollout(*args, **kwargs)), actual)


def test_a_serial_env_whose_members_end_apart():
    make = partial(SerialEnv, 2, [partial(cartpole, max_episode_steps=n) for n in (2, 3)])
    batch, _ = assert_collections_agree(make, frames_per_batch=12, total_frames=24)
    assert batch["collector", "traj_ids"].tolist() == [[0, 0, 2, 2, 4, 4], [1, 1, 1, 3, 3, 3]]


def test_an_env_may_return_rewards_and_flags_without_their_last_dimension():
    class Bare(Walk):
        def _step(self, tensordict):
            outcome = super()._step(tensordict)
            bare = {key: outcome[key].squeeze(-1) for key in ("reward", "terminated")}
            return TensorDict({**outcome, **bare}, self.batch_size)

    data = assert_rollouts_agree(partial(Bare, [2, 3]), break_when_any_done=False)
    assert data["next", "reward"].shape == data["next", "done"].shape == torch.Size([2, 12, 1])
