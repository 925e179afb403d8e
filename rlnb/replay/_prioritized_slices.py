"""Slices whose first step is drawn by priority, from a tree of the steps that may start one."""

from functools import update_wrapper
from typing import Any

import numpy as np
import torch
from torchrl.data.replay_buffers import samplers

from rlnb._internals.replay import without_extension_warning
from rlnb.explaining import Reason
from rlnb.replay._paths import known_sampler
from rlnb.replay._prioritized import PrioritizedSampler
from rlnb.replay._ring import Ring
from rlnb.replay._segment_trees import SumSegmentTree
from rlnb.replay._slices import Slices, SliceSampler, too_short
from rlnb.replay._trees import SumTree


class Starts:
    """For each row, the length of the slice that starts there, or 0; and a tree to draw from."""

    def __init__(self, ring: Ring, priorities: SumSegmentTree, length: int, strict: bool) -> None:
        self.ring, self.priorities, self.length, self.strict = ring, priorities, length, strict
        self.lengths = np.zeros(priorities.size, dtype=np.min_scalar_type(length))
        self.tree = SumTree(priorities.size)
        self.revision = priorities.revision
        self.seen = ring.oldest

    def is_current(self, priorities: SumSegmentTree) -> bool:
        return priorities is self.priorities and priorities.revision == self.revision

    def copy_priorities(self, rows: np.ndarray) -> None:
        self.tree.set(rows, self.priorities.levels[0][rows] * (self.lengths[rows] > 0))
        self.revision = self.priorities.revision

    def catch_up(self) -> None:
        """New steps matter to the slices that reach them, which start at most `length` earlier."""
        oldest, now = self.ring.oldest, self.ring.now
        if self.seen < now:
            self._measure(max(self.seen - self.length, oldest), now)
            if not self.strict:  # an episode that has lost its start now starts here
                self._measure(oldest, oldest + 1)
            self.seen = now

    def _measure(self, first: int, stop: int) -> None:
        ring, count = self.ring, stop - first
        ends = ring.ends(first, min(stop + self.length - 1, ring.now))
        steps = np.arange(len(ends))[:, None]
        next_end = np.minimum.accumulate(np.where(ends, steps, len(ends))[::-1])[::-1]
        lengths = np.minimum(next_end - steps + 1, self.length)[:count]
        allowed = lengths == self.length
        if not self.strict:  # a short slice may start only where its episode does
            allowed[0] |= first == ring.oldest or ring.ends(first - 1, first)[0]
            allowed[1:] |= ends[: count - 1]
        rows = np.arange(first * ring.lanes, stop * ring.lanes) % (ring.capacity * ring.lanes)
        self.lengths[rows] = (lengths * allowed).reshape(-1)
        self.copy_priorities(rows)


@known_sampler
class PrioritizedSliceSampler(samplers.PrioritizedSliceSampler, SliceSampler, PrioritizedSampler):
    """TorchRL's ``PrioritizedSliceSampler``, at a cost that hardly grows with the buffer.

    Of the steps from which a slice fits into its episode, it draws one by its priority. Every step
    of the slice gets the importance weight of that first step.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with without_extension_warning():
            super().__init__(*args, **kwargs)

    update_wrapper(__init__, samplers.PrioritizedSliceSampler.__init__, assigned=())  # for help()

    def _find_signals(self, storage: Any) -> list[torch.Tensor] | Reason:
        if any(self.span):
            return Reason("span", "TorchRL's code finds the starts of spanning slices.")
        return super()._find_signals(storage)

    def _starts(self, ring: Ring, length: int) -> Starts:
        self._make_room(len(ring.storage), ring.storage)
        starts, strict = self._index, self.strict_length
        fits = starts is not None and (starts.length, starts.strict) == (length, strict)
        if not (fits and starts.is_current(self._sum_tree)):
            starts = self._index = Starts(ring, self._sum_tree, length, strict)
        starts.catch_up()
        return starts

    def can_sample(self, storage: Any, batch_size: int) -> bool:
        if (ring := self._current_ring(storage)) is None:
            return super().can_sample(storage, batch_size)
        return self._starts(ring, self._adjusted_batch_size(batch_size)[0]).tree.total() > 0

    def sample(self, storage: Any, batch_size: int) -> Slices:
        if (ring := self._current_ring(storage)) is None:
            return super().sample(storage, batch_size)
        length, count = self._adjusted_batch_size(batch_size)
        lowest = self._lowest_value(storage)
        starts = self._starts(ring, length)
        if not starts.tree.total() > 0:
            raise too_short(length)
        rows, weights = self._draw(starts.tree, count, lowest)
        lengths = length if self.strict_length else starts.lengths[rows].astype(np.int64)
        index, flags = self._slices(ring, rows // ring.lanes, rows % ring.lanes, lengths)
        weight = torch.from_numpy(weights.repeat(lengths)).to(self.dtype).to(index[0].device)
        return index, {"priority_weight": weight, **flags}

    def _set_priorities(self, rows: np.ndarray, priorities: np.ndarray) -> None:
        in_step = self._index is not None and self._index.is_current(self._sum_tree)
        super()._set_priorities(rows, priorities)
        if in_step:
            self._index.copy_priorities(rows)

    # TorchRL's class hands these four to its own parents by name, which would pass over rlnb's.

    def mark_update(self, index: Any, *, storage: Any = None) -> None:
        self._follow_write(index, storage)
        super().mark_update(index, storage=storage)

    def dumps(self, path: Any) -> None:
        PrioritizedSampler.dumps(self, path)

    def loads(self, path: Any) -> None:
        PrioritizedSampler.loads(self, path)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._was_loaded = self._may_have_gap = True
        PrioritizedSampler.load_state_dict(self, state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_ring": None, "_index": None, "_may_have_gap": True}
