"""Inputs on which an earlier engine, or TorchRL, gives a wrong answer and no error."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.data import Binary, Bounded, Categorical, Composite, Unbounded
from torchrl.envs import (
    ActionMask,
    EnvBase,
    GymEnv,
    GymWrapper,
    InitTracker,
    RewardScaling,
    SerialEnv,
    StepCounter,
    TransformedEnv,
)

import rlnb
from tests.rollouts.support import (
    FreshGymCount,
    Team,
    Walk,
    assert_rollouts_agree,
    assert_same,
    cartpole,
    mlp_policy,
    pendulum,
    seeded,
)

from torchrl.collectors import Collector  # isort: skip

pytestmark = pytest.mark.filterwarnings("ignore")

COLLECTORS = {"collect": rlnb.collect, "Collector": rlnb.Collector}
both_collectors = pytest.mark.parametrize("collector", COLLECTORS.values(), ids=COLLECTORS)


def without_gravity(env):
    env.base_env.rebuild_with_kwargs(g=0.0)
    env.set_seed(3)
    env.base_env.reset()


CHANGES = {
    "rebuilt": without_gravity,
    "a transform is appended": lambda env: env.append_transform(RewardScaling(0.0, 10.0)),
    "a transform is inserted": lambda env: env.insert_transform(0, RewardScaling(1.0, 2.0)),
    "frames are skipped": lambda env: setattr(env.base_env, "wrapper_frame_skip", 2),
    "a method is replaced": lambda env: setattr(env.base_env, "read_action", lambda a: -a.numpy()),
    "the step limit": lambda env: setattr(env.transform, "max_steps", 2),
}


@both_collectors
@pytest.mark.parametrize("capture", [None, False])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_an_env_that_changes_between_batches(change, collector, capture, records_early):
    def run(kind, **options):
        env, policy = seeded(
            lambda: (TransformedEnv(GymEnv("Pendulum-v1"), StepCounter(50)), mlp_policy(None))
        )
        batches = iter(kind(env, policy, frames_per_batch=8, **options))
        next(batches)
        change(env)
        return next(batches)

    assert_same(run(Collector), run(collector, capture=capture))


@pytest.mark.parametrize("by", ["callback", "policy"])
def test_a_transform_that_is_appended_during_a_rollout(by):
    env, calls = TransformedEnv(cartpole(), StepCounter()), []

    def append(*_):
        calls.append(None)
        if len(calls) == {"callback": 2, "policy": 3}[by]:
            env.append_transform(RewardScaling(0.0, 10.0))

    options = {"callback": append}
    if by == "policy":
        options = {"policy": lambda td: append() or env.rand_action(td)}
    assert rlnb.rollout(env, 4, **options)["next", "reward"].flatten().tolist() == [1, 1, 10, 10]


@both_collectors
def test_a_transform_that_adds_an_entry_begins_new_episodes(collector):
    env = TransformedEnv(Walk(9), StepCounter())
    batches = iter(collector(env, frames_per_batch=2))
    next(batches)
    env.append_transform(InitTracker())
    batch = next(batches)
    assert batch["is_init"].flatten().tolist() == [True, False]
    assert batch["collector", "traj_ids"].tolist() == [1, 1]


@pytest.mark.parametrize("around", [lambda make: make(), partial(SerialEnv, 2)])
def test_a_reward_that_is_a_tensor_without_dimensions(around, records_early):
    def make():
        return GymWrapper(gymnasium.wrappers.TransformReward(FreshGymCount(), torch.tensor))

    env = around(make)
    with torch.no_grad():
        rewards = rlnb.rollout(env, 7, break_when_any_done=False)["next", "reward"]
    assert rewards.shape == (*env.batch_size, 7, 1)


@both_collectors
@pytest.mark.parametrize("capture", [True, False])
def test_a_batch_shares_no_memory_with_the_engine(collector, capture, records_early):
    size = 8192
    batches = iter(collector(Walk([7] * size), frames_per_batch=2 * size, capture=capture))
    ends = []
    for _ in range(4):
        batch = next(batches)
        ends += batch["next", "done"].all(0).flatten().tolist()
        for leaf in batch.values(True, True):
            leaf.fill_(1)
    assert ends == [False] * 6 + [True, False]
    assert next(batches)["collector", "traj_ids"].min() == size


class OneLegalMove(EnvBase):
    """Only action `time % 4` is legal. A reset gives every member the mask of time 0."""

    def __init__(self, lengths):
        lengths = torch.tensor(lengths)
        super().__init__(batch_size=lengths.shape)
        shape = self.batch_size
        self.lengths, self.time = lengths.unsqueeze(-1), torch.zeros(*shape, 1, dtype=torch.int64)
        mask = Binary(4, (*shape, 4), dtype=torch.bool)
        self.observation_spec = Composite(action_mask=mask, shape=shape)
        self.action_spec = Categorical(4, shape)

    def _set_seed(self, seed):
        pass

    def _reset(self, tensordict, **kwargs):
        mask = None if tensordict is None else tensordict.get("_reset", None)
        self.time = 0 * self.time if mask is None else self.time * ~mask
        return TensorDict(action_mask=torch.arange(4) == 0 * self.time, batch_size=self.batch_size)

    def _step(self, tensordict):
        self.time = self.time + 1
        outcome = {"action_mask": torch.arange(4) == self.time % 4, "reward": self.time.float()}
        return TensorDict({**outcome, "done": self.time >= self.lengths}, self.batch_size)


def masked(lengths):
    return TransformedEnv(OneLegalMove(lengths), ActionMask())


@pytest.mark.parametrize(
    "run",
    [
        lambda env: rlnb.rollout(env, 12, break_when_any_done=False),
        lambda env: next(rlnb.collect(env, frames_per_batch=24)),
        lambda env: rlnb.Collector(env, frames_per_batch=24).next(),
        lambda env: rlnb.Collector(env, frames_per_batch=24, init_random_frames=24).next(),
    ],
)
@pytest.mark.parametrize(
    "make",
    [
        partial(masked, 7),
        partial(masked, [3, 5]),
        partial(SerialEnv, 2, [partial(masked, 3), partial(masked, 5)]),
    ],
    ids=["by a step", "by a partial reset", "inside a SerialEnv"],
)
def test_random_actions_are_legal_however_the_mask_changed(make, run, records_early):
    data = run(make())
    assert data["action_mask"].gather(-1, data["action"].unsqueeze(-1)).all()


@both_collectors
def test_one_agent_being_done_does_not_begin_a_trajectory(collector):
    class Alike(Team):
        def __init__(self):
            super().__init__()
            agents = Composite(position=Unbounded((2, 2)), shape=(2,))
            self.observation_spec = Composite(agents=agents)

        def _observe(self):
            agents = {"position": torch.ones(2, 2), "done": self.time >= torch.tensor([[2], [4]])}
            return TensorDict(agents=TensorDict(agents, [2]), done=torch.tensor([self.time >= 4]))

    batch = next(iter(collector(Alike(), frames_per_batch=8)))
    assert batch["collector", "traj_ids"].tolist() == [0, 0, 0, 0, 1, 1, 1, 1]


class Shifted(FreshGymCount):
    action_space = gymnasium.spaces.Discrete(3, start=-1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: GymWrapper(Shifted()),
        lambda: GymWrapper(Shifted(), categorical_action_encoding=True, frame_skip=2),
        lambda: TransformedEnv(SerialEnv(2, lambda: GymWrapper(Shifted())), StepCounter()),
    ],
)
def test_actions_that_do_not_start_at_zero_are_refused(make):
    with pytest.raises(ValueError, match=r"do not start at 0.*TransformAction"):
        rlnb.rollout(make(), 3)


def test_the_cure_for_shifted_actions_works():
    space = gymnasium.spaces.Discrete(3)
    env = GymWrapper(gymnasium.wrappers.TransformAction(Shifted(), lambda a: a - 1, space))
    rewards = rlnb.rollout(env, 3, actions=torch.eye(3, dtype=torch.int64))["next", "reward"]
    assert rewards.flatten().tolist() == [-1, 0, 1]


def test_observations_that_do_not_start_at_zero_are_refused():
    class Lake(gymnasium.ObservationWrapper):
        observation_space = gymnasium.spaces.Discrete(16, start=np.int64(1))

        def observation(self, observation):
            return observation - 0

    with pytest.raises(ValueError, match="TransformObservation"):
        rlnb.explain(GymWrapper(Lake(gymnasium.make("FrozenLake-v1"))))


def test_an_action_spec_that_says_less_than_the_env_takes():
    """As a world model has, whose specs are those of the real env without its batch."""

    def make():
        env = Walk([3, 3])
        env.action_spec = Bounded(-1, 1, (2, 2))
        return env, TensorDictModule(torch.nn.Linear(3, 3), ["observation"], ["action"])

    with pytest.warns(UserWarning, match="The policy wrote 'action'"):
        assert_rollouts_agree(make)


def test_an_untried_torchrl_takes_every_step_itself(monkeypatch, records_early):
    reason = rlnb.explaining.Reason("torchrl 9", "Untried.")
    monkeypatch.setattr(rlnb.versions, "_UNTRIED", reason)
    env, steps = pendulum(), []
    own_step = type(env).step
    monkeypatch.setattr(type(env), "step", lambda *args: steps.append(1) or own_step(*args))
    rlnb.rollout(env, 5)
    for collector in COLLECTORS.values():
        batches = collector(env, frames_per_batch=8)
        next(iter(batches))
        assert rlnb.explain(batches).reasons == (reason,)
    assert len(steps) == 21
    assert rlnb.explain(env).reasons == (reason,)
