"""`capture`: deciding at each call whether to run the function, to record it or to replay it."""

import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import update_wrapper
from textwrap import shorten
from types import MethodType
from typing import Any

import torch

from rlnb._internals.recording import under_transform
from rlnb.explaining import Explanation, Reason, explain
from rlnb.recording.guards.kinds import Absent, Origin
from rlnb.recording.obstacles import Line, Unrecordable, first_line
from rlnb.recording.passes.inductor import compiled, require_compiler
from rlnb.recording.runtime.executable import Tape, Undone
from rlnb.recording.signature import Arguments
from rlnb.recording.tracing.eager_calls import LiveSteps
from rlnb.recording.tracing.recording import Recording, first_difference
from rlnb.recording.tracing.tracer import Watcher, is_watching

MOST_TAPES = 16
_MOST_FORMS = 256  # that are remembered while they have no tape
_IDLE_CALLS = 2000  # after which a tape may give way to a new one
_REPLAYS_TO_REPAY = 32  # one recording
_MOST_DEBT = 5  # recordings that have not been repaid
_FIRST_REST = 200  # calls; each further rest is twice as long
_FIRST_AUDIT, _AUDIT_INTERVAL = 500, 10_000  # replays of one tape


class CaptureWarning(UserWarning):
    """A captured function runs as it is, and so is no faster than before."""


@dataclass(eq=False)
class _Kept:
    tape: Tape
    last_used: int
    replays: int = 0
    is_compiled: bool = False


@dataclass(eq=False)
class _Form:
    """The tapes for arguments of one form: more than one if the function has branches."""

    tapes: list[_Kept] = field(default_factory=list)
    debt: float = 0
    rests: int = 0
    resting_until: int = 0
    problem: Unrecordable | None = None  # why the last call that was not replayed was not


