"""The cost of a map over a TensorDict."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict

from rlnb._internals.batching import hide_dim, open_level, restore_dim
from rlnb.batching import vmap
from rlnb.lab import Candidate

Device = torch.device | str


def maps(
    func: Callable[..., Any], data: TensorDict, naive: Callable[..., Any] | None = None
) -> dict[str, Any]:
    return {
        **({"naive": partial(naive, func, data)} if naive else {}),
        "torchrl": partial(torch.vmap(func), data),  # tensordict teaches torch.vmap its containers
        "rlnb": partial(vmap(func), data),
    }


def identity(
    leaves: int = 4,
    device: Device = "cpu",
    locked: bool = False,
    naive: Callable[..., Any] | None = None,
) -> dict[str, Any]:
    """Maps of a function that does nothing. The floor is functorch's part, with no container."""
    data = TensorDict({f"x{i}": torch.randn(8, 4, device=device) for i in range(leaves)}, [8])
    tensors, size = dict(data.items()), len(data)

    def primitives() -> dict[str, torch.Tensor]:
        with open_level(size, "error") as level:
            return {
                key: restore_dim(hide_dim(tensor, 0, level), 0, level, size)
                for key, tensor in tensors.items()
            }

    contenders = maps(lambda row: row, data.lock_() if locked else data, naive)
    return {**contenders, "floor": Candidate(primitives, check=False)}
