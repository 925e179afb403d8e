"""Refusing bad rows and bad priorities before anything is written."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, is_tensorclass

from rlnb._internals.containers import entries_of, is_plain_stack, tensorclass_storage


def check_shapes(stored: Any, data: Any, batch_dim: int | None, path: tuple[str, ...] = ()) -> None:
    """Raise if an entry of ``data`` has another shape than the rows that are stored.

    ``batch_dim`` is the dimension that counts the new rows, or None if ``data`` is one row.
    """
    if is_plain_stack(data):
        if batch_dim == data.stack_dim == 0:
            for member in data.tensordicts:
                check_shapes(stored, member, None, path)
    elif isinstance(stored, torch.Tensor) and isinstance(data, torch.Tensor):
        if stored.is_nested or data.is_nested:
            return
        shape = list(data.shape)
        if batch_dim is not None and batch_dim < len(shape):
            shape[batch_dim] = shape[0]  # TorchRL swaps these two dimensions
            del shape[0]
        if shape != list(stored.shape[1:]):
            name = f"The entry {path[0] if len(path) == 1 else path!r}" if path else "The data"
            raise RuntimeError(
                f"{name} has rows of shape {shape}, but the buffer stores rows of shape "
                f"{list(stored.shape[1:])}. Reshape it, or use a new buffer. Nothing was written."
            )
    else:
        columns = _entries(stored)
        for key, value in _entries(data).items():
            if key in columns:
                check_shapes(columns[key], value, batch_dim, (*path, key))


def _entries(group: Any) -> dict[str, Any]:
    if is_tensorclass(group):
        group = tensorclass_storage(group)
    if type(group) is TensorDict:
        return entries_of(group)
    return group if isinstance(group, dict) else {}


def check_priorities(priorities: np.ndarray, name: str = "priority") -> None:
    """Raise unless every priority is finite and not negative."""
    # NaN fails every comparison, and is the minimum of any array that holds it.
    if priorities.size and not (priorities.min() >= 0 and priorities.max() < np.inf):
        flat = priorities.reshape(-1)
        position = int(np.argmin(np.isfinite(flat) & (flat >= 0)))
        raise ValueError(
            f"{name} is {flat[position]} at position {position}. A priority must be finite and not "
            "negative: pass the absolute error, and look for a loss that has diverged. The buffer "
            "is unchanged."
        )
