"""Deciding at each call whether a function is run eagerly, recorded, replayed or audited."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from textwrap import shorten
from typing import Any

from rlnb.recording import audit, diagnosis, switch
from rlnb.recording.back_off import BackOff
from rlnb.recording.guards.changes import key_of
from rlnb.recording.guards.kinds import Entry
from rlnb.recording.obstacles import Obstacle
from rlnb.recording.ownership import Kept, can_own
from rlnb.recording.passes.inductor import compiled
from rlnb.recording.runtime.binding import Binding
from rlnb.recording.runtime.executable import Executable, Undone
from rlnb.recording.signature import Arguments
from rlnb.recording.tracing.frames import TRACING, would_disturb_a_profiler
from rlnb.recording.tracing.recording import Hints, Recording, record

MOST_TAPES = 16  # for each set of objects among the arguments
_MOST_SIGNATURES = 256  # that are remembered while they have no tape
_IDLE_CALLS = 2000  # after which a tape may give way to one of another signature
_NO_ARGUMENTS = Arguments((), {})


@dataclass(eq=False)
class Tape:
    """One recording, and how it has fared. It has no `binding` if it met an obstacle."""

    recording: Recording
    binding: Binding | None
    hints: int  # how much had been learned when it was recorded
    last_used: int
    cell: int = field(default_factory=switch.cells_run)
    replays: int = 0
    next_audit: int = field(default_factory=lambda: audit.FIRST_AUDIT)
    is_compiled: bool = False
    owner: Any = None


@dataclass(eq=False)
class Tapes:
    """The tapes for one signature, latest first: more than one if the function has branches."""

    objects: tuple[int, ...]  # the ids of the objects among the arguments
    back_off: BackOff
    kept: list[Kept[Tape]] = field(default_factory=list)
    obstacles: list[Obstacle] = field(default_factory=list)  # met by the last recording
    was_recorded: bool = False

    def __iter__(self) -> Iterator[Tape]:
        return iter([each.value for each in self.kept if each.value is not None])

    def keep_only(self, test: Callable[[Tape], Any]) -> None:
        self.kept = [each for each in self.kept if each.value is not None and test(each.value)]


class Cache:
    """The tapes of one function.

    Attributes:
        counts: How many calls were "replayed", "recorded" and run "eager".
        report: Is told the obstacles, whenever some make the function run eagerly.
        troubles: Obstacles that concern the function as a whole.
    """

    def __init__(self, function: Any, name: str, compile: bool = False, payback: int = 32) -> None:
        self.function, self.name, self.compile, self._payback = function, name, compile, payback
        self.report: Callable[[list[Obstacle]], None] = lambda obstacles: None
        self.counts: Counter[str] = Counter()
        self.calls, self.hints = 0, Hints()
        self.by_signature: dict[Any, Tapes] = {}
        self.troubles: list[Obstacle] = []
        self.trusted: tuple[Tapes, Tape, Binding] | None = None  # what `repeat` will replay
        self._is_unsound = False

    def call(self, arguments: Arguments) -> Any:
        self.calls, self.trusted = self.calls + 1, None
        tapes = self.by_signature.get(arguments.signature)
        if tapes is None:
            self._remember(arguments)  # its first call fills caches, and is no model
        elif not (self._is_unsound or switch.why_replay_is_off()):
            failure = None
            for kept in tapes.kept:
                if (tape := kept.value) is None or (binding := tape.binding) is None:
                    continue
                if not binding.guards.hold() or (given := binding.inputs(arguments)) is None:
                    continue
                is_from_this_cell = tape.cell == switch.cells_run()
                if tape.replays >= tape.next_audit or not is_from_this_cell:
                    if self._can_trace():
                        return self._record(tapes, arguments, tape)
                    if not is_from_this_cell:
                        continue
                try:
                    result = self._replay(tape, binding, given)
                except Undone as undone:
                    failure = undone
                    if not tape.replays and type(getattr(undone.check, "result", 0)) is float:
                        tapes.back_off.note_bad_sign()
                    continue
                self._note_replay(tapes, tape)
                if tapes.kept[0] is not kept:  # the next call will likely go the same way
                    tapes.kept.sort(key=lambda other: other is not kept)
                if not (arguments.args or arguments.kwargs or self.compile > tape.is_compiled):
                    self.trusted = tapes, tape, binding
                return result
            if self._may_record(tapes, failure):
                return self._record(tapes, arguments)
        self.counts["eager"] += 1
        return self.run_eagerly(arguments)

    def repeat(self) -> Any:
        """Call a function without arguments, and skip the guards that only other code can break.

        Whoever runs other code between two such calls sets `trusted` to None.
        """
        if self.trusted is not None:
            tapes, tape, binding = self.trusted
            guards = binding.guards_between_replays
            may_replay = tape.replays < tape.next_audit and (guards is None or guards.hold())
            if may_replay and (given := binding.inputs(_NO_ARGUMENTS)) is not None:
                try:
                    result = binding.run(given)
                except Undone:
                    tapes.kept.sort(key=lambda kept: kept.value is tape)
                else:
                    self.calls += 1
                    self._note_replay(tapes, tape)
                    return result
        return self.call(Arguments((), {}))

    def is_pausing(self) -> bool:
        """Whether the last call ran eagerly, and recording is put off."""
        untils = (tapes.back_off.until for tapes in self.by_signature.values())
        return self._is_unsound or (not self.trusted and self.calls < max(untils, default=0))

    # A stack of agents has other ways to do these three.

    def run_eagerly(self, arguments: Arguments) -> Any:
        return self.function(*arguments.args, **arguments.kwargs)

    def trace(self, arguments: Arguments, audited: Tape | None) -> tuple[Any, Recording]:
        return record(self.function, arguments, self.hints)

    def bind(self, recording: Recording, arguments: Arguments, twin: Binding | None) -> Binding:
        assert recording.program
        return Binding(recording, recording.program, arguments, twin)

    def _replay(self, tape: Tape, binding: Binding, given: list[Any]) -> Any:
        if not (self.compile and tape.replays) or tape.is_compiled:
            return binding.run(given)
        tape.is_compiled, recording = True, tape.recording
        try:
            assert recording.program
            binding.executable = Executable(
                compiled(recording.program, self.name), recording.objects
            )
        except Exception as error:
            self.complain(diagnosis.does_not_compile(shorten(repr(error), 200)))
        result = binding.run(given)
        if any(step.is_wrong for step in binding.executable.fused):
            self.complain(diagnosis.does_not_compile("its results differ from the kernels'"))
        return result

    def _note_replay(self, tapes: Tapes, tape: Tape) -> None:
        self.counts["replayed"] += 1
        tape.replays, tape.last_used = tape.replays + 1, self.calls
        if tapes.back_off.unpaid:
            tapes.back_off.note_replay()

    def _remember(self, arguments: Arguments) -> None:
        objects, known = tuple(map(id, arguments.objects)), self.by_signature
        if len(known) >= _MOST_SIGNATURES:
            unused = [tapes for tapes in known.values() if not tapes.was_recorded]
            self.by_signature = {key: tapes for key, tapes in known.items() if any(tapes)}
            if len(unused) > _MOST_SIGNATURES // 2:
                self.complain(self._too_many(arguments, unused))
        self.by_signature[arguments.signature] = Tapes(objects, BackOff(self._payback))

    def _too_many(self, arguments: Arguments, unused: list[Tapes]) -> Obstacle:
        is_new_object = len({tapes.objects for tapes in unused}) > 1
        return diagnosis.too_many_signatures(MOST_TAPES, arguments, is_new_object)

    @staticmethod
    def _can_trace() -> bool:
        return not (TRACING.locked() or would_disturb_a_profiler())

    def _may_record(self, tapes: Tapes, failure: Undone | None) -> bool:
        was_pausing = tapes.back_off.until
        may_record = self._can_trace() and tapes.back_off.allows_recording(self.calls)
        if may_record or (tapes.back_off.until and not was_pausing):
            self._learn_from(tapes, failure)
        if tapes.back_off.until and not was_pausing:
            tapes.keep_only(lambda tape: tape.replays >= self._payback)
            self.report(tapes.obstacles)
        return may_record and self._make_room(tapes)

    def _learn_from(self, tapes: Tapes, failure: Undone | None) -> None:
        """No tape fits this call. Note why the latest does not, and what the next can learn."""
        for kept in tapes.kept[:1]:
            if (tape := kept.value) is None:
                continue
            broken = [guard for guard in tape.recording.guards if not guard.holds()]
            changed = [entry for guard in broken for entry in diagnosis.changed_entries(guard)]
            self.hints.varying.update(key_of(e) for e in changed if diagnosis.is_new_tensor(e))
            for entry in (each for each in changed if isinstance(each, Entry)):
                kept.tie_to(entry.value)  # it can only hold again if that object comes back
            if tape.binding is not None:
                found = list(map(diagnosis.keeps_changing, changed))
                if failure:
                    check = failure.check
                    found += [
                        diagnosis.reads_a_value(check.line) if check else diagnosis.KERNEL_RAISES
                    ]
                tapes.obstacles = found or [diagnosis.INPUTS_DIFFER]
            else:
                named = {obstacle.line for obstacle in tapes.obstacles}
                fresh = (
                    e
                    for e in changed
                    if e.origin.line not in named and not diagnosis.is_new_tensor(e)
                )
                tapes.obstacles += map(diagnosis.keeps_changing, fresh)

    def _make_room(self, tapes: Tapes) -> bool:
        rivals = [each for each in self.by_signature.values() if each.objects == tapes.objects]
        everywhere = [(tape, each) for each in rivals for tape in each if tape.binding]
        if len(everywhere) < MOST_TAPES:
            return True
        spare = [
            p for p in everywhere if p[1] is tapes or self.calls - p[0].last_used > _IDLE_CALLS
        ]
        if spare:
            oldest, home = min(spare, key=lambda pair: pair[0].last_used)
            home.keep_only(lambda tape: tape is not oldest)
        else:
            self.complain(diagnosis.too_many_signatures(MOST_TAPES, _NO_ARGUMENTS, False))
        return bool(spare)

    def _record(self, tapes: Tapes, arguments: Arguments, audited: Tape | None = None) -> Any:
        self.counts["recorded"] += 1
        switch.count_cells()
        with TRACING:
            result, recording = self.trace(arguments, audited)
        tape = Tape(recording, None, len(self.hints), self.calls)
        twin = next((each for each in tapes if audit.agree(each.recording, recording)), None)
        if audited and not twin:
            self._judge(audited, tape, tapes)
        if twin and twin.replays >= twin.next_audit:
            twin.next_audit *= audit.GROWTH
        if twin:
            tape.replays, tape.next_audit, tape.is_compiled = (
                twin.replays,
                twin.next_audit,
                twin.is_compiled,
            )
        if not (audited and twin):
            tapes.back_off.note_recording()
        try:
            if recording.program:
                tape.binding = self.bind(recording, arguments, twin.binding if twin else None)
        except Obstacle as obstacle:
            recording.obstacles.append(obstacle.with_traceback(None))
        if recording.obstacles:
            tapes.back_off.note_bad_sign()
            lines = [
                x for each in tapes for x in recording.lines_that_read_otherwise(each.recording)
            ]
            tapes.obstacles = [*map(diagnosis.reads_a_value, lines), *recording.obstacles]
        # A twin that was not audited has other guards, and may be needed again.
        tapes.keep_only(lambda each: each.binding and not (audited and each is twin))
        tapes.kept.insert(0, kept := Kept(tape))
        tapes.was_recorded = True
        # An object that many signatures share, such as a config, outlives the agent among them.
        shares = Counter(key for each in self.by_signature.values() for key in each.objects)
        kept.tie_to(
            min(filter(can_own, arguments.objects), key=lambda x: shares[id(x)], default=None)
        )
        return result

    def _judge(self, audited: Tape, new: Tape, tapes: Tapes) -> None:
        """The function has done something else than the tape whose guards hold."""
        old, recording = audited.recording, new.recording
        if recording.program and recording.lines_that_read_otherwise(old):
            return  # it took another branch, and the audit is still due
        tapes.keep_only(lambda tape: tape is not audited)
        if recording.program and (audited.cell, audited.hints) == (new.cell, new.hints):
            self.complain(diagnosis.differs_from_its_tape(audit.first_difference(old, recording)))
            self._is_unsound, recording.program, self.by_signature = True, None, {}

    def complain(self, trouble: Obstacle) -> None:
        if trouble.cause not in (each.cause for each in self.troubles):
            self.troubles.append(trouble)
            self.report([trouble])

    def obstacles(self) -> list[Obstacle]:
        """What keeps calls from being replayed."""
        every = self.by_signature.values()
        stuck = [t for t in every if t.back_off.until or not any(tape.binding for tape in t)]
        return self.troubles + [obstacle for tapes in stuck for obstacle in tapes.obstacles]

    def bindings(self) -> list[Binding]:
        return [t.binding for tapes in self.by_signature.values() for t in tapes if t.binding]
