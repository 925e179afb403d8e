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
from rlnb._internals.tensors import foreach_copy_

TENSORS = (torch.Tensor, MemoryMappedTensor)
view = torch.Tensor.__getitem__  # a MemoryMappedTensor's own indexing is far slower


def gather(stored: Any, rows: torch.Tensor) -> Any:
    """``stored[rows]`` for a vector of row numbers, without parsing the index for each entry."""
    if type(stored) is not TensorDict or names_of(stored):
        return stored[rows]
    batch = {}
    for key, column in entries_of(stored).items():
        if type(column) in TENSORS:
            # A storage need not know its columns' device. Indexing takes rows from the CPU.
            batch[key] = column.index_select(0, rows) if column.is_cpu else view(column, rows)
        elif type(column) is TensorDict:
            batch[key] = gather(column, rows)
        else:  # strings and the like: tensordict knows how to index them
            batch[key] = entries_of(new_like(stored, {key: column})[rows])[key]
    return new_tensordict(batch, rows.shape + batch_size_of(stored)[1:], device_of(stored))


def write(stored: Any, data: Any, where: int | slice) -> bool:
    """``stored[where] = data`` in one call. Does nothing, and says so, unless every entry fits."""
    places: list[torch.Tensor] = []
    values: list[torch.Tensor] = []
    if not _pair_up({"": stored}, {"": data}, where, places, values) or not places:
        return False
    foreach_copy_(places, values)
    return True


def _pair_up(columns: dict, entries: dict, where: int | slice, places: list, values: list) -> bool:
    for key, value in entries.items():
        column: Any = columns.get(key)
        if type(column) in TENSORS and type(value) in TENSORS:
            place = view(column, where)
            if place.dtype is not value.dtype or not place.is_same_size(value):
                return False
            if value.requires_grad or column.requires_grad:
                return False  # one call for all would put every column into the graph
            places.append(place)
            values.append(value)
        elif type(column) is TensorDict and type(value) is TensorDict:
            inner = entries_of(value)
            if is_locked(column):  # files on disk take no new column, so TorchRL drops the entry
                inner = {name: inner[name] for name in inner if name in entries_of(column)}
            if not _pair_up(entries_of(column), inner, where, places, values):
                return False
        else:
            return False
    return True
