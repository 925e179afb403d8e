"""Every kind of env, each with a policy or with none, and the path that it should take."""

from functools import partial

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torchrl import envs
from torchrl.data import Binary, Categorical, Unbounded
from torchrl.envs import Compose, GymEnv, GymWrapper, SerialEnv, TransformedEnv
from torchrl.modules import GRUModule, LSTMModule
from torchrl.testing import mocking_classes as mocks

from rlnb.benchmarks import cue_recall
from tests.rollouts.support import (
    Count,
    FreshGymCount,
    Team,
    Walk,
    cartpole,
    dqn_policy,
    mlp_policy,
    pendulum,
    recurrent,
    sac_policy,
    vector_env,
    with_policy,
)


def transformed(make_env, *makers):
    return lambda: TransformedEnv(make_env(), Compose(*(make() for make in makers)))


def cue_recall_with_lstm():
    actor = cue_recall.make_actor(hidden=4)
    return cue_recall.make_env(actor, envs=3, steps=4), actor


def type_checked():
    env = pendulum()
    env.run_type_checks = True
    return env


class Informing(FreshGymCount):
    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"half": self.count[0] / 2}


def with_info():
    return GymWrapper(Informing(4)).set_info_dict_reader(envs.default_info_dict_reader(["half"]))


def nested_observations():
    inner = FreshGymCount(4, as_dict=True)
    space = gymnasium.spaces.Dict(inner=inner.observation_space)
    return GymWrapper(gymnasium.wrappers.TransformObservation(inner, lambda o: {"inner": o}, space))


class OwnStep(Walk):
    def step(self, tensordict):
        return super().step(tensordict.set("action", -tensordict["action"]))


class OwnRule(Walk):
    def maybe_reset(self, tensordict):
        return self.reset() if self.time >= 2 else tensordict


def resetting_itself():
    env = Walk([2, 3])
    env._torchrl_native_autoreset = True  # as TorchRL marks its Isaac Lab envs
    return env


def in_float64():
    return GymWrapper(gymnasium.wrappers.DtypeObservation(FreshGymCount(4), np.float64))


def pendulum_in_float64(**kwargs):
    made = gymnasium.make("Pendulum-v1", max_episode_steps=6)
    return GymWrapper(gymnasium.wrappers.DtypeObservation(made, np.float64), **kwargs)


def one_worker():
    return envs.ParallelEnv(1, pendulum_in_float64, serial_for_single=True)


def vector_cartpoles(**kwargs):
    mode = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    made = gymnasium.make_vec("CartPole-v1", 3, "sync", mode, max_episode_steps=5)
    return GymWrapper(made, **kwargs)


def masked():
    class Masked(mocks.CountingEnv):
        def __init__(self):
            super().__init__()
            self.action_spec = Categorical(4)
            self.observation_spec["action_mask"] = Binary(4, dtype=torch.bool)

        def _mask(self):
            return torch.arange(4) != self.count % 4

        def _reset(self, tensordict, **kwargs):
            return super()._reset(tensordict, **kwargs).set("action_mask", self._mask())

        def _step(self, tensordict):
            outcome = super()._step(TensorDict(action=torch.ones(1, dtype=torch.int8)))
            return outcome.set("action_mask", self._mask())

    return TransformedEnv(Masked(), envs.ActionMask())


short_pendulum = partial(GymEnv, "Pendulum-v1", max_episode_steps=4)
batch = partial(Walk, [3, 5, 7])
bookkeeping = (partial(envs.StepCounter, 4), envs.InitTracker, envs.RewardSum)
frames = partial(envs.CatFrames, 2, -1, in_keys=["observation"], out_keys=["frames"])
normalised = partial(envs.ObservationNorm, 1.0, 2.0, in_keys=["observation"])
scaled_action = partial(envs.ObservationNorm, 0.0, 2.0, [], [], ["action"], ["action"])
renamed = partial(envs.RenameTransform, ["observation"], ["seen"], ["action"], ["torque"])
bounded_sac = partial(sac_policy, distribution_kwargs={"low": -2.0, "high": 2.0})