class Captured:
    """A function that replays its own kernels. `rlnb.capture` makes one.

    Attributes:
        function: The function itself.
        counts: How many calls were "replayed", "recorded" and run "as it is".
    """

    def __init__(self, function: Any, *, compile: bool = False, warn: bool = True) -> None:
        update_wrapper(self, function, updated=())
        self.function, self.compile, self.warn = function, compile, warn
        self.counts: Counter[str] = Counter()
        self._calls = 0
        self._forms: dict[Any, _Form] = {}
        self._live_steps = LiveSteps()
        self._lock = threading.Lock()
        self._trouble: Unrecordable | None = None  # with the function as a whole
        self._is_unsound = self._has_warned = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(args, kwargs)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], edited: bool = True) -> Any:
        """Pass `edited=False` to skip the guards, if no other code has run since the last call."""
        # Inside another recording, a trace or a call of its own, it is part of that.
        if torch.compiler.is_compiling() or is_watching() or under_transform():
            return self.function(*args, **kwargs)
        if self._lock.locked():
            return self.function(*args, **kwargs)
        with self._lock:
            self._calls += 1
            arguments = Arguments(args, kwargs)
            form = self._forms.get(arguments.form)
            if form is None:
                self._remember(arguments.form)  # its first call fills caches, and is no model
            elif not self._is_unsound:
                for kept in form.tapes:
                    inputs = self._inputs(kept, form, arguments, edited)
                    if inputs is None:
                        continue
                    if kept.replays % _AUDIT_INTERVAL == _FIRST_AUDIT:
                        return self._audit(kept, arguments)
                    if self.compile and kept.replays and not kept.is_compiled:
                        self._compile(kept, arguments)
                    try:
                        result = kept.tape.replay(inputs, arguments.containers)
                    except Undone as undone:
                        form.problem = _reads_a_value(undone)
                        continue
                    self._note_replay(kept, form)
                    return result
                if self._may_record(form):
                    return self._record(form, arguments)
            self.counts["as it is"] += 1
            return self.function(*args, **kwargs)

    def _inputs(self, kept: _Kept, form: _Form, arguments: Arguments, edited: bool) -> Any:
        """The tensors to replay `kept` on, or None if it does not fit this call."""
        was_just_checked = not edited and kept.last_used == self._calls - 1 and kept.replays
        broken = None if was_just_checked else kept.tape.guards.broken()
        inputs = broken.origin if broken else kept.tape.inputs_of(arguments)
        if not isinstance(inputs, Origin):
            return inputs
        added = f".{min(map(str, broken.added()))}" if isinstance(broken, Absent) else ""
        form.problem = Unrecordable(
            f"`{inputs.name}{added}` keeps changing, and each change needs a new recording.",
            "Keep the value in a tensor: pass it as an argument, or change it in place.",
            inputs.line,
        )
        return None

    def _note_replay(self, kept: _Kept, form: _Form) -> None:
        self.counts["replayed"] += 1
        kept.replays, kept.last_used = kept.replays + 1, self._calls
        if form.debt:
            form.debt = max(0, form.debt - 1 / _REPLAYS_TO_REPAY)
            form.resting_until = form.resting_until if form.debt >= _MOST_DEBT - 1 else 0

    def _remember(self, key: Any) -> None:
        if len(self._forms) >= _MOST_FORMS:
            self._forms = {key: form for key, form in self._forms.items() if form.tapes}
            self._complain(_TOO_MANY_FORMS)
        self._forms[key] = _Form()

    def _may_record(self, form: _Form) -> bool:
        """Recording is slow, so a function that gains nothing by it is left alone for a while."""
        if self._calls < form.resting_until:
            return False
        if form.debt > _MOST_DEBT - 1:
            form.tapes = [kept for kept in form.tapes if kept.replays >= _REPLAYS_TO_REPAY]
            if not form.resting_until:
                form.resting_until = self._calls + (_FIRST_REST << form.rests)
                form.rests += 1
                self._warn(form.problem)
                return False
            form.debt = _MOST_DEBT - 2  # two more tries: one to record, one to find it stale
        form.resting_until = 0
        return self._make_room(form)

    def _make_room(self, form: _Form) -> bool:
        everywhere = [(kept, each) for each in self._forms.values() for kept in each.tapes]
        if len(everywhere) < MOST_TAPES:
            return True
        spare = [
            (kept, each)
            for kept, each in everywhere
            if each is form or self._calls - kept.last_used > _IDLE_CALLS
        ]
        if spare:
            kept, each = min(spare, key=lambda pair: pair[0].last_used)
            each.tapes.remove(kept)
        else:
            self._complain(_TOO_MANY_FORMS)
        return bool(spare)

    def _record(self, form: _Form, arguments: Arguments) -> Any:
        self.counts["recorded"] += 1
        form.debt += 1
        watcher = Watcher(self.function, arguments, self._live_steps, Captured)
        result = watcher.run()
        try:
            recording = Recording(watcher)
            tape = Tape(recording, len(arguments.containers), recording.program)
            form.tapes.insert(0, _Kept(tape, self._calls))
        except Unrecordable as refusal:
            form.problem = refusal.with_traceback(None)
            form.debt += 1  # a second refusal or a third is enough
        return result

    def _audit(self, kept: _Kept, arguments: Arguments) -> Any:
        """The last defence: run the function, and see that it still does what the tape does."""
        self.counts["recorded"] += 1
        kept.replays += 1
        watcher = Watcher(self.function, arguments, self._live_steps, Captured)
        result = watcher.run()
        try:
            difference = first_difference(kept.tape.recording, Recording(watcher))
        except Unrecordable:
            return result  # it may have taken another branch, which no tape holds
        if difference:
            self._is_unsound, self._has_warned, self._forms = True, False, {}
            self._complain(_differs_from_its_tape(*difference))
        return result

    def _compile(self, kept: _Kept, arguments: Arguments) -> None:
        recording, kept.is_compiled = kept.tape.recording, True
        try:
            kept.tape = Tape(recording, len(arguments.containers), compiled(recording, self._name))
        except Exception as error:
            cause = f"Inductor failed on its tape ({shorten(repr(error), 200)})."
            self._trouble = Unrecordable(cause, "It replays uncompiled; leave compile out.")
            self._warn(self._trouble, "does not compile {}")

    def _complain(self, trouble: Unrecordable) -> None:
        self._trouble = trouble
        self._warn(trouble)

    def _warn(self, problem: Unrecordable | None, outcome: str = "runs {} as it is") -> None:
        if problem and self.warn and not self._has_warned:
            self._has_warned = True
            line = problem.line or first_line(self.function)
            text = f"rlnb.capture {outcome.format(self._name)}. {problem.reason(line)}"
            warnings.warn_explicit(text, CaptureWarning, *line)

    @property
    def _name(self) -> str:
        function = getattr(self.function, "func", self.function)  # it may be a partial
        return getattr(function, "__name__", type(function).__name__)

    def _explanation(self) -> Explanation:
        forms = self._forms.values()
        tapes = [kept.tape for form in forms for kept in form.tapes]
        stuck = [form for form in forms if form.resting_until or not form.tapes]
        problems = [each for each in (self._trouble, *(form.problem for form in stuck)) if each]
        reasons = tuple(dict.fromkeys(each.reason(first_line(self.function)) for each in problems))
        if not tapes and not reasons:
            cure = "Call it twice with arguments of one shape."
            reasons = (
                Reason(str(first_line(self.function)), "It has not been recorded yet.", cure),
            )
        facts = {name: self.counts[name] for name in ("recorded", "replayed", "as it is")}
        facts |= {"tapes": len(tapes), "bytes held": sum(tape.nbytes for tape in tapes)}
        return Explanation(self._name, not reasons, reasons, facts)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        """A copy has no tapes, since they point at this one's tensors. It records its own."""
        found: Any = sys.modules.get(self.__module__)
        for name in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, name, None)
        if found is self:  # it has taken the function's name, and so is found by that name
            return self.__qualname__
        return _blank, (), (self.function, self.compile, self.warn)

    def __setstate__(self, state: tuple[Any, bool, bool]) -> None:
        function, compile, warn = state
        self.__init__(function, compile=compile, warn=warn)  # type: ignore[misc]

    def __repr__(self) -> str:
        return f"capture({self._name})"


