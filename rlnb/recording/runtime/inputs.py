"""The tensors that are different ones at each call, and are copied into the tape's memory."""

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
        self._gaps: list[tuple[int, int, int]] = []  # between two inputs that overlapped
        self._extents: list[tuple[int, int, bool]] = []  # the first of them, their bytes, a write
        for n, view in sorted(views.items(), key=lambda pair: (pair[1].slot, pair[1].start)):
            first, nbytes, _ = self._extents[-1] if self._extents else (n, 0, False)
            gap = view.start - views[first].start
            if view.slot == views[first].slot and gap < nbytes:
                self._gaps.append((first, n, gap))
                self._extents[-1] = (
                    first,
                    max(nbytes, view.end - views[first].start),
                    view.slot in written,
                )
            else:
                self._extents.append((n, view.end - view.start, view.slot in written))
        if not any(is_written for _, _, is_written in self._extents):
            self._extents = []
        # Tensors on NumPy's memory can overlap without sharing a storage. None can be resized.
        storages = (weight.untyped_storage() for weight in weights)
        self._foreign = {(s.data_ptr(), s.nbytes(), False) for s in storages if not s.resizable()}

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
        spans = [(inputs[n].data_ptr(), nbytes, writes) for n, nbytes, writes in self._extents]
        end_of_any = end_of_written = 0
        for start, nbytes, is_written in sorted([*spans, *self._foreign]):
            if start < (end_of_any if is_written else end_of_written):
                return True
            end_of_any = max(end_of_any, start + nbytes)
            end_of_written = max(end_of_written, start + nbytes) if is_written else end_of_written
        return False
