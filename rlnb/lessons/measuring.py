"""Lesson 00: discounted returns, computed in several ways, as something to measure."""

from collections.abc import Callable, Iterator
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torchrl.objectives.value.functional import reward2go

from rlnb.lab import Candidate, Exercise
from rlnb.lab._statistics import median_interval
from rlnb.lab._timing import time_interleaved

__all__ = [
    "EXERCISES",
    "amdahl",
    "candidates",
    "doubling_returns",
    "median_interval",
    "memory",
    "paired_speedup",
    "slowing_down",
    "time_interleaved",
]

GAMMA = 0.9


def returns_by_loop(rewards: Tensor, gamma: float) -> Tensor:
    returns = rewards.clone()
    for t in reversed(range(rewards.shape[-1] - 1)):
        returns[..., t] += gamma * returns[..., t + 1]
    return returns


def returns_by_matrix(rewards: Tensor, gamma: float) -> Tensor:
    steps = torch.arange(rewards.shape[-1], device=rewards.device)
    delay = steps[:, None] - steps
    return rewards @ torch.tril(gamma**delay)


def candidates(
    steps: int, episodes: int = 32, device: torch.device | str = "cpu"
) -> dict[str, Any]:
    rewards = torch.rand(episodes, steps, device=device)
    done = torch.zeros(episodes, steps, 1, dtype=torch.bool, device=device)
    done[:, -1] = True
    return {
        "naive loop": lambda: returns_by_loop(rewards, GAMMA),
        "torchrl": lambda: reward2go(rewards[..., None], done, GAMMA)[..., 0],
        "matrix": lambda: returns_by_matrix(rewards, GAMMA),
        "floor": Candidate(rewards.clone, check=False),
    }


def memory(steps: int, episodes: int) -> int:
    """Bytes for the matrices of delays and discounts, and for copies of the rewards."""
    return 16 * steps**2 + 64 * episodes * steps


def slowing_down(run: Callable[[], Any], doubling_calls: int) -> Callable[[], Any]:
    """`run` as on a machine that is heating up: after `doubling_calls` it takes twice as long."""
    calls = 0

    def throttled() -> Any:
        nonlocal calls
        started = perf_counter()
        result = run()
        deadline = started + (perf_counter() - started) * (1 + calls / doubling_calls)
        calls += 1
        while perf_counter() < deadline:
            pass
        return result

    return throttled


def speedup_from_rounds(baseline_times: list[float], new_times: list[float]) -> float:
    return median(old / new for old, new in zip(baseline_times, new_times, strict=True))


def _rounds() -> Iterator[tuple[list[float], list[float]]]:
    yield [2.0, 4.0, 6.0], [1.0, 2.0, 3.0]
    yield [2.0, 2.0, 90.0], [1.0, 1.0, 1.0]
    yield [2.0, 4.0, 12.0], [1.0, 4.0, 4.0]
    for rounds in range(4, 21):
        drift, noise = torch.rand(rounds) + 1, (torch.randn(2, rounds) / 4).exp()
        yield (3 * drift * noise[0]).tolist(), (drift * noise[1]).tolist()


def overall_speedup(share: float, speedup: float) -> float:
    return 1 / (1 - share + share / speedup)


def _shares() -> Iterator[tuple[float, float]]:
    return ((share, gain) for share in (0.5, 0.03, 0.0, 1.0, 0.9) for gain in (2.0, 10.0, 1.0, 0.5))


def returns_by_doubling(rewards: Tensor, gamma: float) -> Tensor:
    returns, reach = rewards.clone(), 1
    while reach < rewards.shape[-1]:
        # Each entry sums `reach` rewards. Adding the entry `reach` steps on doubles that.
        returns[..., :-reach] += gamma**reach * returns[..., reach:]
        reach *= 2
    return returns


def _rewards() -> Iterator[tuple[Tensor, float]]:
    yield torch.tensor([1.0, 0.0, 2.0]), 0.5
    for steps in (1, 2, 4, 5, 33, 2000):
        for gamma in (0.9, 0.0, 1.0):
            yield torch.rand(2, steps), gamma


paired_speedup = Exercise(speedup_from_rounds, _rounds)
amdahl = Exercise(overall_speedup, _shares)
doubling_returns = Exercise(returns_by_doubling, _rewards)
EXERCISES = [paired_speedup, amdahl, doubling_returns]
