"""Where each agent's time goes, and what the profiler itself costs."""

from collections.abc import Collection
from dataclasses import replace
from time import perf_counter

import rlnb
from rlnb.benchmarks.agents import Agent, make_agent, train
from rlnb.benchmarks.loops import training
from rlnb.benchmarks.tasks import DQN, Task
from rlnb.lab import Comparison
from rlnb.lab.profiler import Profile

OVERHEAD_UPDATES = 64  # in each profile: enough for many samples


def quick_to_start(task: Task) -> Task:
    """Random frames cost set-up time, and do not change what an update costs."""
    return replace(task, random_frames=min(task.random_frames, 8 * task.frames_per_batch))


def warm_agent(task: Task, use: Collection[str]) -> Agent:
    task = quick_to_start(task)
    return train(make_agent(task, use), task.random_frames + task.frames_for(2))


def profile_of(task: Task, use: Collection[str] = (), seconds: float = 0.6) -> Profile:
    """Profile the steady state of an agent's loop, for about that long."""
    agent = warm_agent(task, use)
    deadline = perf_counter() + seconds
    with rlnb.profile(interval=0.002) as profile:
        while perf_counter() < deadline:
            train(agent, task.frames_per_batch)
    return profile


def profiler_overhead(use: Collection[str], seconds: float) -> Comparison:
    """Time the DQN loop without the profiler and under it, start-up included."""
    bare, watched = (training(DQN, use, OVERHEAD_UPDATES).run for _ in range(2))

    def profiled() -> None:
        with rlnb.profile():
            watched()

    # A difference of a few per cent takes more rounds than `compare` would choose.
    pair, rounds = {"bare": bare, "profiled": profiled}, max(7, round(15 * seconds))
    return rlnb.compare(pair, check=False, seconds=seconds, rounds=rounds)
