"""A captured function of each member, replayed as one. It is the one cache, with other tapes."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import torch
from torchrl.objectives.value import ValueEstimatorBase

from rlnb._internals.recording import id_of_storage
from rlnb.explaining import Explanation
from rlnb.recording import audit, diagnosis, switch
from rlnb.recording.cache import Cache, Tape
from rlnb.recording.capture import Captured, Warner, explain_cache, name_of
from rlnb.recording.guards.changes import key_of, subject_of
from rlnb.recording.guards.checking import Guards
from rlnb.recording.guards.kinds import Entry, Guard, Namespace, Origin, Probe
from rlnb.recording.obstacles import Obstacle
from rlnb.recording.passes.stack_program import check_alike, stacked
from rlnb.recording.passes.stack_rules import STEP_COUNTING
from rlnb.recording.passes.stack_slots import Rows
from rlnb.recording.program.slots import Role, map_leaves
from rlnb.recording.runtime.binding import Binding
from rlnb.recording.signature import Arguments
from rlnb.recording.tracing.eager_calls import EagerCall
from rlnb.recording.tracing.recording import Recording, record
from rlnb.stacking.blocks import block_of, can_move, move_into_blocks
from rlnb.stacking.hiding import shown
from rlnb.stacking.members import Members
from rlnb.stacking.parts import KINDS, Each, call_each, gather
from rlnb.stacking.streams import Stream


@dataclass(eq=False)
class StackedRecording(Recording):
    own: Sequence[Recording] = ()  # each member's


class StackedCache(Cache):
    """Calls that are not replayed go to `alone`, one for each member, which may have tapes too."""

    def __init__(
        self, members: Members, functions: Sequence[Any], alone: Sequence[Any], **options: Any
    ) -> None:
        super().__init__(functions[0], name_of(functions[0]), **options)
        self._members, self._functions, self._alone = members, functions, alone
        self.hints.eager_calls.as_one = True

    def call_with(self, args: Any, kwargs: Any) -> Any:
        """The loop's tensors go in with the members' dimension shown."""
        arguments = Arguments(args, kwargs)
        if arguments.objects:
            args, kwargs = map_leaves(Each, self._as_data, (args, kwargs))
            arguments = Arguments(args, kwargs)
        ids, size = list(map(id, arguments.tensors)), self._members.size
        arguments.tensors = [shown(tensor, size) for tensor in arguments.tensors]
        twins = len(set(ids)) < len(ids) and tuple(map(ids.index, ids))
        strides = [tensor.stride(0) for tensor in arguments.tensors]
        arguments.signature += (twins, *strides)  # type: ignore[assignment]
        return self.call(arguments)

    def _as_data(self, each: Each) -> Any:
        return gather(self._members, each._values) if type(each) is Each else each

    def run_eagerly(self, arguments: Arguments) -> Any:
        # At a signature's first call, the members' own caches would only begin to record as well.
        is_first = not self.counts["recorded"] and self.counts["eager"] <= len(self.by_signature)
        functions = map(partial, self._functions if is_first else self._alone)
        return call_each(self._members, list(functions), arguments.args, arguments.kwargs)

    def trace(self, arguments: Arguments, audited: Tape | None) -> tuple[Any, Recording]:
        """An audit records one member, a different one each time. The others do the same work."""
        recordings: dict[int, Recording] = {}

        def traced(member: int, /, *args: Any, **kwargs: Any) -> Any:
            function = self._functions[member]
            is_wanted = not audited or member == self.counts["recorded"] % self._members.size
            if not is_wanted or any(each.obstacles for each in recordings.values()):
                return function(*args, **kwargs)
            result, recordings[member] = record(function, Arguments(args, kwargs), self.hints)
            return result

        functions = [partial(traced, member) for member in range(self._members.size)]
        with without_collections():  # recordings are many small objects, and none is garbage
            result = call_each(self._members, functions, arguments.args, arguments.kwargs)
        member, last = list(recordings.items())[-1]
        if last.obstacles:
            return result, last
        if audited:
            return result, self._judged(audited, member, last)
        try:
            return result, self._stacked(list(recordings.values()), arguments)
        except Obstacle as obstacle:
            return result, Recording([Obstacle(obstacle.cause, obstacle.cure, obstacle.line)])

    def _judged(self, audited: Tape, member: int, new: Recording) -> Recording:
        assert isinstance(audited.recording, StackedRecording)
        old = audited.recording.own[member]
        if audit.agree(old, new):
            return audited.recording
        is_excused = (audited.cell, audited.hints) != (switch.cells_run(), len(self.hints))
        if not (is_excused or new.lines_that_read_otherwise(old)):
            self.complain(diagnosis.differs_from_its_tape(audit.first_difference(old, new)))
        return Recording()

    def _stacked(self, own: list[Recording], arguments: Arguments) -> Recording:
        programs, first = [each.program for each in own if each.program], own[0]
        check_alike(programs)
        if any(each.pinned or each.old_inputs for each in own):
            cause = "An argument is also one of the function's own tensors."
            raise Obstacle(cause, "Pass a clone, or leave the argument out.")
        blocks, shared = _states_in_blocks(own)
        rows = Rows(programs, len(first.objects), shared)
        counting = [step for step in programs[0].steps if getattr(step, "op", 0) in STEP_COUNTING]
        views = [view for step in counting for view in step.named["state_steps"]]
        counts = [rows.of_all(view).on(blocks[view.slot]) for view in views if view.slot in blocks]
        in_step = Probe(partial(_are_level, counts), True, Origin("the members' counts of steps"))
        is_in_step = len(counts) == len(views) and in_step.holds()
        carried = Arguments(tuple(entry.value for entry in first.carried), {})
        sizes = [(len(each.containers), len(each.tensors)) for each in (arguments, carried)]
        program, order = stacked(programs, rows, sizes[0], sizes[1], is_in_step).renumbered()

        streams = self._members.streams
        pairs = zip(own, streams, strict=True)
        objects = [_own_call(value, stream) for each, stream in pairs for value in each.objects]
        objects += [*streams, *map(blocks.get, range(len(programs[0].slots)))]
        return StackedRecording(
            guards=[guard for each in own for guard in each.guards] + [in_step] * is_in_step,
            program=program.shared(),
            objects=[objects[number] for number in order],
            carried=[entry for each in own for entry in each.carried],
            written=[tensor for each in own for tensor in each.written],
            locks=list({lock: None for each in own for lock in each.locks}),
            reads={key: tuple(each.reads.get(key) for each in own) for key in first.reads},
            own=own,
        )

    def bind(self, recording: Recording, arguments: Arguments, twin: Binding | None) -> Binding:
        binding = super().bind(recording, arguments, twin)
        assert isinstance(recording, StackedRecording)
        guards: Any = _StackedGuards(self._members, recording, binding.changes_python)
        if binding.guards_between_replays is binding.guards:
            binding.guards_between_replays = guards
        binding.guards = guards
        return binding


@contextmanager
def without_collections() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _are_level(counts: list[torch.Tensor]) -> bool:
    return not counts or bool(((both := torch.stack(counts)) == both[:, :1]).all())


def _states_in_blocks(own: list[Recording]) -> tuple[dict[int, Any], set[int]]:
    """A storage for each state of the members' programs, and the states that they share."""
    program = own[0].program
    assert program
    written = {slot for step in program.steps for slot in step.writes}
    refs = {slot: program.slots[slot].source.number for slot in program.having(Role.STATE)}
    rows = {slot: [each.objects[ref] for each in own] for slot, ref in refs.items()}
    owners = Counter(id_of_storage(row) for group in rows.values() for row in set(group))
    shared = {slot for slot, group in rows.items() if len(set(map(id_of_storage, group))) == 1}
    shared = {slot for slot in shared if len(own) > 1} | {
        s for s, g in rows.items() if not g[0].nbytes()
    }
    for slot, group in rows.items():
        distinct = len(set(map(id_of_storage, group)))
        is_mixed = slot in written if slot in shared else distinct < len(own)
        if group[0].nbytes() and (is_mixed or max(owners[id_of_storage(row)] for row in group) > 1):
            raise Obstacle(
                "Members share the memory of a tensor, so one's update reaches another.",
                "Make every tensor in build, and copy.deepcopy a state dict before loading it.",
            )
        if slot not in shared and not all(map(can_move, group)):
            cause = "A member's tensor shares its memory with NumPy or with another process."
            raise Obstacle(cause, "Give it a clone, and clone a tensor before `.numpy()`.")
    guards = (guard for each in own for guard in each.guards)
    moved = move_into_blocks((group for slot, group in rows.items() if slot not in shared), guards)
    for each in own:
        for ref in refs.values():
            each.objects[ref] = moved.get(id_of_storage(each.objects[ref]), each.objects[ref])
    rows = {slot: [each.objects[ref] for each in own] for slot, ref in refs.items()}
    return {s: group[0] if s in shared else block_of(group) for s, group in rows.items()}, shared


