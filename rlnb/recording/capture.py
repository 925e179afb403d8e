"""`capture`: a function that keeps a cache of its own tapes."""

import sys
import threading
import warnings
from collections.abc import Callable
from functools import update_wrapper
from types import MethodType
from typing import Any

import torch

from rlnb._internals.recording import under_transform
from rlnb.explaining import Explanation, Reason, explain
from rlnb.recording.cache import Cache
from rlnb.recording.obstacles import Obstacle, first_line
from rlnb.recording.passes.inductor import require_compiler
from rlnb.recording.signature import Arguments
from rlnb.recording.switch import let_autoreload_find, why_replay_is_off
from rlnb.recording.tracing.frames import is_tracing, would_disturb_a_profiler


class CaptureWarning(UserWarning):
    """A captured function runs eagerly, and so is no faster than before."""


class Captured:
    """A function that replays its own kernels. `rlnb.capture` makes one.

    Attributes:
        function: The function itself.
        counts: How many calls were "replayed", "recorded" and run "eager".
    """

    def __init__(self, function: Any, *, compile: bool = False, warn: bool = True) -> None:
        update_wrapper(self, function, updated=())
        self.function, self.compile, self.warn = function, compile, warn
        self.cache = Cache(function, name_of(function), compile)
        self.cache.report = Warner(function) if warn else self.cache.report
        self.counts = self.cache.counts
        self._lock = threading.Lock()
        let_autoreload_find(function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Inside another recording, a trace or a call of its own, it is part of that.
        if (
            torch.compiler.is_compiling()
            or is_tracing()
            or under_transform()
            or self._lock.locked()
        ):
            return self.function(*args, **kwargs)
        with self._lock:
            return self.cache.call(Arguments(args, kwargs))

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
        return f"capture({self.cache.name})"


def _blank() -> Captured:
    return object.__new__(Captured)


def name_of(function: Any) -> str:
    function = getattr(function, "func", function)  # it may be a partial
    return getattr(function, "__name__", type(function).__name__)


def reasons_for(obstacles: list[Obstacle], function: Any) -> list[Reason]:
    """One for each line, and a second if a value is read there too."""
    reasons: dict[Any, Reason] = {}
    for each in obstacles:
        key = (each.line[:2], each.cause.startswith("Python reads")) if each.line else each.cause
        reasons.setdefault(key, each.reason(first_line(function)))
    return list(reasons.values())


class Warner:
    """Warns of the first obstacles that it is told of, and of a stale tape in any case."""

    def __init__(self, function: Any) -> None:
        self._function, self._has_warned = function, False

    def __call__(self, obstacles: list[Obstacle]) -> None:
        if obstacles and (not self._has_warned or "stale" in obstacles[0].cause):
            self._has_warned, function = True, self._function
            reasons = "\n".join(reasons_for(obstacles, function))
            text = f"rlnb.capture cannot speed up {name_of(function)} as asked. {reasons}"
            file, number, _ = obstacles[0].line or first_line(function)
            warnings.warn_explicit(text, CaptureWarning, file, number)


def explain_cache(cache: Cache) -> Explanation:
    reasons, bindings = reasons_for(cache.obstacles(), cache.function), cache.bindings()
    where = str(first_line(cache.function))
    if off := why_replay_is_off():
        reasons.insert(0, Reason(where, off))
    is_fast = bool(bindings) and not reasons
    if not reasons and not (bindings and cache.counts["replayed"]):
        cause, cure = "It has not been recorded yet.", "Call it twice with arguments of one shape."
        if bindings:
            cause, cure = "It is recorded, and has not been replayed yet.", "Call it once more."
        elif would_disturb_a_profiler():
            cause, cure = "Nothing is recorded under this profiler.", "Call it twice beforehand."
        elif len(cache.by_signature) > 2:
            cause = f"Each of its {cache.calls} calls had another signature."
            cure = "Pass tensors of one shape, and no number or object that changes."
        reasons.append(Reason(where, cause, cure))
    facts = {name: cache.counts[name] for name in ("recorded", "replayed", "eager")}
    facts |= {"tapes": len(bindings), "bytes held": sum(b.executable.nbytes for b in bindings)}
    but = "nothing has been replayed yet" if is_fast and reasons else ""
    return Explanation(cache.name, is_fast, tuple(reasons), facts, but)


@explain.register(Captured)
def _explain(captured: Captured, *example: Any) -> Explanation:
    return explain_cache(captured.cache)


@explain.register(MethodType)
def _explain_method(method: MethodType, *example: Any) -> Explanation:
    return explain(method.__func__, *example)


def capture(function: Callable[..., Any] | None = None, *, compile: bool = False) -> Any:
    """Record the kernels that `function` calls, and from then on call just those.

    The result is called as `function` was, and has the same effects: on a CPU, bit for bit. What
    cannot be replayed runs eagerly, with one `CaptureWarning`. `rlnb.explain` says which, and why.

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
