"""Whether the agents learn: their test returns as frames and seconds go by."""

from collections.abc import Collection, Iterator
from time import perf_counter

import rlnb
from rlnb.benchmarks.agents import ALL_TECHNIQUES, make_agent, train
from rlnb.benchmarks.tasks import ALL_TASKS, Task

CONTENDERS: dict[str, Collection[str]] = {"torchrl": (), "rlnb": ALL_TECHNIQUES}


def learn(task: Task, library: str, seed: int = 0, tests: int = 20) -> Iterator[dict[str, float]]:
    """Train for `task.frames`, with a test at the start and `tests` more, all off the clock."""
    agent = make_agent(task, CONTENDERS[library], seed)
    learning, seconds = task.frames - task.random_frames, 0.0
    for goal in [0, *(task.random_frames + learning * (n + 1) // tests for n in range(tests))]:
        if 0 < goal <= agent.frames:  # One batch can pass several goals.
            continue
        started = perf_counter()
        train(agent, goal - agent.frames)
        seconds += perf_counter() - started
        yield {"frames": agent.frames, "seconds": seconds, "return": task.test(agent.policy)}


def learning_check(agents: Collection[str], seeds: int = 3) -> rlnb.Results:
    """A whole run for each agent, library and seed. They run in turn, so their times compare."""

    def run(seed: int, agent: str, library: str) -> Iterator[dict[str, float]]:
        yield from learn(ALL_TASKS[agent], library, seed, tests=1)

    grid = {"agent": list(agents), "library": list(CONTENDERS)}
    return rlnb.experiment(run, seeds=seeds, grid=grid, workers=1)
