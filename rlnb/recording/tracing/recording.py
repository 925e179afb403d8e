"""From a traced call to a recording: a pruned program, and what ties it to one owner."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from rlnb._internals.recording import generator_id, id_of_storage, storage_id, torch_settings
from rlnb.recording.guards.changes import Key
from rlnb.recording.guards.kinds import Entry, Guard, Weight
from rlnb.recording.guards.reach import Reach
from rlnb.recording.guards.user_code import untraced
from rlnb.recording.obstacles import Line, Obstacle
from rlnb.recording.passes.prune import pruned
from rlnb.recording.program.handover import Handover
from rlnb.recording.program.kernel import Kernel
from rlnb.recording.program.program import Program
from rlnb.recording.program.slots import Ref, Role, Slot, View, leaves, map_leaves
from rlnb.recording.signature import Arguments
from rlnb.recording.tracing.eager_calls import EagerCalls
from rlnb.recording.tracing.recipes import given_by
from rlnb.recording.tracing.tracer import Tracer


@dataclass(eq=False)
class Recording:
    """It has a `program` unless it has `obstacles`."""

    obstacles: list[Obstacle] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)
    program: Program | None = None
    objects: list[Any] = field(default_factory=list)  # what the program's Refs stand for
    carried: list[Entry] = field(default_factory=list)  # places whose tensors are further inputs
    old_inputs: list[Any] = field(default_factory=list)  # arguments that it also reaches otherwise
    pinned: dict[int, int] = field(default_factory=dict)  # the addresses of inputs in weights
    written: list[Tensor] = field(default_factory=list)  # the weights that the program changes
    locks: list[Any] = field(default_factory=list)  # such as VecNorm's, which processes share
    reads: dict[tuple[Line | None, int], Any] = field(default_factory=dict)  # by Python, of tensors

    @property
    def weights(self) -> list[Tensor]:
        return [guard.tensor for guard in self.guards if type(guard) is Weight]

    def lines_that_read_otherwise(self, other: "Recording") -> list[Line | None]:
        return [key[0] for key, value in self.reads.items() if other.reads.get(key, value) != value]


@dataclass
class Hints:
    """What a function's earlier recordings have taught, for the later ones."""

    volatile: tuple[type, ...] = ()  # classes whose objects change by themselves
    varying: set[Key] = field(default_factory=set)  # places that other code gives new tensors
    eager_calls: EagerCalls = field(default_factory=EagerCalls)

    def __len__(self) -> int:
        return len(self.varying) + self.eager_calls.scheduled


def record(function: Any, arguments: Arguments, hints: Hints) -> tuple[Any, Recording]:
    """Call `function`, and return its result with a recording of the call."""
    tracer = Tracer(arguments, hints.eager_calls, Reach(hints.volatile))
    result = tracer.run(function)
    recording = Recording(tracer.obstacles, locks=[*tracer.locks], reads=_reads(tracer))
    try:
        recording.guards, recording.carried = tracer.changes.guards(tracer.stored, hints.varying)
        recording.obstacles += tracer.changes.obstacles
        if torch_settings() != arguments.signature[0]:
            raise Obstacle("It leaves one of torch's modes changed.", "Set the mode outside it.")
        if not (recording.obstacles or tracer.errors):
            _add_program(recording, tracer)
    except Obstacle as obstacle:
        recording.obstacles.append(Obstacle(obstacle.cause, obstacle.cure, obstacle.line))
    except Exception as error:
        tracer.errors.append(Obstacle(f"rlnb could not follow it ({error!r}).", ""))
    recording.obstacles = recording.obstacles or tracer.errors[:1]
    return result, recording


def _reads(tracer: Tracer) -> dict[tuple[Line | None, int], Any]:
    """Each value or shape that Python read, by its line and its turn on that line."""
    slots, turns, reads = tracer.log.slots, defaultdict[Any, int](int), {}
    for step in tracer.steps:
        if isinstance(step, Kernel) and step.is_check:
            constants = [
                slots[v.slot] for v in step.operands if slots[v.slot].role is Role.CONSTANT
            ]
            result = map_leaves(View, lambda view: view.shape, step.result)
            turns[step.line] += 1
            reads[step.line, turns[step.line]] = hash((repr(result), *constants))
    return reads


