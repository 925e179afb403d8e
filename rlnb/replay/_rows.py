"""The idea: a storage is one tensor for each entry, so rows move by one call for each entry."""

from typing import Any

import torch
from tensordict import MemoryMappedTensor, TensorDict

from rlnb._internals.containers import (
    batch_size_of,
    device_of,
    entries_of,
    is_locked,
    names_of,
    new_like,
    new_tensordict,
)

TENSORS = (torch.Tensor, MemoryMappedTensor)
Pairs = list[tuple[torch.Tensor, torch.Tensor]]


def gather(stored: Any, rows: torch.Tensor) -> Any:
    """``stored[rows]`` for a vector of row numbers, without parsing the index for each entry."""
    if type(stored) is not TensorDict or names_of(stored):
        return stored[rows]
    batch = {}
    for key, column in entries_of(stored).items():
        if type(column) in TENSORS:
            batch[key] = column.index_select(0, rows)
        elif type(column) is TensorDict:
            batch[key] = gather(column, rows)
        else:  # strings and the like: tensordict knows how to index them
            batch[key] = entries_of(new_like(stored, {key: column})[rows])[key]
    return new_tensordict(batch, rows.shape + batch_size_of(stored)[1:], device_of(stored))


def pair_up(columns: dict[str, Any], values: dict[str, Any], batch_dims: int, pairs: Pairs) -> bool:
    """List each column with the tensor to be written into it. False unless all fit as they are."""
    for key, value in values.items():
        column = columns.get(key)
        if type(column) in TENSORS and type(value) in TENSORS:
            if column.dtype is not value.dtype or column.shape[1:] != value.shape[batch_dims:]:
                return False
            pairs.append((column, value))
        elif type(column) is TensorDict and type(value) is TensorDict:
            inner = entries_of(value)
            if is_locked(column):  # files on disk take no new column, so TorchRL drops the entry
                inner = {name: inner[name] for name in inner if name in entries_of(column)}
            if not pair_up(entries_of(column), inner, batch_dims, pairs):
                return False
        else:
            return False
    return True


def ring_rows(first: int, count: int, capacity: int, device: Any = None) -> torch.Tensor:
    """The next ``count`` rows of the ring: after the last row comes row 0."""
    rows = torch.arange(first, first + count, device=device or "cpu")
    return rows % capacity if first + count > capacity else rows


def write(pairs: Pairs, first: int, rows: int | torch.Tensor, capacity: int) -> None:
    """Write one row, or the ``ring_rows`` that start at ``first``."""
    if isinstance(rows, torch.Tensor) and first + rows.shape[0] > capacity:
        for column, value in pairs:
            column[rows.to(column.device)] = value.to(column.device)
    else:  # neighbouring rows are one block of memory
        where = rows if isinstance(rows, int) else slice(first, first + rows.shape[0])
        for column, value in pairs:
            column[where] = value
