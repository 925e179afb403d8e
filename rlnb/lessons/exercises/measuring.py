"""The exercises of lesson 0."""

from collections.abc import Callable, Iterator
from functools import partial
from math import log2
from statistics import mean, median
from typing import Any

import torch
from torch import Tensor

from rlnb import lab
from rlnb.advantages import discounted_sums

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


def speedup_from_rounds(baseline_times: list[float], new_times: list[float]) -> float:
    return median(old / new for old, new in zip(baseline_times, new_times, strict=True))


def _rounds() -> Iterator[tuple[list[float], list[float]]]:
    yield [2.0, 4.0, 6.0], [1.0, 2.0, 3.0]
    yield [2.0, 2.0, 90.0], [1.0, 1.0, 1.0]
    yield [2.0, 4.0, 12.0], [1.0, 4.0, 4.0]
    for rounds in range(4, 21):
        drift, noise = torch.rand(rounds) + 1, (torch.randn(2, rounds) / 4).exp()
        yield (3 * drift * noise[0]).tolist(), (drift * noise[1]).tolist()


def _ratios(old: list[float], new: list[float]) -> list[float]:
    return [a / b for a, b in zip(old, new, strict=True)]


def _any_rounds(draw: lab.Draw) -> tuple[list[float], list[float]]:
    rounds, unit = draw.length(100), draw.choice(1.0, 1e-6, 1e3)
    baseline_times, new_times = (unit * (0.25 + draw.tensor(rounds).abs()) for _ in range(2))
    return baseline_times.tolist(), new_times.tolist()


paired_speedup = lab.Exercise(
    speedup_from_rounds,
    _rounds,
    inputs=_any_rounds,
    unchanged=["baseline_times", "new_times"],
    mistakes={
        lambda old, new: sum(old) / sum(new): "One slow reading can dominate a total.",
        lambda old, new: mean(_ratios(old, new)): "One wild ratio drags a mean. Take the median.",
        lambda old, new: median(old) / median(new): "Form the ratio within each round first.",
        lambda old, new: median(_ratios(new, old)): "A speed-up is the old time over the new.",
        lambda old, new: torch.tensor(_ratios(old, new)).median(): (
            "Of two middle values, torch.median takes the lower. statistics.median averages them."
        ),
    },
)


def overall_speedup(share: float, speedup: float) -> float:
    return 1 / (1 - share + share / speedup)


def _shares() -> Iterator[tuple[float, float]]:
    return ((share, gain) for share in (0.5, 0.03, 0.0, 1.0, 0.9) for gain in (2.0, 10.0, 1.0, 0.5))


amdahl = lab.Exercise(
    overall_speedup,
    _shares,
    inputs=lambda draw: (draw.integer(0, 100) / 100, draw.integer(1, draw.choice(9, 9999)) / 4),
    mistakes={
        lambda share, gain: 1 - share + share * gain: "Times add up, and speeds do not.",
        lambda share, gain: 1 - share + share / gain: "That is the new time. What is the speed?",
    },
)


def returns_by_doubling(rewards: Tensor, gamma: float) -> Tensor:
    returns, reach = rewards.clone(), 1
    while reach < rewards.shape[-1]:
        # Each entry sums `reach` rewards. Adding the entry `reach` steps on doubles that.
        returns[..., :-reach] += gamma**reach * returns[..., reach:]
        reach *= 2
    return returns


def _rewards() -> Iterator[tuple[Tensor, float]]:
    yield torch.tensor([1.0, 0.0, 2.0]), 0.5
    for steps in (1, 2, 4, 5, 33, 1200):
        for gamma in (0.9, 0.0, 1.0):
            yield torch.rand(2, steps), gamma


def _passes(rewards: Tensor) -> float:
    return 2 + log2(rewards.shape[-1])


def _keeps_one_discount(rewards: Tensor, gamma: float) -> Tensor:
    returns = rewards.clone()
    for power in range((rewards.shape[-1] - 1).bit_length()):
        returns[..., : -(2**power)] += gamma * returns[..., 2**power :]
    return returns


def _divides(rewards: Tensor, gamma: float) -> Tensor:
    discount = gamma ** torch.arange(rewards.shape[-1])
    return (rewards * discount).flip(-1).cumsum(-1).flip(-1) / discount


def _overwrites_the_rewards(rewards: Tensor, gamma: float) -> Tensor:
    return rewards.copy_(returns_by_doubling(rewards, gamma))


def _long_episodes(answer: Callable[..., Tensor]) -> dict[str, Any]:
    rewards = torch.rand(32, 1024)
    return {
        "yours": partial(answer, rewards, GAMMA),
        "rlnb": partial(discounted_sums, rewards, torch.full_like(rewards, GAMMA), -1),
    }


def _any_rewards(draw: lab.Draw) -> tuple[Tensor, float]:
    return draw.tensor(*draw.shape(), draw.length()), draw.choice(0.5, 0.9, 0.99, 0.1, 0.0, 1.0)


doubling_returns = lab.Exercise(
    returns_by_doubling,
    _rewards,
    inputs=_any_rewards,
    trials=40,
    unchanged=["rewards"],
    rules=[
        lab.without("div", "reciprocal", "numpy", "tolist"),
        lab.at_most(
            operations=lambda rewards, _: 10 * _passes(rewards),
            # The constant leaves room for a table of powers beside a tiny input.
            bytes=lambda rewards, _: 1_000 + 5 * _passes(rewards) * rewards.nbytes,
        ),
    ],
    mistakes={
        returns_by_loop: "This makes a pass for each step. Double the reach of each pass.",
        returns_by_matrix: "The matrix has few operations, but T² entries.",
        _keeps_one_discount: "An entry that lies k steps ahead is discounted by gamma ** k.",
        _divides: "This is the trap above: the discount becomes zero, and you divide by it.",
        _overwrites_the_rewards: "Clone the rewards before you add to them.",
    },
    contenders=_long_episodes,
)