class _OwnCall:
    """An eager call that runs the user's code, which may draw random numbers."""

    def __init__(self, call: EagerCall, stream: Stream) -> None:
        self._call, self._stream, self.save = call, stream, call.save

    def __call__(self) -> None:
        self._stream.call(self._call)


def _own_call(value: Any, stream: Stream) -> Any:
    is_users = isinstance(value, EagerCall) and value.runs_user_code
    return _OwnCall(value, stream) if is_users else value


class _StackedGuards:
    """Those on what members share are checked at every call, and a member's own after its edits."""

    def __init__(self, members: Members, recording: StackedRecording, edits: bool) -> None:
        self._members, self._edits = members, edits
        holders = Counter(
            key for each in recording.own for key in set(map(subject_of, each.guards))
        )
        common: dict[Any, Any] = {}
        self._own, self._subjects = [], {key for key, count in holders.items() if count == 1}
        for each in recording.own:
            own = []
            for guard in each.guards:
                if holders[subject_of(guard)] > 1 or type(guard) is Probe:
                    common.setdefault(_what_it_guards(guard), guard)
                else:
                    own.append(guard)
            self._own.append(Guards(own))
        self._common = Guards(list(common.values()))
        self._rare = Guards(recording.guards[sum(len(each.guards) for each in recording.own) :])
        self._checked = [-1] * members.size

    def hold(self) -> bool:
        members = self._members
        if members.reachable is None or not members.reachable.isdisjoint(self._subjects):
            members.touch()
        if members.edits != self._checked:
            pairs = zip(self._own, members.edits, self._checked, strict=True)
            if not (
                all(own.hold() for own, now, then in pairs if now != then) and self._rare.hold()
            ):
                return False
            self._checked = members.edits.copy()
        if self._edits:  # the replay that follows stores objects, or calls Python
            members.edits = [count + 1 for count in members.edits]
        return self._common.hold()


