"""A tape: a recording bound to its owner's memory, with the checks that each replay must pass."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from rlnb._internals.recording import bump_versions
from rlnb.recording.guards.changes import subject_of
from rlnb.recording.guards.checking import Guards
from rlnb.recording.guards.kinds import Probe
from rlnb.recording.program.handover import Handover
from rlnb.recording.program.program import Program
from rlnb.recording.runtime.executable import Executable
from rlnb.recording.runtime.inputs import Overlaps
from rlnb.recording.signature import Arguments
from rlnb.recording.tracing.recording import Recording


class Binding:
    """Raises an `Obstacle` if the memory is too much."""

    def __init__(
        self, recording: Recording, program: Program, arguments: Arguments, twin: "Binding | None"
    ) -> None:
        """A `twin` does the same work on the same objects, and lends its memory and its code."""
        self.recording, self.guards = recording, Guards(recording.guards)
        self.executable: Executable = (
            twin.executable if twin else Executable(program, recording.objects)
        )
        self._locks = recording.locks
        self._overlaps = Overlaps(program, recording.weights, recording.pinned)
        self._carried = [entry.place.get for entry in recording.carried]
        carried = Arguments(tuple(entry.value for entry in recording.carried), {})
        self._carried_signature = carried.signature
        given = _joined(arguments, carried)
        # A replay cannot tell two inputs apart that were one object, nor the other way round.
        ids = list(map(id, given + recording.old_inputs))
        self._distinct = len(set(ids))
        self._guarded = set(map(subject_of, recording.guards)).difference(ids)
        self._twins = [(ids.index(key), n) for n, key in enumerate(ids) if ids.index(key) < n]

        handovers = [step for step in program.steps if isinstance(step, Handover)]
        places = {id(recording.objects[ref.number]) for h in handovers for ref, _ in h.stores}
        self.changes_python = bool(places) or any(each.calls for each in handovers)
        # What may break although no code has run but its own replays, and a simulator.
        keeps_guards = not any(each.calls for each in handovers)
        keeps_guards &= places <= {id(entry.place) for entry in recording.carried}
        unsteady = [g for g in recording.guards if g.origin.is_volatile or type(g) is Probe]
        self.guards_between_replays = (
            (Guards(unsteady) if unsteady else None) if keeps_guards else self.guards
        )

    def inputs(self, arguments: Arguments) -> list[Any] | None:
        """The tensors and then the containers to run on, or None if they do not lie as they did."""
        if arguments.arrays and self._writes_into_an_array(arguments):
            return None
        if self._carried:
            carried = Arguments(tuple([get() for get in self._carried]), {})
            if carried.signature != self._carried_signature:
                return None
            given = _joined(arguments, carried)
        elif not (given := arguments.tensors + arguments.containers):
            return given
        every = given + self.recording.old_inputs
        ids = set(map(id, every))
        is_alike = len(ids) == self._distinct and ids.isdisjoint(self._guarded)
        if self._twins:
            is_alike = is_alike and all(every[a] is every[b] for a, b in self._twins)
        return given if is_alike and self._overlaps.are_as_recorded(given) else None

    def _writes_into_an_array(self, arguments: Arguments) -> bool:
        """An array can share a weight's memory without sharing its storage."""
        spans = [_span_of(tensor) for _, tensor in arguments.arrays]
        return any(start < b and a < end for start, end in spans for a, b in self._written_spans)

    @cached_property
    def _written_spans(self) -> list[tuple[int, int]]:
        return list(map(_span_of, self.recording.written))

    def run(self, given: list[Any]) -> Any:
        result = (
            _holding(self._locks, self.executable.run, given)
            if self._locks
            else self.executable.run(given)
        )
        bump_versions(self.recording.written)  # autograd, and some caches, count a tensor's edits
        return result


def _span_of(tensor: Any) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _holding(locks: list[Any], run: Callable[[Any], Any], given: list[Any]) -> Any:
    with locks[0]:
        return _holding(locks[1:], run, given) if locks[1:] else run(given)


def _joined(arguments: Arguments, carried: Arguments) -> list[Any]:
    return [*arguments.tensors, *carried.tensors, *arguments.containers, *carried.containers]
