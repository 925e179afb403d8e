"""Lesson 8: an env that can overwrite its state, and the races that only the lesson runs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, GymWrapper, SerialEnv

from rlnb.benchmarks.envs import pendulum
from rlnb.benchmarks.networks import make_actor
from rlnb.benchmarks.rollouts import AS_GIVEN, EPISODE, Candidates, from_seed
from rlnb.lab import Candidate
from rlnb.rollouts import Collector, rollout


class Tally(EnvBase):
    """Adds up its actions. With ``in_place`` it keeps the sum in one tensor, as simulators do."""

    def __init__(self, in_place: bool = False) -> None:
        super().__init__()
        self.observation_spec = Composite(observation=Unbounded((1,)))
        self.action_spec = Unbounded((1,))
        self.reward_spec = Unbounded((1,))
        self.in_place, self.total = in_place, torch.zeros(1)

    def _set_seed(self, seed: int | None) -> None:
        """Nothing here is random."""

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        self.total = torch.zeros(1)
        return TensorDict(observation=self.total)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        action = tensordict["action"]
        self.total = self.total.add_(action) if self.in_place else self.total + action
        return TensorDict(observation=self.total, reward=torch.zeros(1))


def ladder(env: EnvBase, policy: Any, rollouts: dict[str, Callable[..., Any]]) -> Candidates:
    """An episode by each ``rollout(env, steps, policy)``, checked on what a learner would read."""

    def essentials(data: TensorDictBase) -> list[torch.Tensor]:
        keys = ["observation", "action", *(("next", k) for k in ("observation", "reward", "done"))]
        return [data[key] for key in keys]

    return {
        name: from_seed(env, partial(run, env, EPISODE, policy), essentials)
        for name, run in rollouts.items()
    }


def agrees_with_torchrl(env: EnvBase, policy: Any, steps: int) -> bool:
    """Whether both libraries record the same bits from the same seed, across resets."""
    results = []
    for run in (env.rollout, partial(rollout, env)):
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            env.set_seed(0)
            torch.manual_seed(0)
            data = run(steps, policy, break_when_any_done=False)
        results.append(dict(data.items(True, True)))
    expected, actual = results
    return expected.keys() == actual.keys() and all(actual[k].equal(expected[k]) for k in expected)


def vector_pendulums(count: int) -> EnvBase:
    mode = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    return GymWrapper(gymnasium.make_vec("Pendulum-v1", count, "sync", vector_kwargs=mode))


def batched_pendulums(count: int = 8, frames: int = 400) -> Candidates:
    """The same number of frames by ``rlnb.Collector``: from one env, and from ``count`` at once."""
    made = {
        "one env": pendulum(),
        "vector env": vector_pendulums(count),
        "SerialEnv": SerialEnv(count, pendulum),
    }
    return {
        name: Candidate(
            Collector(env, make_actor(), frames_per_batch=frames, **AS_GIVEN).next, check=False
        )
        for name, env in made.items()
    }


def memory(batch: int = 32, width: int = 64, steps: int = 200, size: int = 3, **_: Any) -> float:
    """Bytes for ``torch_rollouts``: three results kept for the check, and one being built."""
    return 4 * (12 * batch * steps * (size + 2) + width * (width + size + 4 * batch)) + 4e4 * steps