def _add_program(recording: Recording, tracer: Tracer) -> None:
    arguments, log = tracer.arguments, tracer.log
    carried = Arguments(tuple(entry.value for entry in recording.carried), {})
    given = given_by(carried, len(arguments.tensors), len(arguments.containers))
    recording.old_inputs = [
        each
        for each in (*arguments.tensors, *arguments.containers)
        if id(each) in tracer.reach.old and id(each) not in given
    ]
    weights = set(map(storage_id, recording.weights))
    tensors = arguments.tensors + carried.tensors
    recording.pinned = {n: t.data_ptr() for n, t in enumerate(tensors) if storage_id(t) in weights}
    views = [None if n in recording.pinned else log.view_of(t) for n, t in enumerate(tensors)]

    # What was in a carried place is handed on as an input is, and not as an old object.
    refs = {Ref(n): given[id(each)] for n, each in enumerate(log.objects) if id(each) in given}
    program = Program(
        (*log.slots,), (*views,), _settled(tracer.steps, refs), (), tracer.catches_errors
    )
    program, order = pruned(_with_input_slots(program)).renumbered()
    recording.objects = [log.objects[number] for number in order]
    _check_origins(program, recording, tracer, weights)
    _check_undoable(program, recording.objects)
    slots = [program.slots[slot] for step in program.steps for slot in step.writes]
    written = {
        id_of_storage(recording.objects[s.source.number]) for s in slots if s.role is Role.STATE
    }
    recording.written = [each for each in recording.weights if storage_id(each) in written]
    recording.program = program.shared()


def _settled(steps: list[Any], refs: dict[Ref, Any]) -> tuple[Any, ...]:
    """Put `refs` into the recipes, and take back from an eager call only what is read later."""
    settled, later = [], set[int]()
    for step in reversed(steps):
        if isinstance(step, Handover):
            recipes = [refs.get(each, each) if type(each) is Ref else each for each in step.recipes]
            lent = tuple((place, view) for place, view in step.lent if view.slot in later)
            step = replace(step, recipes=tuple(recipes), lent=lent)
        settled.append(step)
        later |= step.reads
    return tuple(reversed(settled))


def _with_input_slots(program: Program) -> Program:
    """Move the inputs, and all views of them, to slots of their own: one for any that overlap."""
    slots, spans = list(program.slots), defaultdict(list)
    for view in filter(None, program.inputs):
        spans[view.slot].append((view.start, view.end, view.dtype.itemsize))
    homes: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for slot, each in spans.items():
        for start, end, itemsize in _merged(each):
            homes[slot].append((start - start % itemsize, end, len(slots)))
            slots.append(Slot(Role.INPUT, slots[slot].device))

    def move(leaf: Any) -> Any:
        for start, end, slot in reversed(homes.get(leaf.slot, ())) if type(leaf) is View else ():
            if start <= leaf.start and leaf.end <= end:
                return leaf.moved(slot, -start)
        return leaf

    steps = [
        s.mapped(move) if any(v.slot in homes for v in s.operands) else s for s in program.steps
    ]
    inputs = tuple(map(move, program.inputs))
    return replace(program, slots=tuple(slots), inputs=inputs, steps=tuple(steps))


def _merged(spans: Iterable[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    merged: list[tuple[int, int, int]] = []
    for start, end, itemsize in sorted(spans):
        if merged and start < merged[-1][1]:
            first, last, widest = merged.pop()
            start, end, itemsize = first, max(last, end), max(widest, itemsize)
        merged.append((start, end, itemsize))
    return merged


def _check_origins(
    program: Program, recording: Recording, tracer: Tracer, weights: set[int]
) -> None:
    """No guard would notice the replacement of a tensor or a generator that was not reached."""
    known = weights.union(map(storage_id, tracer.library.cached_tensors()))
    old = (value for value, _ in tracer.reach.old.values() if type(value) is torch.Generator)
    generators = set(map(generator_id, [torch.default_generator, *old]))
    for step in program.steps:
        line = getattr(step, "line", None)
        for view in step.operands:
            slot = program.slots[view.slot]
            is_state = slot.role is Role.STATE and 0 not in view.shape
            if is_state and id_of_storage(recording.objects[slot.source.number]) not in known:
                raise untraced(f"a tensor of shape {list(view.shape)}", line)
        for ref in leaves((step.args, step.kwargs), Ref) if isinstance(step, Kernel) else ():
            if generator_id(recording.objects[ref.number]) not in generators:
                raise untraced("a generator", line)


def _check_undoable(program: Program, objects: list[Any]) -> None:
    """A check that fails undoes the call so far, and a hook's work cannot be undone."""
    risky = None
    for step in program.steps:
        if isinstance(step, Handover):
            calls = (objects[ref.number] for ref in step.calls)
            risky = next((call for call in calls if call.runs_user_code), risky)
        elif risky and (step.is_check or program.catches_errors):
            raise Obstacle(
                f"It reads a tensor's value, or may catch an error, after {risky}, which runs code "
                "of your own.",
                "Do that before the step, or return the tensor.",
                step.line,
            )
