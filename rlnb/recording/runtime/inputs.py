"""The tensors that are different ones at each call, and are copied into the tape's memory."""

from itertools import combinations
from typing import Any

from torch import Tensor

from rlnb._internals.recording import storage_id
from rlnb._internals.tensors import foreach_copy_
from rlnb.recording.program.program import Program
from rlnb.recording.program.slots import View, without_repeats
from rlnb.recording.runtime.layout import Layout


class Copies:
    """Copies between the inputs that lie in `slots` and their places in the tape's memory."""

    def __init__(self, program: Program, slots: set[int], layout: Layout) -> None:
        views = {n: view for n, view in enumerate(program.inputs) if view and view.slot in slots}
        self.numbers = list(views)
        self._places = [without_repeats(layout(view)) for view in views.values()]
        self._has_expanded = any(0 in view.stride for view in views.values())

    def chosen(self, inputs: list[Any]) -> list[Tensor]:
        chosen = [inputs[n] for n in self.numbers]
        return list(map(without_repeats, chosen)) if self._has_expanded else chosen

    def load(self, inputs: list[Any]) -> None:
        foreach_copy_(self._places, self.chosen(inputs))

    def store(self, inputs: list[Any]) -> None:
        foreach_copy_(self.chosen(inputs), self._places)


class Overlaps:
    """A guard: working on copies of the inputs is right only if they share memory as they did."""

    def __init__(self, program: Program, weights: list[Tensor], pinned: dict[int, int]) -> None:
        """`pinned` has the address of each input that lay in the memory of one of `weights`."""
        views: dict[int, View] = {n: view for n, view in enumerate(program.inputs) if view}
        written = {slot for step in program.steps for slot in step.writes}
        self._used, self._weights, self._pinned = list(views), set(map(storage_id, weights)), pinned
        firsts = {view.slot: n for n, view in reversed(views.items())}
        self._gaps = [  # inputs that overlapped share a slot
            (firsts[view.slot], n, view.start - views[firsts[view.slot]].start)
            for n, view in views.items()
            if firsts[view.slot] != n
        ]
        self._extents = [
            (n, -views[n].start, program.slots[slot].nbytes - views[n].start, slot in written)
            for slot, n in firsts.items()
            if not written.isdisjoint(firsts)
        ]

    def are_as_recorded(self, inputs: list[Any]) -> bool:
        if not self._weights.isdisjoint(map(storage_id, map(inputs.__getitem__, self._used))):
            return False
        if not (self._pinned or self._gaps or self._extents):
            return True
        return (
            all(inputs[n].data_ptr() == address for n, address in self._pinned.items())
            and all(inputs[b].data_ptr() - inputs[a].data_ptr() == gap for a, b, gap in self._gaps)
            and not self._overlap_a_written_one(inputs)
        )

    def _overlap_a_written_one(self, inputs: list[Any]) -> bool:
        if len({storage_id(inputs[each[0]]) for each in self._extents}) == len(self._extents):
            return False
        spans = [
            (inputs[n].data_ptr() + start, inputs[n].data_ptr() + end, is_written)
            for n, start, end, is_written in self._extents
        ]
        return any(
            a[0] < b[1] and b[0] < a[1] and (a[2] or b[2]) for a, b in combinations(spans, 2)
        )
