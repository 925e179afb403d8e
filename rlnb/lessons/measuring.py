"""Lesson 0: rivals for the page's discounted returns, and a machine that slows down."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torchrl.objectives.value.functional import reward2go

from rlnb.lab import Candidate


def rivals(rewards: Tensor, gamma: float) -> dict[str, Any]:
    """TorchRL's returns, and a floor that only copies the rewards."""
    done = torch.zeros(*rewards.shape, 1, dtype=torch.bool, device=rewards.device)
    done[:, -1] = True
    return {
        "torchrl": lambda: reward2go(rewards[..., None], done, gamma)[..., 0],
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
