"""Recording steps: copies that the env cannot reach, stacked once.

An env may write its next state into the tensor that it returned a step ago, or into the one that
it was just given. A record that holds those tensors then shows the last state at every step. So
each tensor is copied once, and nothing but the record ever sees the copy.
"""

from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torch import Tensor

from rlnb._internals.containers import (
    batch_size_of,
    device_of,
    entries_of,
    is_plain_stack,
    names_of,
    new_like,
    new_stack,
    new_stack_like,
    new_tensordict,
)

# id(original) -> (original, copy). Holding the original keeps its id from being reused.
Copies = dict[int, tuple[Any, Any]]

# A small tensor's Python object is many times the size of its data, so long records are packed.
CHUNK_STEPS = 512


def save_inputs(data: Any, copies: Copies, constant: Tensor | None) -> None:
    """Copy what the env is about to be given into ``copies``, before it can change it."""
    if type(data) is TensorDict:
        for key, value in entries_of(data).items():
            if type(value) is Tensor:
                copies[id(value)] = value, value if value is constant else value.clone()
            elif key != "next":
                save_inputs(value, copies, constant)
    elif is_plain_stack(data):
        for member in data.tensordicts:
            save_inputs(member, copies, constant)
    else:
        copies[id(data)] = data, data.clone()


def snapshot(data: Any, copies: Copies, constant: Tensor | None) -> Any:
    """A deep copy of ``data``, with the saved ``copies`` in place of their originals.

    ``constant`` is a tensor that nobody writes to, and so needs no copy.
    """
    if type(data) is TensorDict:
        entries = {}
        for key, value in entries_of(data).items():
            if type(value) is not Tensor:
                # Under "next", the tensor that went in may be back with new contents.
                entries[key] = snapshot(value, {} if key == "next" else copies, constant)
            elif id(value) in copies:
                entries[key] = copies[id(value)][1]
            else:
                entries[key] = value if value is constant else value.clone()
        return new_like(data, entries)
    if is_plain_stack(data):
        return new_stack_like(data, [snapshot(each, copies, constant) for each in data.tensordicts])
    # A container that is not walked here and has gained "next" must be copied again.
    if id(data) in copies and not (isinstance(data, TensorDictBase) and "next" in data):
        return copies[id(data)][1]
    return data.clone()


def stack(rows: list[Any], dim: int, dense: bool) -> Any:
    """Stack ``rows`` on a new dimension named "time", and empty the list.

    Rows that differ in keys or shapes give a lazy stack, or an error if ``dense``.
    """
    first, count = rows[0], len(rows)
    columns = _columns(rows)
    if columns is None:
        return _stack_irregular(rows, dim, dense)
    batch_size, device = list(batch_size_of(first)), device_of(first)
    names = list(names_of(first) or [None] * len(batch_size))
    batch_size.insert(dim, count)
    names.insert(dim, "time")
    # Each column is freed as soon as it is stacked, which keeps the peak low.
    rows.clear()
    for key, column in columns.items():
        if type(column[0]) is Tensor:
            columns[key] = torch.stack(column, dim)
        else:
            columns[key] = stack(column, dim, dense)
    return new_tensordict(columns, torch.Size(batch_size), device, names)


def _columns(rows: list[Any]) -> dict[str, Any] | None:
    """Each key's values across ``rows``, if they are plain TensorDicts of one layout."""
    first = rows[0]
    if type(first) is not TensorDict:
        return None
    if len(rows) == 1:
        return {key: [value] for key, value in entries_of(first).items()}
    keys, batch_size = entries_of(first).keys(), batch_size_of(first)
    for row in rows:
        if type(row) is not TensorDict or names_of(row) != names_of(first):
            return None
        if entries_of(row).keys() != keys or batch_size_of(row) != batch_size:
            return None
    dicts = [entries_of(row) for row in rows]
    columns = {key: [entries[key] for entries in dicts] for key in keys}
    for column in columns.values():
        if isinstance(column[0], Tensor) and column[0].is_nested:
            return None
        shape = column[0].shape
        for value in column:
            if value.shape != shape:
                return None
    return columns


def _stack_irregular(rows: list[Any], dim: int, dense: bool) -> Any:
    first = rows[0]
    if isinstance(first, Tensor):
        return torch.stack(rows, dim)
    if all(is_plain_stack(row) and row.batch_size == first.batch_size for row in rows) and all(
        row.stack_dim == first.stack_dim for row in rows
    ):
        # Members that differ from each other, as agents may, are each regular over time.
        before = dim <= first.stack_dim
        histories = zip(*(row.tensordicts for row in rows), strict=True)
        members = [stack(list(each), dim if before else dim - 1, dense) for each in histories]
        return new_stack(members, first.stack_dim + before)
    result = torch.stack(rows, dim) if dense else LazyStackedTensorDict.maybe_dense_stack(rows, dim)
    result.names = ["time" if index == dim else name for index, name in enumerate(result.names)]
    return result


def _layout(chunk: Any, dim: int) -> Any:
    """The keys and shapes of ``chunk`` but for ``dim``, or None unless all of it is dense."""
    if type(chunk) is not Tensor and type(chunk) is not TensorDict:
        return None
    shape = chunk.shape[:dim] + chunk.shape[dim + 1 :]
    if type(chunk) is Tensor:
        return shape
    layouts = {key: _layout(value, dim) for key, value in entries_of(chunk).items()}
    return None if None in layouts.values() else (shape, layouts)


def _concatenate(chunks: list[Any], dim: int) -> Any:
    """Join chunks of one layout, emptying them key by key."""
    first = chunks[0]
    if type(first) is Tensor:
        return torch.cat(chunks, dim)
    batch_size = list(first.batch_size)
    batch_size[dim] = sum(chunk.batch_size[dim] for chunk in chunks)
    entries = {
        key: _concatenate([entries_of(chunk).pop(key) for chunk in chunks], dim)
        for key in list(entries_of(first))
    }
    return new_tensordict(entries, torch.Size(batch_size), device_of(first), names_of(first))


class Recorder:
    """Gathers steps, and returns them as one TensorDict whose last dimension is "time"."""

    def __init__(self, dim: int, dense: bool = False) -> None:
        self.dim = dim
        self.dense = dense
        self.rows: list[TensorDictBase] = []
        self.chunks: list[TensorDictBase] = []

    def append(self, row: TensorDictBase) -> None:
        # Packing waits for the next row, because a callback may still edit the newest.
        if len(self.rows) == CHUNK_STEPS and _layout(self.rows[0], self.dim) is not None:
            self.chunks.append(stack(self.rows, self.dim, self.dense))
            self.rows = []
        self.rows.append(row)

    def result(self) -> TensorDictBase:
        last = stack(self.rows, self.dim, self.dense)
        if not self.chunks:
            return last
        chunks = [*self.chunks, last]
        layout = _layout(last, self.dim)
        if layout is not None and all(_layout(chunk, self.dim) == layout for chunk in chunks):
            return _concatenate(chunks, self.dim)
        rows = [row for chunk in chunks for row in chunk.unbind(self.dim)]
        return stack(rows, self.dim, self.dense)
