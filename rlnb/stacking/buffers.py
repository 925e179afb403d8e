"""The members' uniform replay buffers as one: their storages are the rows of one storage."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, RandomSampler, SamplerWithoutReplacement

from rlnb._internals.containers import batch_size_of, device_of, entries_of, new_tensordict
from rlnb._internals.replay import (
    cursor_of,
    has_transforms,
    is_default_collate,
    length_of,
    record_write,
    stored_in,
)
from rlnb._internals.stacking import count_samples, has_own_generator, sample_with
from rlnb.explaining import Explanation, Reason
from rlnb.replay import ReplayBuffer, TensorDictReplayBuffer
from rlnb.replay._rows import write
from rlnb.rollouts.recorded.memory import is_plain, leaves
from rlnb.stacking.blocks import block_of, can_move, move_into_blocks
from rlnb.stacking.collectors import rows_of_data
from rlnb.stacking.hiding import MembersDiffer, hidden_data, shown_data
from rlnb.stacking.members import Members
from rlnb.stacking.parts import KINDS, Each, call_each

_EMPTY = Reason("buffer", "It is empty.")


def _obstacle_of(buffer: Any) -> Reason | None:
    if reason := buffer.read_obstacle() or buffer.write_obstacle():
        return reason
    storage, cure = buffer.storage, "Use a LazyTensorStorage on the CPU, and sample it uniformly."
    if type(buffer.sampler) not in (RandomSampler, SamplerWithoutReplacement):
        return Reason(
            "sampler", f"Each member's {type(buffer.sampler).__name__} draws in turn.", cure
        )
    is_plain_buffer = is_default_collate(buffer._collate_fn) and not has_own_generator(buffer)
    if has_transforms(buffer._transform) or buffer._prefetch or not is_plain_buffer:
        cause = "It has a transform, a collate_fn, a generator or prefetching."
        return Reason("buffer", cause, "Leave that out, or do it in the update.")
    if not (storage.initialized and length_of(storage)):
        return _EMPTY
    columns = leaves(stored_in(storage)).values()
    if type(storage) is not LazyTensorStorage or not all(map(is_plain, columns)):
        return Reason("storage", "Only dense tensors in the CPU's memory are stacked.", cure)
    return None


def _state_of(buffer: Any) -> tuple[Any, ...]:
    storage = buffer.storage
    columns = [(key, each.shape, each.dtype) for key, each in leaves(stored_in(storage)).items()]
    return (
        cursor_of(buffer.writer),
        length_of(storage),
        buffer.batch_size,
        type(buffer.sampler),
        *columns,
    )


class _Storing:
    def __init__(self, members: Members, buffers: Sequence[Any]) -> None:
        self.members, self.buffers = members, buffers
        self.reason: Reason | None = _EMPTY
        self.served = 0
        self._checked = [-1] * members.size
        self._written = self._samples = self._sampled_rows = 0  # not yet in the members' books

    def is_stacked(self) -> bool:
        """Look at the members again if they may have changed. The first one always."""
        first = self.buffers[0]
        if self.members.edits != self._checked or first.read_obstacle():
            self.members.pay()
            self.reason = next(filter(None, map(_obstacle_of, self.buffers)), None) or self._stack()
            self._checked = self.members.edits.copy()
        return self.reason is None

    def _stack(self) -> Reason | None:
        first, size = self.buffers[0], self.members.size
        if len(set(map(_state_of, self.buffers))) > 1:
            return Reason("buffer", "The members' buffers differ in size, or in what they hold.")
        self.cursor, self.length = cursor_of(first.writer), length_of(first.storage)
        self.capacity = first.storage.max_size
        columns = [list(leaves(stored_in(each.storage)).values()) for each in self.buffers]
        groups = [
            [each.untyped_storage() for each in group] for group in zip(*columns, strict=True)
        ]
        if not all(map(block_of, groups)):
            is_whole = all(
                c.is_contiguous() and c.nbytes == c.untyped_storage().nbytes() for c in columns[0]
            )
            if not (is_whole and all(can_move(row) for group in groups for row in group)):
                return Reason("storage", "Its memory is shared with NumPy or with another storage.")
            move_into_blocks(groups, share=self.length / self.capacity)
        self.stored = rows_of_data(stored_in(first.storage), size)
        self._flat = _mapped(
            lambda column: column.flatten(0, 1), self.stored, (size * self.capacity,)
        )
        self._starts = torch.arange(size, device="cpu")[:, None] * self.capacity
        return None

    def in_turn(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        methods = [partial(getattr(each, method)) for each in self.buffers]
        return call_each(self.members, methods, args, kwargs)

    def extend(self, data: Any) -> Any:
        is_data = type(data) in (TensorDict, torch.Tensor) and data.ndim
        if not (is_data and self.is_stacked() and 0 < len(data) <= self.capacity - self.cursor):
            return self.in_turn("extend", data)
        start, end = self.cursor, self.cursor + len(data)
        rows, block = torch.arange(start, end, device="cpu"), shown_data(data, self.members.size)
        if isinstance(self.buffers[0], TensorDictReplayBuffer):
            if data.ndim > 1 or self.buffers[0].priority_key in entries_of(data):
                return self.in_turn("extend", data)
            entries_of(block)["index"] = rows.expand(self.members.size, -1)
        if not write(self.stored, block, (slice(None), slice(start, end))):  # type: ignore[arg-type]
            return self.in_turn("extend", data)
        self.cursor, self.length = end % self.capacity, max(self.length, end)
        self._written, self._last_rows = self._written + len(rows), rows
        self.served += 1
        self.members.owed[self] = self._keep_books
        return rows

    def sample(self, size: int | None) -> Any:
        first, generators = self.buffers[0], self.members.generators
        count = size or first.batch_size
        if not (count and first.batch_size in (None, count) and self.is_stacked()):
            return self.in_turn("sample", size)
        if type(first.sampler) is RandomSampler:
            index = torch.empty(len(generators), count, dtype=torch.int64, device="cpu")
            for row, generator in zip(index.unbind(), generators, strict=True):
                row.random_(0, self.length, generator=generator)
        else:
            if self._written:
                self._keep_books()  # the samplers ask for the length
            pairs = zip(self.buffers, generators, strict=True)
            own = [sample_with(buffer, count, generator) for buffer, generator in pairs]
            if len(set(map(len, own))) > 1:
                raise MembersDiffer(
                    "The members are at different places in their epochs.",
                    "Sample all of them alike.",
                )
            index = torch.stack(own)
        rows = (index + self._starts).view(-1)
        batch = _mapped(
            lambda c: c.index_select(0, rows).unflatten(0, index.shape), self._flat, index.shape
        )
        if isinstance(first, TensorDictReplayBuffer):
            entries_of(batch)["index"] = index.view(*index.shape, *[1] * (batch.ndim - 2)).expand(
                batch.shape
            )
        self._samples, self._sampled_rows = self._samples + 1, self._sampled_rows + index.shape[1]
        self.served += 1
        self.members.owed[self] = self._keep_books
        return hidden_data(batch)

    def _keep_books(self) -> None:
        for buffer in self.buffers:
            count_samples(buffer, self._samples, self._sampled_rows)
            if self._written:
                start = cursor_of(buffer.writer)
                record_write(buffer.writer, buffer.storage, self._last_rows, start, self._written)
        self._written = self._samples = self._sampled_rows = 0


def _mapped(function: Any, data: Any, leading: Sequence[int]) -> Any:
    """`function` of each column. It makes the dimensions that index rows into `leading`."""
    if type(data) is not TensorDict:
        return function(data)
    entries = {key: _mapped(function, value, leading) for key, value in entries_of(data).items()}
    batch_size = torch.Size([*leading, *batch_size_of(data)[3 - len(leading) :]])
    return new_tensordict(entries, batch_size, device_of(data))


class StackedBuffer(Each):
    __slots__ = ("storing",)
    storing: _Storing

    def __init__(self, members: Members, values: Sequence[Any]) -> None:
        super().__init__(members, values)
        object.__setattr__(self, "storing", _Storing(members, values))

    def extend(self, data: Any, **options: Any) -> Any:
        extend = (
            partial(self.storing.in_turn, "extend", **options) if options else self.storing.extend
        )
        return self._members.outside(extend, data)

    def sample(self, batch_size: int | None = None, *more: Any, **options: Any) -> Any:
        if more or options:
            return self._members.outside(
                partial(self.storing.in_turn, "sample", batch_size, *more, **options)
            )
        return self._members.outside(self.storing.sample, batch_size)

    def __len__(self) -> int:
        is_stacked = self._members.outside(self.storing.is_stacked)
        return self.storing.length if is_stacked else Each.__len__(self)  # type: ignore[attr-defined]

    def __iter__(self) -> Iterator[Any]:
        if not self._members.outside(self.storing.is_stacked):
            yield from super().__iter__()
            return
        yield self.sample()
        while not self._values[0].sampler.ran_out:
            yield self.sample()

    def explanation(self) -> Explanation:
        reasons: Any = () if self.storing.reason in (None, _EMPTY) else (self.storing.reason,)
        return Explanation(
            type(self._values[0]).__name__, not reasons, reasons, {"replayed": self.storing.served}
        )


KINDS.append(
    lambda value: StackedBuffer if type(value) in (ReplayBuffer, TensorDictReplayBuffer) else None
)
