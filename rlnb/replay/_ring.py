"""A storage read as a line of time, of which only the newest stretch is kept."""

from typing import Any

import numpy as np
import torch

from rlnb._internals.replay import newest_row_of, revision_of, version_of


class Ring:
    """Step ``t`` lies in row ``t % capacity``. The steps from ``oldest`` to ``now - 1`` are stored.

    A storage of two dimensions has one *lane* for each env, and all lanes share the time.
    ``signals`` are the columns that say where episodes end: one of ids, or some of flags.
    """

    def __init__(self, storage: Any, signals: list[torch.Tensor], are_ids: bool) -> None:
        self.storage, self.signals, self.are_ids = storage, signals, are_ids
        self.capacity = len(signals[0])
        self.lanes = signals[0].shape[1] if storage.ndim > 1 else 1
        self.now = len(storage) // self.lanes
        if self.now == self.capacity and (newest := newest_row_of(storage)) is not None:
            self.now += newest + 1
        self._stamp: list[int] | None = self._read_stamp()

    @property
    def oldest(self) -> int:
        return max(self.now - self.capacity, 0)

    def ends(self, first: int, stop: int) -> np.ndarray:
        """For each of these steps and each lane, whether no step of the same episode follows."""
        ends = np.ones((stop - first, self.lanes), dtype=bool)
        known = min(stop, self.now - 1)  # the row after the newest step holds the oldest
        if self.are_ids:
            ids = self._read(self.signals[0], first, known + 1)
            ends[: known - first] = ids[1:] != ids[:-1]
        else:
            flags = [self._read(column, first, known) for column in self.signals]
            ends[: known - first] = np.logical_or.reduce(flags)
        return ends

    def _read(self, column: torch.Tensor, first: int, stop: int) -> np.ndarray:
        row, count = first % self.capacity, stop - first
        values = column.narrow(0, row, min(count, self.capacity - row))
        if row + count > self.capacity:
            values = torch.cat([values, column.narrow(0, 0, row + count - self.capacity)])
        return values.numpy(force=True).reshape(count, self.lanes)

    def _read_stamp(self) -> list[int]:
        """Counts that change with every write: the storage's own, and torch's for each signal."""
        return [revision_of(self.storage), *map(version_of, self.signals)]

    def follow_write(self, index: Any) -> None:
        """Move time on, if the write to `index` is the only change and came next in the ring."""
        before, after = self._stamp, self._read_stamp()
        if before is None or before == after:
            return
        rows = index.numpy(force=True) if isinstance(index, torch.Tensor) else np.asarray([index])
        rows = rows[:: self.lanes, 0] if rows.ndim > 1 else rows
        expected = np.arange(self.now, self.now + len(rows)) % self.capacity
        # The columns of a consolidated storage share one count, which a write raises many times.
        counts = 1 if getattr(self.storage, "consolidated", False) else len(after)
        alone = all(0 <= after[i] - before[i] <= 1 for i in range(counts))
        in_turn = len(rows) and newest_row_of(self.storage) == expected[-1]
        self._stamp = after if alone and in_turn and (rows == expected).all() else None
        self.now += len(rows)

    def is_current(self, storage: Any, signals: list[torch.Tensor]) -> bool:
        """Whether `follow_write` has seen every change to these columns."""
        same = storage is self.storage and list(map(id, signals)) == list(map(id, self.signals))
        return same and self._stamp == self._read_stamp()