def _blank() -> Captured:
    return object.__new__(Captured)


@explain.register(Captured)
def _explain(captured: Captured, *example: Any) -> Explanation:
    return captured._explanation()  # noqa: SLF001


@explain.register(MethodType)
def _explain_method(method: MethodType, *example: Any) -> Explanation:
    return explain(method.__func__, *example)


_TOO_MANY_FORMS = Unrecordable(
    f"Its arguments come in more forms than the {MOST_TAPES} that get a tape. Each shape, and each "
    "value of a Python number, is a form.",
    "Pass a number that changes as a tensor, and pad batches to a few sizes.",
)


def _reads_a_value(undone: Undone) -> Unrecordable:
    if undone.step is None:
        return Unrecordable("A kernel keeps raising an error.", "Mend that error first.")
    return Unrecordable(
        "Python reads a tensor's value here, or a shape that depends on one, which keeps changing.",
        "Return the tensor and read it outside the function, or choose with torch.where.",
        undone.step.line,
    )


def _differs_from_its_tape(line: Line | None) -> Unrecordable:
    return Unrecordable(
        "It no longer does what was recorded, for a reason that no guard can see, so the replays "
        "since the last such comparison may have been stale.",
        "Pass what changes as an argument.",
        line,
    )


def capture(function: Callable[..., Any] | None = None, *, compile: bool = False) -> Any:
    """Record the kernels that `function` calls, and from then on call just those.

    The result is called as `function` was, and has the same effects: on a CPU, bit for bit. What
    cannot be replayed runs as it is, with one `CaptureWarning`. `rlnb.explain` says which, and why.

    Args:
        function: Usually a whole update: the loss, `backward`, and the optimizer's and the
            target's steps. Leave it out to make a decorator with options.
        compile: Whether to have Inductor fuse the kernels, which takes up to a minute and a C++
            compiler. Results then agree to rounding.
    """
    if not isinstance(compile, bool):
        raise TypeError(f"compile must be True or False; got {compile!r}.")
    if function is None:
        return lambda function: capture(function, compile=compile)
    if not callable(function):
        raise TypeError(
            f"capture takes a function; got {type(function).__name__}. "
            "Write capture(update), not capture(update(batch))."
        )
    if compile:
        require_compiler()
    return Captured(function.function if type(function) is Captured else function, compile=compile)
