"""Where the sequences of a batch lie, and how to arrange them in rectangles for a fused kernel.

Steps are numbered as in `batch.reshape(-1)`, so each sequence is a run of consecutive numbers.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

# One more call of a fused kernel costs about as much as this many steps of padding.
CALL_COST = 256
# Stored states decide which sequences open a lane, so a layout that recurs needs ever new plans.
MOST_PLANS = 8


@dataclass(frozen=True)
class Lanes:
    """Sequences placed in lanes, longest lane first, and the lanes cut in time into rectangles.

    The cells of the rectangles are numbered one rectangle after another, time-major.
    """

    blocks: list[tuple[int, int]]  # (steps, lanes) of each rectangle
    openers: Tensor  # for each lane, the sequence that comes first in it
    cell_of_step: Tensor
    step_of_cell: Tensor  # a cell that holds no step gets the number after the last step
    shares_lanes: bool  # whether a lane holds several sequences, with an empty cell between


class Layout:
    """The sequences of one batch. Lanes are planned on first use and shared by every network."""

    def __init__(self, starts: np.ndarray, size: int, device: torch.device) -> None:
        self.starts = starts
        self.size = size
        self.device = device
        self.lengths = np.append(starts[1:], size) - starts
        # The common length, when the sequences are the rows of a rectangle already.
        self.length = int(self.lengths[0]) if (self.lengths == self.lengths[0]).all() else None
        self._plans: dict[bytes, Lanes] = {}

    @staticmethod
    def of(is_init: Tensor, steps: int) -> Layout:
        """A sequence starts wherever `is_init` is set, and in each row of `steps` steps."""
        flags = is_init.cpu().numpy().astype(bool).reshape(-1)
        flags[::steps] = True
        return _layout_of(flags.tobytes(), is_init.device, torch.is_inference_mode_enabled())

    def __len__(self) -> int:
        return len(self.starts)

    def index(self, numbers: np.ndarray) -> Tensor:
        """`numbers` as a tensor on the batch's device."""
        return torch.from_numpy(numbers).to(self.device)

    @cached_property
    def first_steps(self) -> Tensor:
        return self.index(self.starts)

    @cached_property
    def times(self) -> np.ndarray:
        """For each step, how far into its sequence it is."""
        return np.arange(self.size) - np.repeat(self.starts, self.lengths)

    def plan(self, opens_lane: np.ndarray) -> Lanes:
        """Arrange the sequences. Those marked in `opens_lane` must come first in their lanes."""
        key = opens_lane.tobytes()
        if key not in self._plans:
            if len(self._plans) >= MOST_PLANS:
                self._plans = {}
            self._plans[key] = self._arrange(opens_lane)
        return self._plans[key]

    @cached_property
    def packing(self) -> tuple[Lanes, Tensor]:
        """The arrangement of a `PackedSequence`, and its batch sizes: no cell is empty."""
        order = np.argsort(-self.lengths, kind="stable")
        running = len(self) - np.cumsum(np.bincount(self.lengths))[:-1]
        blocks = [(1, lanes) for lanes in running.tolist()]
        plan = self._number_cells(blocks, np.argsort(order), np.zeros_like(order))
        return plan, torch.from_numpy(running)

    def _arrange(self, opens_lane: np.ndarray) -> Lanes:
        lane, offset, loads = _fill_lanes(self.lengths, opens_lane)
        order = np.argsort(-loads, kind="stable")
        return self._number_cells(_cut_stairs(loads[order]), np.argsort(order)[lane], offset)

    def _number_cells(
        self, blocks: list[tuple[int, int]], lane: np.ndarray, offset: np.ndarray
    ) -> Lanes:
        steps, lanes = np.array(blocks).T
        width = np.repeat(lanes, steps)
        first_cell = np.cumsum(width) - width
        time = self.times + np.repeat(offset, self.lengths)
        cell_of_step = first_cell[time] + np.repeat(lane, self.lengths)
        step_of_cell = np.full(width.sum(), self.size)
        step_of_cell[cell_of_step] = np.arange(self.size)
        openers = np.flatnonzero(offset == 0)
        return Lanes(
            blocks,
            self.index(openers[np.argsort(lane[openers])]),
            self.index(cell_of_step),
            self.index(step_of_cell),
            shares_lanes=len(openers) < len(self),
        )


@lru_cache(maxsize=4)
def _layout_of(flags: bytes, device: torch.device, inference: bool) -> Layout:
    """The networks of a loss meet the same layout, and batches of whole episodes repeat it.

    Autograd cannot use index tensors made in inference mode, so those layouts are kept apart.
    """
    return Layout(np.flatnonzero(np.frombuffer(flags, bool)), len(flags), device)


def _fill_lanes(
    lengths: np.ndarray, opens_lane: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each sequence's lane and offset in it, and each lane's length.

    Longest first, a sequence joins the emptiest lane if it fits, and opens a new lane if not.
    """
    # A little slack lets the pieces of a row fit in one lane again, empty cells included.
    capacity = int(lengths.max()) * 17 // 16 + 1
    lane, offset = np.zeros_like(lengths), np.zeros_like(lengths)
    emptiest: list[tuple[int, int]] = []
    for sequence in np.lexsort((-lengths, ~opens_lane)).tolist():
        length = int(lengths[sequence])
        if opens_lane[sequence] or not emptiest or emptiest[0][0] + 1 + length > capacity:
            start, chosen = 0, len(emptiest)
        else:
            load, chosen = heapq.heappop(emptiest)
            start = load + 1
        lane[sequence], offset[sequence] = chosen, start
        heapq.heappush(emptiest, (start + length, chosen))
    return lane, offset, np.array([load for load, _ in sorted(emptiest, key=lambda e: e[1])])


def _cut_stairs(loads: np.ndarray) -> list[tuple[int, int]]:
    """Cover lanes of falling lengths with rectangles: a new one when half the lanes have ended.

    So the padding is at most the real steps, plus the cost of a call or two.
    """
    blocks, start, lanes, longest = [], 0, len(loads), int(loads[0])
    while lanes:
        end = int(loads[lanes // 2])
        going_on = int((loads > end).sum())
        if (lanes - going_on) * (longest - end) < CALL_COST:
            end, going_on = longest, 0
        blocks.append((end - start, lanes))
        start, lanes = end, going_on
    return blocks