GYMNASIUM = {
    "pendulum": with_policy(pendulum, mlp_policy),
    "pendulum, random": pendulum,
    "pendulum, tanh-normal": with_policy(pendulum, bounded_sac),
    "pendulum on the cpu": with_policy(partial(pendulum, device="cpu"), sac_policy),
    "cartpole, one-hot": with_policy(partial(cartpole, max_episode_steps=9), dqn_policy),
    "cartpole, categorical": with_policy(
        partial(cartpole, categorical_action_encoding=True), dqn_policy
    ),
    "frozen lake": partial(GymEnv, "FrozenLake-v1"),
    "frozen lake, categorical": partial(GymEnv, "FrozenLake-v1", categorical_action_encoding=True),
    "dict observations": lambda: GymWrapper(FreshGymCount(5, as_dict=True)),
    "float64": in_float64,
    "vector, same step": partial(vector_env, "SAME_STEP"),
    "vector, disabled": partial(vector_env, "DISABLED"),
    "vector, truncated": vector_cartpoles,
    "vector, categorical": partial(vector_cartpoles, categorical_action_encoding=True),
    "vector, bookkeeping": transformed(partial(vector_env, "SAME_STEP"), *bookkeeping),
    "bookkeeping": with_policy(transformed(pendulum, *bookkeeping), mlp_policy),
    "normalised": with_policy(transformed(pendulum, normalised, envs.RewardSum), mlp_policy),
    "skipping transform": transformed(pendulum, partial(envs.FrameSkipTransform, 2)),
    "scaled action": with_policy(transformed(pendulum, scaled_action), mlp_policy),
    "double to float": transformed(in_float64, envs.DoubleToFloat),
    "running norm": transformed(pendulum, partial(envs.VecNormV2, ["observation"])),
    "lstm": lambda: recurrent(LSTMModule, pendulum()),
    "gru": lambda: recurrent(GRUModule, pendulum(), num_layers=2),
    "serial": with_policy(partial(SerialEnv, 2, pendulum), mlp_policy),
    "serial, bookkeeping": transformed(partial(SerialEnv, 2, cartpole), *bookkeeping),
    "serial, lstm": lambda: recurrent(LSTMModule, SerialEnv(2, [pendulum, short_pendulum])),
    "serial, categorical": partial(
        SerialEnv, 3, partial(cartpole, categorical_action_encoding=True)
    ),
    "serial, dict": partial(SerialEnv, 2, lambda: GymWrapper(FreshGymCount(5, as_dict=True))),
    "serial, lake": partial(SerialEnv, 2, partial(GymEnv, "FrozenLake-v1")),
    "as in the sac script": with_policy(
        transformed(one_worker, *bookkeeping, envs.DoubleToFloat), sac_policy
    ),
    "as in the ppo script": with_policy(
        transformed(
            partial(pendulum_in_float64, device="cpu"),
            partial(envs.VecNorm, ["observation"], decay=0.99),
            partial(envs.ClipTransform, ["observation"], low=-1, high=1),
            *bookkeeping,
            envs.DoubleToFloat,
        ),
        partial(sac_policy, return_log_prob=True),
    ),
}

