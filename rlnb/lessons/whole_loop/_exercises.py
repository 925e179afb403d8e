"""The exercises of lesson 9."""

from collections.abc import Iterator
from typing import Any

import torch

from rlnb.lab import Exercise
from rlnb.lab.profiler import PHASES


def shares_after(shares: dict[str, float], speedups: dict[str, float]) -> dict[str, float]:
    times = {phase: share / speedups.get(phase, 1) for phase, share in shares.items()}
    total = sum(times.values())
    return {phase: time / total for phase, time in times.items()}


def needed_speedup(share: float, gain: float) -> float | None:
    room = 1 / gain - (1 - share)  # the time that is left for the part, once the rest is paid for
    return share / room if room > 0 else None


def _profiles() -> Iterator[tuple[Any, ...]]:
    yield {"policy": 0.5, "backward": 0.5}, {}
    yield {"policy": 0.75, "backward": 0.25}, {"policy": 3.0}
    for count in range(3, len(PHASES) + 1):
        shares = torch.rand(count, dtype=torch.float64).softmax(0).tolist()
        speedups = (0.5 + 9 * torch.rand(count // 2)).tolist()
        yield dict(zip(PHASES, shares, strict=False)), dict(zip(PHASES, speedups, strict=False))


def _goals() -> Iterator[tuple[float, float]]:
    yield from [(0.75, 2.0), (0.5, 1.0), (0.25, 2.0), (0.5, 2.0), (1.0, 8.0)]
    for share, extra in torch.rand(20, 2).tolist():
        yield round(0.05 + 0.9 * share, 3), round(1 + 2 * extra, 3)


SHARES_AFTER = Exercise(shares_after, _profiles)
NEEDED_SPEEDUP = Exercise(needed_speedup, _goals)
EXERCISES = [SHARES_AFTER, NEEDED_SPEEDUP]
