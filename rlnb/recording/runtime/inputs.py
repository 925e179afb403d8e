"""The tensors that are different ones at each call, and are copied into the tape's memory."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import combinations

from torch import Tensor

from rlnb._internals.recording import storage_id
from rlnb.recording.program.slots import Block, Memory, View


@dataclass(eq=False)
class Inputs:
    views: list[View]  # the arguments' tensors, then the carried ones
    used: list[int]  # those that the tape reads or writes
    pinned: dict[int, int]  # those in a weight's memory, with the address at which they lay
    weights: set[int]  # the ids of the weights' storages
    written: set[Block]

    def __post_init__(self) -> None:
        self._firsts: dict[Block, int] = {}
        self._gaps = []  # inputs that overlapped share a block, and must lie as they did
        for number in self.used:
            view = self.views[number]
            first = self._firsts.setdefault(view.block, number)
            if first != number:
                self._gaps.append((first, number, view.start - self.views[first].start))

    def lie_as_recorded(self, tensors: list[Tensor]) -> bool:
        """Whether copying them in is the same as using them where they are."""
        if not self.weights.isdisjoint(map(storage_id, map(tensors.__getitem__, self.used))):
            return False
        if not (self.pinned or self._gaps or self.written):
            return True
        addresses = list(map(Tensor.data_ptr, tensors))
        return (
            all(addresses[number] == address for number, address in self.pinned.items())
            and all(addresses[b] - addresses[a] == gap for a, b, gap in self._gaps)
            and not (self.written and self._overlap_a_written_one(tensors, addresses))
        )

    def _overlap_a_written_one(self, tensors: list[Tensor], addresses: list[int]) -> bool:
        if len({storage_id(tensors[n]) for n in self._firsts.values()}) == len(self._firsts):
            return False
        starts = {block: addresses[n] - self.views[n].start for block, n in self._firsts.items()}
        return any(
            starts[a] < starts[b] + b.nbytes and starts[b] < starts[a] + a.nbytes
            for a, b in combinations(starts, 2)
            if a in self.written or b in self.written
        )


def separate(views: list[View], memory: Memory, weights: set[int]) -> dict[int, int]:
    """Move the inputs, and all views of them, into blocks of their own. Returns those pinned."""
    lasting = {memory.blocks.get(key) for key in weights}
    pinned, by_block = {}, defaultdict(list)
    for number, view in enumerate(views):
        if view.block in lasting:
            assert view.block.storage is not None
            pinned[number] = view.block.storage.data_ptr() + view.start
        else:
            by_block[view.block].append(view)
    for block, inputs in by_block.items():
        for start, end in _merged([(view.start, view.end) for view in inputs]):
            own = Block(block.device, is_input=True)
            for view in [v for v in block.views.values() if v.block is block]:
                if start <= view.start and view.end <= end:
                    own.take(view, start - start % 16)  # a whole number of any dtype
    return pinned


def _merged(spans: list[tuple[int, int]]) -> list[list[int]]:
    merged: list[list[int]] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged
