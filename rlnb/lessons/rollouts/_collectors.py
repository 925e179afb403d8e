"""``rlnb.Collector`` against TorchRL's, on the envs that training scripts build."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium
import torch
from tensordict import TensorDictBase
from torch import nn
from torch.nn.functional import softplus
from torchrl import collectors, envs
from torchrl.envs import Compose, EnvBase, GymEnv, GymWrapper, SerialEnv, TransformedEnv

from rlnb.lab import Candidate
from rlnb.lessons.rollouts._envs import make_actor
from rlnb.lessons.rollouts._workloads import EPISODE, Candidates
from rlnb.rollouts import Collector

# Or TorchRL warns that it will one day add an InitTracker for this actor, which needs none.
_AS_GIVEN: dict[str, Any] = {"auto_register_policy_transforms": False}


def pendulum() -> EnvBase:
    return GymEnv("Pendulum-v1")


def vector_pendulums(count: int) -> EnvBase:
    mode = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    return GymWrapper(gymnasium.make_vec("Pendulum-v1", count, "sync", vector_kwargs=mode))


def as_in_ppo() -> EnvBase:
    scale = envs.ObservationNorm(0.0, 2.0, in_keys=["observation"])
    clip = envs.ClipTransform(["observation"], low=-10, high=10)
    return TransformedEnv(pendulum(), Compose(scale, clip, envs.RewardSum(), envs.StepCounter()))


def as_in_sac(count: int) -> EnvBase:
    """The env of TorchRL's SAC script. With one member, its ``ParallelEnv`` is a ``SerialEnv``."""
    batch = partial(envs.ParallelEnv, serial_for_single=True) if count == 1 else SerialEnv
    bookkeeping = envs.InitTracker(), envs.StepCounter(), envs.DoubleToFloat(), envs.RewardSum()
    return TransformedEnv(batch(count, pendulum), Compose(*bookkeeping))


def _take(batches: Iterator[TensorDictBase], count: int) -> Callable[[], list[TensorDictBase]]:
    return lambda: [next(batches) for _ in range(count)]


@torch.no_grad()
def _by_hand(env: gymnasium.Env, network: nn.Module) -> None:
    """An episode in plain PyTorch, with log-probabilities, and with nothing stored."""
    observation, _ = env.reset()
    for _ in range(EPISODE):
        loc, scale = network(torch.from_numpy(observation))
        noise = torch.randn_like(loc)
        x = loc + scale * noise
        (-0.5 * noise**2 - scale.log() + 2 * (x + softplus(-2 * x))).sum()
        observation, *_ = env.step((2 * x.tanh()).numpy())


def collector_race(
    make_env: Callable[[], EnvBase] = pendulum, frames: int = EPISODE, capture: bool | None = None
) -> Candidates:
    """One call takes an episode's worth of steps in each env, so that resets are paid for."""
    actor, candidates = make_actor(), dict[str, Any]()
    kinds = {"torchrl": collectors.Collector, "rlnb": partial(Collector, capture=capture)}
    for name, kind in kinds.items():
        env = make_env()
        with torch.random.fork_rng(devices=[]):
            env.set_seed(0)
            collector = kind(env, actor, frames_per_batch=frames, **_AS_GIVEN)
        candidates[name] = _take(iter(collector), max(1, EPISODE * env.numel() // frames))
    if make_env is pendulum:
        by_hand = partial(_by_hand, gymnasium.make("Pendulum-v1"), actor.module[0].module)
        candidates["plain PyTorch"] = Candidate(by_hand, check=False)
    return candidates


def batched_pendulums(count: int = 8, frames: int = 400) -> Candidates:
    """The same number of frames by ``rlnb.Collector``: from one env, and from ``count`` at once."""
    made = {
        "one env": pendulum(),
        "vector env": vector_pendulums(count),
        "SerialEnv": SerialEnv(count, pendulum),
    }
    return {
        name: Candidate(
            Collector(env, make_actor(), frames_per_batch=frames, **_AS_GIVEN).next, check=False
        )
        for name, env in made.items()
    }


def worker_race(workers: int = 2, frames: int = 2000) -> Candidates:
    """Each call sends the weights to the workers, and takes a batch. They end with the race."""
    actor, candidates = make_actor(), dict[str, Any]()

    def take(collector: Any, batches: Iterator[TensorDictBase]) -> TensorDictBase:
        collector.update_policy_weights_()
        return next(batches).exclude("collector")  # the ids go to whichever worker asks first

    for name, kind in (("torchrl", collectors.Collector), ("rlnb", Collector)):
        options: dict[str, Any] = {"num_collectors": workers, "sync": True, "cat_results": "stack"}
        collector = kind(pendulum, actor, frames_per_batch=frames, **options, **_AS_GIVEN)
        collector.set_seed(0)
        collector.reset()
        candidates[name] = partial(take, collector, iter(collector))
    one = Collector(pendulum, actor, frames_per_batch=frames, **_AS_GIVEN)
    return candidates | {"rlnb, one process": Candidate(one.next, check=False)}
