"""Lesson 5: an ensemble of critics to map over."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict

from rlnb.benchmarks.batching import Device, maps


def critics(
    naive: Callable[..., Any],
    members: int = 8,
    width: int = 32,
    batch: int = 32,
    device: Device = "cpu",
) -> dict[str, Any]:
    """Critics with one hidden layer, on one batch. The floor is the same algebra, hand-batched."""
    hidden = torch.randn(members, width, width, device=device) / width**0.5
    output = torch.randn(members, width, 1, device=device) / width**0.5
    obs = torch.randn(batch, width, device=device)

    def critic(weights: TensorDict) -> torch.Tensor:
        return torch.relu(obs @ weights["hidden"]) @ weights["output"]

    weights = TensorDict(hidden=hidden, output=output, batch_size=[members])
    return {
        **maps(critic, weights, naive),
        "floor": lambda: torch.bmm(torch.bmm(obs.expand(members, -1, -1), hidden).relu(), output),
    }


def memory(members: int, width: int, batch: int) -> int:
    """Bytes for the weights of ``critics``, made twice, and for its activations."""
    return 4 * members * width * (2 * width + 4 * batch)