def _what_it_guards(guard: Guard) -> Any:
    """Equal for two guards of which one can stand for the other."""
    if isinstance(guard, Namespace):
        values = tuple(map(id, guard.before.values()))
        return id(guard.live), guard.is_whole, frozenset(guard.names), values
    if isinstance(guard, Entry):
        return key_of(guard), id(guard.value)
    return subject_of(guard)


class StackedFunction(Each):
    __slots__ = ("cache",)
    cache: StackedCache

    def __init__(self, members: Members, values: Sequence[Any]) -> None:
        super().__init__(members, values)
        functions, captured = list(map(_uncaptured, values)), _captured_in(values[0])
        compile = bool(captured and captured.compile)
        cache = StackedCache(members, functions, values, compile=compile)
        if captured and captured.warn:
            cache.report = Warner(functions[0])
        object.__setattr__(self, "cache", cache)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._members.outside(self.cache.call_with, args, kwargs)

    def explanation(self) -> Explanation:
        return explain_cache(self.cache)


def _captured_in(value: Any) -> Captured | None:
    function = value.__func__ if isinstance(value, MethodType) else value
    return function if isinstance(function, Captured) else None


def _uncaptured(value: Any) -> Callable[..., Any]:
    if not (captured := _captured_in(value)):
        return value
    return captured.function if value is captured else MethodType(captured.function, value.__self__)


def _kind_of(value: Any) -> type[Each] | None:
    """GAE and the step of an exploration schedule are captured without being asked."""
    is_method = isinstance(value, MethodType) and not _captured_in(value)
    is_schedule = is_method and (value.__module__, value.__name__) == _SCHEDULE
    is_known = _captured_in(value) or is_schedule or isinstance(value, ValueEstimatorBase)
    return StackedFunction if is_known else None


_SCHEDULE = "torchrl.modules.tensordict_module.exploration", "step"
KINDS.append(_kind_of)