DIRECT = {
    "own reset rule": with_policy(OwnRule, mlp_policy),
    "walk": with_policy(Walk, mlp_policy),
    "walk on the cpu": with_policy(partial(Walk, device="cpu"), mlp_policy),
    "batch": with_policy(batch, mlp_policy),
    "batch, random": batch,
    "batch, tanh-normal": with_policy(batch, sac_policy),
    "grid": with_policy(partial(Walk, [[2, 3, 4], [4, 5, 6]]), mlp_policy),
    "batch, bookkeeping": with_policy(transformed(batch, *bookkeeping), mlp_policy),
    "batch, frames": with_policy(transformed(batch, frames), mlp_policy),
    "batch, lstm": lambda: recurrent(LSTMModule, batch(), num_layers=2),
    "batch, gru": lambda: recurrent(GRUModule, batch()),
    "cue recall": cue_recall_with_lstm,
    "stateless": envs.PendulumEnv,
    "tic-tac-toe": envs.TicTacToeEnv,
    "masked": masked,
    "nested observations": nested_observations,
    "step only": partial(Count, "step only", 5),
    "frame skip": partial(pendulum, frame_skip=2),
    "frames": with_policy(transformed(pendulum, frames), mlp_policy),
    "info": with_info,
    "renamed action": transformed(pendulum, renamed),
    "serial, transforms inside": partial(SerialEnv, 2, transformed(pendulum, envs.RewardSum)),
    "serial teams": partial(SerialEnv, 2, Team),
    "auto-resetting": lambda: mocks.AutoResettingCountingEnv(2, auto_reset=True),
    "counting": mocks.CountingEnv,
    "counting batch": lambda: mocks.CountingBatchedEnv(torch.tensor([1, 3]), batch_size=[2]),
    "nested": mocks.NestedCountingEnv,
    "nested, root done": partial(mocks.NestedCountingEnv, 2, has_root_done=True, batch_size=[2]),
    "nested, bookkeeping": transformed(mocks.NestedCountingEnv, *bookkeeping),
    "multi-agent": partial(mocks.MultiAgentCountingEnv, 3),
    "multi-key": mocks.MultiKeyCountingEnv,
    "differing agents": partial(mocks.HeterogeneousCountingEnv, 2),
    "differing agents, batch": partial(mocks.HeterogeneousCountingEnv, 2, batch_size=[2]),
    "metadata": mocks.EnvWithMetadata,
    "dynamic": mocks.EnvWithDynamicSpec,
    "scalar action": mocks.EnvWithScalarAction,
    "tensorclass": mocks.EnvWithTensorClass,
    "pixels": mocks.DiscreteActionConvMockEnv,
}

GENERAL = {
    "type checks": with_policy(type_checked, mlp_policy),
    "own step": with_policy(OwnStep, mlp_policy),
    "native auto-reset": resetting_itself,
}

seen = ["observation"]
TRANSFORMS = {
    "counter with its own keys": partial(envs.StepCounter, 3, "cut", "n"),
    "counter that leaves done": partial(envs.StepCounter, 3, update_done=False),
    "two counters": lambda: Compose(envs.StepCounter(4), envs.StepCounter(2, step_count_key="n")),
    "tracker with its own key": partial(envs.InitTracker, "fresh"),
    "sum into a group": partial(envs.RewardSum, ["reward"], [("sums", "reward")]),
    "sum of scaled rewards": lambda: Compose(envs.RewardScaling(0.0, 2.0), envs.RewardSum()),
    "random primer": lambda: envs.TensorDictPrimer(z=Unbounded(2), random=True, expand_specs=True),
    "renamed reward": partial(envs.RenameTransform, ["reward"], ["score"]),
    "selected": partial(envs.SelectTransform, "observation"),
    "target return": partial(envs.TargetReturn, 3.0),
    "pooled over time": partial(envs.TimeMaxPool, seen, T=2),
    "trajectory counter": envs.TrajCounter,
    "discrete actions": partial(envs.ActionDiscretizer, 3),
    "cast": partial(envs.DTypeCastTransform, torch.float32, torch.float64),
    "skipped steps": lambda: Compose(
        envs.StepCounter(), envs.ConditionalSkip(lambda td: td["step_count"][..., 0] == 2)
    ),
}


class Sampling(gymnasium.Env):
    """Observes at random, and is rewarded with the sum of the action."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.time += 1
        reward = np.sum(action["a"] if isinstance(action, dict) else action)
        return self.observation_space.sample(), np.float32(reward), self.time > 2, False, {}


box = spaces.Box(-1, 1, (2,))
SPACES = {
    "scalars": (spaces.Box(0, 1, ()), spaces.Box(0, 1, ())),
    "image": (spaces.Box(0, 255, (4, 4, 3), np.uint8), spaces.Discrete(3)),
    "integers": (spaces.Box(0, 5, (2,), np.int32),) * 2,
    "multi-discrete": (spaces.MultiDiscrete([2, 3]),) * 2,
    "multi-binary": (spaces.MultiBinary(3),) * 2,
    "dict of actions": (box, spaces.Dict(a=box, b=spaces.Discrete(2))),
    "dict with a choice": (spaces.Dict(a=box, b=spaces.Discrete(3)), box),
    "dict with a state": (spaces.Dict(state=box, b=box), box),
    "text": (spaces.Dict(a=box, b=spaces.Text(4)), box),
}

PATHS = {"Gymnasium": GYMNASIUM, "_step": DIRECT, "public": GENERAL}
ZOO = GYMNASIUM | DIRECT | GENERAL
