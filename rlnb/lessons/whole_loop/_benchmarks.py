"""Whole training loops as workloads. Each call goes on training where the last one stopped."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from rlnb.lab import Benchmark, Candidate
from rlnb.lessons.whole_loop._agent import TECHNIQUES, Agent, make_agent, train
from rlnb.lessons.whole_loop._plain import PLAIN
from rlnb.lessons.whole_loop._sb3 import make_sb3
from rlnb.lessons.whole_loop._tasks import DQN, RECURRENT, SAC, Task


def stint(task: Task, updates: int) -> int:
    """The frames in which the task makes about that many updates."""
    return max(1, updates // task.updates_per_batch) * task.frames_per_batch


def outcome(agent: Agent) -> Any:
    """What must agree between the libraries after a first stint from the same seed."""
    if agent.task.name == RECURRENT.name:
        # rlnb's recurrent target sees the first observation and TorchRL's does not (lesson 7),
        # so the weights part at the first update. What was collected before it must agree.
        return agent.buffer[:].select("observation", "action", "logits", ("next", "reward"))
    return [parameter.detach().clone() for parameter in agent.policy.parameters()]


def same_outcome(expected: Any, actual: Any) -> None:
    # Adam divides by the size of a gradient, which magnifies rounding in those near zero.
    as_leaves = [x if isinstance(x, list) else x.to_dict() for x in (actual, expected)]
    torch.testing.assert_close(*as_leaves, atol=1e-3, rtol=0)


def stint_candidate(task: Task, use: Collection[str], frames: int) -> Candidate:
    """A call that trains one agent for `frames` more, its random frames already behind it."""
    agent = train(make_agent(task, use), task.random_frames)
    return Candidate(partial(train, agent, frames), result=outcome)


def loop_candidates(task: Task, updates: int = 16) -> dict[str, Candidate]:
    frames = stint(task, updates)
    candidates = {"torchrl": stint_candidate(task, (), frames)}
    if task.name == SAC.name:  # DQN has one critic, and vmap cannot run a fused LSTM.
        candidates["torchrl deactivate_vmap"] = stint_candidate(
            replace(task, vmap=False), (), frames
        )
    candidates["rlnb"] = stint_candidate(task, TECHNIQUES, frames)

    peers = {"floor plain PyTorch": PLAIN[task.name](task).train}
    if task.name != RECURRENT.name and find_spec("stable_baselines3"):
        peers["sb3"] = make_sb3(task)[1]
    for name, train_peer in peers.items():
        train_peer(task.random_frames)
        candidates[name] = Candidate(partial(train_peer, frames), check=False)
    return candidates


def _benchmark(task: Task, details: str, target: float) -> Benchmark:
    title = f"Whole loop, {task.title} ({details}), 16 updates"
    make = partial(loop_candidates, task)
    return Benchmark(f"loop/{task.name}", title, make, target, check=same_outcome, rounds=21)


BENCHMARKS = [
    _benchmark(DQN, "64×2, batch 64, update every 4 steps", 1.7),
    _benchmark(SAC, "64×2, batch 256, update every step", 1.6),
    _benchmark(RECURRENT, "LSTM 32, 32 episodes of 10 steps", 1.8),
]
