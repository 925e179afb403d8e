"""Discounted returns, computed in several ways, as something to measure."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torchrl.objectives.value.functional import reward2go

from rlnb.lab import Candidate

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
