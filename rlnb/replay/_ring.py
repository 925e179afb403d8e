"""A storage read as a line of time, of which only the newest stretch is kept."""

import operator
from functools import reduce
from typing import Any

import numpy as np
import torch

from rlnb._internals.replay import newest_row_of, revision_of, writers_of
from rlnb._internals.tensors import edit_count
from rlnb.replay._arrays import to_numpy
from rlnb.replay._paths import WRITERS
from rlnb.replay._rows import view


class Ring:
    """Step ``t`` lies in row ``t % capacity``. The steps from ``oldest`` to ``now - 1`` are stored.

    A storage of two dimensions has one *lane* for each env, and all lanes share the time.
    ``signals`` are the columns that say where episodes end: ids, flags, or both.
    """

    def __init__(self, storage: Any, signals: list[torch.Tensor], are_ids: bool) -> None:
        self.storage, self.signals, self.are_ids = storage, signals, are_ids
        self.capacity = len(signals[0])
        self.lanes = signals[0].shape[1] if storage.ndim > 1 else 1
        self.now = len(storage) // self.lanes
        if self.now == self.capacity and (newest := newest_row_of(storage)) is not None:
            self.now += newest + 1
        self._stamp: list[float] | None = self._read_stamp()

    @property
    def oldest(self) -> int:
        return max(self.now - self.capacity, 0)

    def ends(self, first: int, stop: int) -> np.ndarray:
        """For each of these steps and each lane, whether no step of the same episode follows."""
        known = min(stop, self.now - 1)
        found = []
        for signal in self.signals:
            if self.are_ids or signal.dtype is not torch.bool:
                ids = self._read(signal, first, known + 1)
                found.append(ids[1:] != ids[:-1])
            else:
                found.append(self._read(signal, first, known))
        ends = reduce(operator.or_, found)
        if known < stop:  # the newest step: the row after it holds the oldest, or nothing
            return np.concatenate([ends, np.ones((1, self.lanes), dtype=bool)])
        return ends

    def _read(self, column: torch.Tensor, first: int, stop: int) -> np.ndarray:
        row, count = first % self.capacity, stop - first
        values = view(column, slice(row, row + count))
        if row + count > self.capacity:
            values = torch.cat([values, view(column, slice(row + count - self.capacity))])
        return to_numpy(values).reshape(count, self.lanes)

    def _read_stamp(self) -> list[float]:
        """Counts that change with every write: the storage's own, and torch's for each signal."""
        return [revision_of(self.storage), *map(edit_count, self.signals)]

    def follow_write(self, index: Any) -> None:
        """Move time on, if the write to `index` is the only change and came next in the ring."""
        before, after = self._stamp, self._read_stamp()
        if before is None or before == after:
            return
        self.now += index.shape[0] // self.lanes if isinstance(index, torch.Tensor) else 1
        # A round-robin writer fills one run of rows, so it is enough to see where the run ends.
        in_turn = newest_row_of(self.storage) == (self.now - 1) % self.capacity
        round_robin = set(map(type, writers_of(self.storage))).issubset(WRITERS)
        changes = list(map(operator.sub, after, before))
        if getattr(self.storage, "consolidated", False):
            del changes[1:]  # its columns share one count, which a write raises many times
        self._stamp = after if in_turn and round_robin and max(changes) == 1 else None

    def is_current(self, storage: Any, signals: list[torch.Tensor]) -> bool:
        """Whether `follow_write` has seen every change to these columns."""
        same = storage is self.storage and list(map(id, signals)) == list(map(id, self.signals))
        return same and self._stamp == self._read_stamp()
