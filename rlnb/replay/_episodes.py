"""The idea: keep a queue of the episodes in the ring, and look only at the steps that are new."""

import numpy as np

from rlnb.replay._ring import Ring

FIRST, LAST, LANE = range(3)


class Episodes:
    """The episodes of a ring that have at least `shortest` steps, in the order of their ends."""

    def __init__(self, ring: Ring, shortest: int) -> None:
        self.ring, self.shortest = ring, shortest
        self.seen = ring.oldest  # the ends before this step are in the queue
        self.open_since = np.full(ring.lanes, ring.oldest)  # where each lane's newest one began
        self.queue = np.empty((3, 0), dtype=np.int64)
        self.head = self.tail = 0

    def catch_up(self) -> np.ndarray:
        """The FIRST step, LAST step and LANE of each. The first step may have been overwritten."""
        oldest, newest = self.ring.oldest, self.ring.now - 1
        if self.seen < oldest:  # a whole lap has been written since the last call
            self.seen, self.open_since[:] = oldest, oldest
        if self.seen < newest:
            self._close_episodes(self.ring.ends(self.seen, newest))
            self.seen = newest
        # The ring overwrites the oldest steps, so episodes leave from the head of the queue.
        last_steps = self.queue[LAST, self.head : self.tail]
        self.head += int(last_steps.searchsorted(oldest + self.shortest - 1))
        # The newest episodes are still growing. They stand behind the queue, for this call only.
        (lanes,) = (np.maximum(self.open_since, oldest) <= newest + 1 - self.shortest).nonzero()
        self._place(self.open_since[lanes], newest, lanes)
        return self.queue[:, self.head : self.tail + len(lanes)]

    def _close_episodes(self, ends: np.ndarray) -> None:
        lanes, offsets = ends.T.nonzero()  # lane by lane, and in time within each
        if not len(lanes):
            return
        last = self.seen + offsets
        first = self.open_since[lanes]
        first[1:] = np.where(lanes[1:] == lanes[:-1], last[:-1] + 1, first[1:])
        self.open_since[lanes] = last + 1  # of several for one lane, the last one stays
        (kept,) = (last - first + 1 >= self.shortest).nonzero()
        kept = kept[last[kept].argsort(kind="stable")]
        self._place(first[kept], last[kept], lanes[kept])
        self.tail += len(kept)

    def _place(self, first: np.ndarray, last: np.ndarray | int, lanes: np.ndarray) -> None:
        """Write episodes behind the tail. When there is no room, move to twice what is needed."""
        if self.tail + len(lanes) > self.queue.shape[1]:
            live = self.queue[:, self.head : self.tail]
            self.head, self.tail = 0, live.shape[1]
            self.queue = np.empty((3, 2 * (self.tail + len(lanes))), dtype=np.int64)
            self.queue[:, : self.tail] = live
        place = self.queue[:, self.tail : self.tail + len(lanes)]
        place[FIRST], place[LAST], place[LANE] = first, last, lanes
