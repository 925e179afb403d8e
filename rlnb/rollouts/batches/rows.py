"""Stacking the rows of a batch, once."""

from operator import attrgetter, itemgetter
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
    new_stack,
    new_tensordict,
)
from rlnb._internals.rollouts import entries_getter, frame_getter
from rlnb.rollouts.batches.columns import is_large, stack_column

# A small tensor's Python object is many times the size of its data, so long records are packed.
CHUNK_STEPS = 512


def stack(rows: list[Any], dim: int, dense: bool, is_private: bool) -> Any:
    """Stack ``rows`` on a new dimension named "time". The list may be emptied.

    Rows that differ in keys or shapes give a lazy stack, or an error if ``dense``.
    """
    first, columns = rows[0], _columns(rows, dim, is_private)
    if columns is None:
        return _stack_irregular(rows, dim, dense, is_private)
    batch_size = batch_size_of(first)
    names = names_of(first) or [None] * len(batch_size)
    batch_size = torch.Size((*batch_size[:dim], len(rows), *batch_size[dim:]))
    rows.clear()  # frees what has been stacked, which keeps the peak low
    for key, column in columns.items():
        if type(column) is list:
            columns[key] = stack(column, dim, dense, is_private)
    names = [*names[:dim], "time", *names[dim:]]
    return new_tensordict(columns, batch_size, device_of(first), names)


def _columns(rows: list[Any], dim: int, is_private: bool) -> dict[str, Any] | None:
    """Each key's tensors stacked, or its groups in a list; None if the rows differ in layout."""
    if set(map(type, rows)) != {TensorDict}:
        return None
    dicts, frames = list(map(entries_getter, rows)), list(map(frame_getter, rows))
    if frames.count(frames[0]) < len(rows) or len(set(map(len, dicts))) > 1:
        return None
    columns: dict[str, Any] = {}
    try:
        for key, model in dicts[0].items():
            column = columns[key] = list(map(itemgetter(key), dicts))
            if isinstance(model, Tensor):
                if model.is_nested:
                    return None
                columns[key] = stack_column(column, dim, is_private)
            elif len(set(map(attrgetter("batch_size"), column))) > 1:
                return None
    except (KeyError, RuntimeError):  # a key is missing, or shapes differ
        return None
    return columns


def _stack_irregular(rows: list[Any], dim: int, dense: bool, is_private: bool) -> Any:
    first = rows[0]
    if all(is_plain_stack(row) and row.batch_size == first.batch_size for row in rows) and all(
        row.stack_dim == first.stack_dim for row in rows
    ):
        # Members that differ from each other, as agents may, are each regular over time.
        before = dim <= first.stack_dim
        histories = zip(*(row.tensordicts for row in rows), strict=True)
        inner = dim if before else dim - 1
        members = [stack(list(each), inner, dense, is_private) for each in histories]
        return new_stack(members, first.stack_dim + before)
    try:
        result: Any = (torch.stack if dense else LazyStackedTensorDict.maybe_dense_stack)(rows, dim)
    except RuntimeError as error:
        if not dense:
            raise
        raise RuntimeError(
            f"The steps do not stack: {error} If they are meant to differ, pass "
            "return_contiguous=False."
        ) from error
    if type(result) is LazyStackedTensorDict:
        result = result.clone()  # it would hand out the rows, which share their unset flags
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


def _is_worth_packing(row: Any, dim: int) -> bool:
    """Not if it holds a large tensor: joining the chunks would be one more copy of it."""
    return _layout(row, dim) is not None and not any(map(is_large, row.values(True, True)))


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


class Rows:
    """Gathers steps, and returns them as one TensorDict whose last dimension is "time".

    Args:
        dense: raise if the steps differ in keys or shapes.
        is_watched: whether other code, such as a callback, is handed the rows.
    """

    def __init__(self, dim: int, dense: bool = False, is_watched: bool = False) -> None:
        self.dim = dim
        self.dense = dense
        self.is_watched = is_watched
        self.rows: list[TensorDictBase] = []
        self.chunks: list[TensorDictBase] = []

    def append(self, row: TensorDictBase) -> None:
        # Packing waits for the next row, because a callback may still edit the newest.
        if len(self.rows) == CHUNK_STEPS and _is_worth_packing(self.rows[0], self.dim):
            self._pack()
        self.rows.append(row)

    def extend(self, steps: TensorDictBase) -> None:
        """Add steps that are stacked already."""
        self._pack()
        self.chunks.append(steps)

    def _pack(self) -> None:
        if self.rows:
            self.chunks.append(self._stack(self.rows))
            self.rows = []

    def stacked(self) -> TensorDictBase:
        self._pack()
        chunks = self.chunks
        if len(chunks) == 1:
            return chunks[0]
        layout = _layout(chunks[0], self.dim)
        if layout is not None and all(_layout(chunk, self.dim) == layout for chunk in chunks):
            return _concatenate(chunks, self.dim)
        rows = [row for chunk in chunks for row in chunk.unbind(self.dim)]
        return self._stack(rows)

    def _stack(self, rows: list[Any]) -> Any:
        return stack(rows, self.dim, self.dense, is_private=not self.is_watched)
