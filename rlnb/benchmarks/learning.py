"""Learning curves: the test return of an agent as frames and seconds go by."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from statistics import median
from time import perf_counter
from typing import Any

from rlnb.benchmarks.agents import ALL_TECHNIQUES, evaluate, make_agent, train
from rlnb.benchmarks.tasks import Task

CONTENDERS: dict[str, Collection[str]] = {"torchrl": (), "rlnb": ALL_TECHNIQUES}


@dataclass
class Curve:
    task: Task
    contender: str
    seed: int
    frames: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)  # of training: the tests are off the clock
    returns: list[float] = field(default_factory=list)

    @property
    def learned(self) -> bool:
        return self.returns[-1] > self.task.bar

    def row(self) -> dict[str, Any]:
        return {
            "agent": self.task.title,
            "library": self.contender,
            "seed": self.seed,
            "frames": self.frames[-1],
            "seconds": self.seconds[-1],
            "return": self.returns[-1],
            "bar": self.task.bar,
        }


def learn(task: Task, contender: str, seed: int = 0, tests: int = 20) -> Iterator[Curve]:
    """Train for `task.frames`. Yield the curve at the start, and after each of the tests.

    A run draws from torch's global generator, so finish one before starting the next.
    """
    agent, curve = make_agent(task, CONTENDERS[contender], seed), Curve(task, contender, seed)
    learning, spent = task.frames - task.random_frames, 0.0
    for goal in [0, *(task.random_frames + learning * (n + 1) // tests for n in range(tests))]:
        if 0 < goal <= agent.frames:  # One batch can pass several goals.
            continue
        started = perf_counter()
        train(agent, goal - agent.frames)
        spent += perf_counter() - started
        # A new curve each time, so that an interrupt cannot leave one with lists of two lengths.
        curve = replace(
            curve,
            frames=[*curve.frames, agent.frames],
            seconds=[*curve.seconds, spent],
            returns=[*curve.returns, evaluate(agent)],
        )
        yield curve


def learning_check(tasks: Collection[Task], seeds: int = 3) -> Iterator[Curve]:
    """A whole run for each task, seed and library. The libraries take turns to go first."""
    for task in tasks:
        for seed in range(seeds):
            for contender in sorted(CONTENDERS, reverse=seed % 2 == 0):
                *_, curve = learn(task, contender, seed)
                yield curve


def gain(curves: Collection[Curve], task: Task) -> float:
    """How many times sooner rlnb finished a whole run of the task: the median over seeds."""
    own = {(c.contender, c.seed): c.seconds[-1] for c in curves if c.task.name == task.name}
    return median(own["torchrl", seed] / own[name, seed] for name, seed in own if name == "rlnb")
