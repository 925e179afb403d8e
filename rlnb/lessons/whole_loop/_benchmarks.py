"""Whole training loops as workloads. Each call goes on training where the last one stopped."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from rlnb.lab import Benchmark, Candidate
from rlnb.lessons.whole_loop._agent import TECHNIQUES, Agent, make_agent, train
from rlnb.lessons.whole_loop._plain import PLAIN
from rlnb.lessons.whole_loop._sb3 import make_sb3
from rlnb.lessons.whole_loop._tasks import DQN, RECURRENT, SAC, Task

UPDATES = 16  # in one timed call


def weights(module: nn.Module) -> torch.Tensor:
    return nn.utils.parameters_to_vector(module.parameters()).detach()


def outcome(agent: Agent) -> Any:
    """What must agree between the libraries after a first call from the same seed."""
    if agent.task.name == RECURRENT.name:
        # rlnb's recurrent target sees the first observation and TorchRL's does not (lesson 7),
        # so the weights part at the first update. What was collected before it must agree.
        kept = agent.buffer[:].select("observation", "action", "logits", ("next", "reward"))
        return torch.cat([kept[key].flatten() for key in sorted(kept.keys(True, True), key=str)])
    return weights(agent.policy)


def same_outcome(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    """Whether they differ by under a hundredth of one Adam step, on average."""
    # Adam divides by the size of a gradient, which magnifies rounding in the few near zero.
    return bool((actual - expected).abs().mean() < 1e-5)


def training(task: Task, use: Collection[str], updates: int) -> Candidate:
    """A call that trains one agent for that many updates, its random frames already behind it."""
    agent = train(make_agent(task, use), task.random_frames)
    return Candidate(partial(train, agent, task.frames_for(updates)), result=outcome)


def floor(task: Task, updates: int) -> Candidate:
    """The same call in plain PyTorch. It draws other random numbers, so it is not checked."""
    agent = PLAIN[task.name](task)
    agent.train(task.random_frames)
    return Candidate(partial(agent.train, task.frames_for(updates)), check=False)


def loop_candidates(task: Task, updates: int = UPDATES) -> dict[str, Candidate]:
    candidates = {"torchrl": training(task, (), updates)}
    if task.vmap:  # Of the other two, one has a single critic, and one a fused LSTM.
        candidates["torchrl deactivate_vmap"] = training(replace(task, vmap=False), (), updates)
    candidates["rlnb"] = training(task, TECHNIQUES, updates)
    if task.name != RECURRENT.name and find_spec("stable_baselines3"):
        _, train_sb3 = make_sb3(task)
        train_sb3(task.random_frames)
        candidates["sb3"] = Candidate(partial(train_sb3, task.frames_for(updates)), check=False)
    return candidates | {"floor plain PyTorch": floor(task, updates)}


def _benchmark(task: Task, details: str, target: float) -> Benchmark:
    title = f"Whole loop, {task.title} ({details}), {UPDATES} updates"
    make = partial(loop_candidates, task)
    return Benchmark(f"loop/{task.name}", title, make, target, check=same_outcome, rounds=31)


BENCHMARKS = [
    _benchmark(DQN, "64×2, batch 64, update every 4 steps", 1.7),
    _benchmark(SAC, "64×2, batch 256, update every step", 1.6),
    _benchmark(RECURRENT, "LSTM 32, 32 episodes of 10 steps", 1.8),
]
