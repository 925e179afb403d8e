"""The measurements of lesson 9: profiles, each technique alone, and one added at a time."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from time import perf_counter

import rlnb
from rlnb.lab import Candidate, Comparison
from rlnb.lab.profiler import Profile
from rlnb.lessons.whole_loop._agent import TECHNIQUES, Agent, backward, make_agent, train
from rlnb.lessons.whole_loop._benchmarks import same_outcome, training
from rlnb.lessons.whole_loop._tasks import DQN, Task

OVERHEAD_UPDATES = 64  # in each profile: enough for many samples


def _quick_to_start(task: Task) -> Task:
    """Random frames cost set-up time, and do not change what an update costs."""
    return replace(task, random_frames=min(task.random_frames, 8 * task.frames_per_batch))


def _warm_agent(task: Task, use: Collection[str]) -> Agent:
    task = _quick_to_start(task)
    return train(make_agent(task, use), task.random_frames + task.frames_for(2))


def profile_of(task: Task, use: Collection[str] = (), seconds: float = 0.6) -> Profile:
    """Profile the steady state of an agent's loop, for about that long."""
    agent = _warm_agent(task, use)
    deadline = perf_counter() + seconds
    with rlnb.profile(interval=0.002) as profile:
        while perf_counter() < deadline:
            train(agent, task.frames_per_batch)
    return profile


def speedups_alone(task: Task) -> dict[str, float]:
    """By technique: how many times faster its own line of the loop runs, timed by itself."""

    def lines(agent: Agent) -> dict[str, Candidate]:
        batch = agent.buffer.sample()
        return {
            "SoftUpdate": Candidate(agent.updater.step),
            "collect": Candidate(partial(next, agent.batches)),
            "non_functional": Candidate(lambda: backward(agent.loss(batch))),
        }

    stock, fast = lines(_warm_agent(task, ())), lines(_warm_agent(task, TECHNIQUES))
    pairs = {name: {"torchrl": stock[name], "rlnb": fast[name]} for name in TECHNIQUES}
    return {
        name: rlnb.compare(pair, check=False, seconds=0.1).speedup("rlnb")
        for name, pair in pairs.items()
    }


def one_at_a_time(task: Task) -> Comparison:
    """Time the whole loop: stock, and then with each of `TECHNIQUES` added to those before it."""
    task = _quick_to_start(task)
    steps = {
        name: training(task, TECHNIQUES[:count], updates=4)
        for count, name in enumerate(["torchrl", *TECHNIQUES])
    }
    return rlnb.compare(steps, check=same_outcome, seconds=0.7, title=task.title)


def profiler_overhead(use: Collection[str], seconds: float) -> Comparison:
    """Time the DQN loop without the profiler and under it, start-up included."""
    bare, watched = (training(DQN, use, OVERHEAD_UPDATES).run for _ in range(2))

    def profiled() -> None:
        with rlnb.profile():
            watched()

    # A difference of a few per cent takes more rounds than `compare` would choose.
    pair, rounds = {"bare": bare, "profiled": profiled}, max(7, round(15 * seconds))
    return rlnb.compare(pair, check=False, seconds=seconds, rounds=rounds)


def dqn_candidates(
    width: int = 64, batch_size: int = 64, steps_per_update: int = 4
) -> dict[str, Candidate]:
    """One update of DQN on CartPole, and the env steps before it."""
    task = replace(DQN, width=width, batch_size=batch_size, frames_per_batch=steps_per_update)
    task = replace(task, random_frames=steps_per_update)
    return {"torchrl": training(task, (), 1), "rlnb": training(task, TECHNIQUES, 1)}


def dqn_memory(width: int, batch_size: int, steps_per_update: int) -> int:
    """Bytes for two agents: weights, targets, gradients and Adam's moments, and activations."""
    return 2 * 4 * (6 * width**2 + 8 * width * batch_size + 32 * steps_per_update)
