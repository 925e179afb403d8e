"""Rollouts and collectors, against TorchRL's."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium
import torch
from tensordict import TensorDictBase
from torch import nn
from torch.nn.functional import softplus
from torchrl import collectors
from torchrl.envs import (
    EnvBase,
)

from rlnb.benchmarks.envs import Drift, pendulum
from rlnb.benchmarks.networks import make_actor, make_policy
from rlnb.lab import Candidate
from rlnb.networks import function_of
from rlnb.rollouts import Collector, rollout

Candidates = dict[str, Any]
EPISODE = 200  # the steps in an episode of Pendulum

# Or TorchRL warns that it will one day add an InitTracker for this actor, which needs none.
AS_GIVEN: dict[str, Any] = {"auto_register_policy_transforms": False}


def _raw_gymnasium(env: gymnasium.Env, steps: int, network: nn.Module) -> None:
    """The floor: the simulator and the network's arithmetic, with nothing recorded."""
    (observation, _), forward = env.reset(), function_of(network)
    for _ in range(steps):
        action = forward(torch.from_numpy(observation)).numpy()
        observation, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            observation, _ = env.reset()


def _plain_tensors(env: Drift, steps: int, network: nn.Module) -> None:
    position = torch.randn(*env.batch_size, env.size, device=env.device)
    forward = function_of(network)
    for _ in range(steps):
        position, _, _ = env.move(position, forward(position))


def _floor(run: Callable[..., None], *arguments: Any) -> Candidates:
    return {"floor": Candidate(torch.no_grad()(lambda: run(*arguments)), check=False)}


def from_seed(env: EnvBase, run: Callable[[], Any], result: Any = None) -> Candidate:
    """Each call starts from the same seed, and runs without gradients."""
    return Candidate(torch.no_grad()(lambda _: run()), lambda: env.set_seed(0), result)


def _rollouts(
    env: EnvBase, policy: Any, steps: int, naive: Callable[..., Any] | None
) -> Candidates:
    runs = {"naive": partial(naive, env, steps, policy)} if naive else {}
    runs["torchrl"] = partial(env.rollout, steps, policy)
    runs["rlnb"] = partial(rollout, env, steps, policy)
    return {name: from_seed(env, run) for name, run in runs.items()}


def pendulum_rollouts(steps: int = EPISODE, naive: Callable[..., Any] | None = None) -> Candidates:
    policy = make_policy()
    floor = _floor(_raw_gymnasium, gymnasium.make("Pendulum-v1"), steps, policy.module)
    return _rollouts(pendulum(), policy, steps, naive) | floor


def torch_rollouts(
    batch: int = 32,
    width: int = 64,
    steps: int = 200,
    size: int = 3,
    device: Any = None,
    naive: Callable[..., Any] | None = None,
) -> Candidates:
    """``batch`` envs of ``size`` floats each."""
    device = None if device is None or torch.device(device).type == "cpu" else device
    env, policy = Drift(batch, size, device=device), make_policy(width, size, device)
    return _rollouts(env, policy, steps, naive) | _floor(_plain_tensors, env, steps, policy.module)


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
            collector = kind(env, actor, frames_per_batch=frames, **AS_GIVEN)
        candidates[name] = _take(iter(collector), max(1, EPISODE * env.numel() // frames))
    if make_env is pendulum:
        by_hand = partial(_by_hand, gymnasium.make("Pendulum-v1"), actor.module[0].module)
        candidates["plain PyTorch"] = Candidate(by_hand, check=False)
    return candidates


def worker_race(workers: int = 2, frames: int = 2000) -> Candidates:
    """Each call sends the weights to the workers, and takes a batch. They end with the race."""
    actor, candidates = make_actor(), dict[str, Any]()

    def take(collector: Any, batches: Iterator[TensorDictBase]) -> TensorDictBase:
        collector.update_policy_weights_()
        return next(batches).exclude("collector")  # the ids go to whichever worker asks first

    for name, kind in (("torchrl", collectors.Collector), ("rlnb", Collector)):
        options: dict[str, Any] = {"num_collectors": workers, "sync": True, "cat_results": "stack"}
        collector = kind(pendulum, actor, frames_per_batch=frames, **options, **AS_GIVEN)
        collector.set_seed(0)
        collector.reset()
        candidates[name] = partial(take, collector, iter(collector))
    one = Collector(pendulum, actor, frames_per_batch=frames, **AS_GIVEN)
    return candidates | {"rlnb, one process": Candidate(one.next, check=False)}


def warmed_up(candidates: Candidates) -> Candidates:
    """Let rlnb run for long enough to record, if it will."""
    ours = candidates["rlnb"]
    for _ in range(20 if isinstance(ours, Candidate) else 0):
        ours.prepare()()
    return candidates
