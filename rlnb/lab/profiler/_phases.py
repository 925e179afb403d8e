"""From a call stack to the phase of the training loop that it belongs to."""

from types import CodeType, FrameType
from typing import NamedTuple

from rlnb.lab.profiler._roles import Role, role_of
from rlnb.lab.profiler._techniques import CONVERTED, technique_of

PHASES = (
    "env",
    "wrapper",
    "policy",
    "collection",
    "replay buffer",
    "loss layers",
    "loss overhead",
    "backward",
    "optimizer",
    "target update",
    "other",
)

_ACTING = {Role.ENV: "env", Role.WRAPPER: "wrapper", Role.STEPPING: "stepping"}
_LEARNING = {Role.LOSS: "loss", Role.BACKWARD: "backward", Role.OPTIMIZER: "optimizer"}
_STORING = {Role.BUFFER: "replay buffer"}
_POLICY = dict.fromkeys([Role.KEYED_MODULE, Role.LAYER, Role.USER], "policy")

# The phase that a call starts, given the phase of its caller. Every other call stays in the
# caller's phase: a transform inside a replay buffer is the buffer's, a network inside a loss the
# loss's.
_NEXT = {
    "other": _ACTING
    | _LEARNING
    | _STORING
    | {Role.COLLECTION: "collection", Role.TARGET: "target update", Role.KEYED_MODULE: "policy"},
    "collection": _ACTING | _STORING,
    "stepping": _ACTING | _STORING | _POLICY,
    "wrapper": _ACTING | _STORING,
    "optimizer": _LEARNING,  # it may be given a closure
    "loss": {Role.BACKWARD: "backward"},
}
_NOT_LAYERS = (Role.KEYED_MODULE, Role.BOOKKEEPING, Role.LOSS)


class Sample(NamedTuple):
    """What the loop was doing at one moment."""

    phase: str
    in_layer: bool = False
    technique: str | None = None  # the one that would replace this work
    line: tuple[str, int] | None = None  # where the user's code asked for that work
    converted: bool = False  # that line already runs an rlnb loss
    remote: bool = False
    span: str | None = None


class StackReader:
    """Reads the part of a stack that lies inside the frame `outermost`."""

    def __init__(self, outermost: FrameType | None) -> None:
        self._outermost = outermost
        # Hashing a code object is slow. Each entry holds its code, so that the id stays unique.
        self._known: dict[int, tuple[Role, str | None, CodeType]] = {}
        if outermost is not None:
            self._known[id(outermost.f_code)] = Role.USER, None, outermost.f_code

    def read(self, innermost: FrameType | None, span: str | None) -> Sample:
        phase, moves = "other", _NEXT["other"]
        technique = caller = None
        in_layer = converted = remote = False
        for frame in self._outermost_first(innermost):
            role, replaces, _ = self._known.get(id(frame.f_code)) or self._learn(frame)
            if replaces and technique is None:
                technique = replaces
            if role is Role.LIBRARY:
                continue
            if role in moves:
                phase = moves[role]
                moves = _NEXT.get(phase, {})
            if role is Role.USER and technique is None:
                caller = frame
            in_layer = role is Role.LAYER or (in_layer and role not in _NOT_LAYERS)
            converted = converted or replaces == CONVERTED
            remote = remote or role is Role.PROCESSES
        if phase == "loss":
            phase = "loss layers" if in_layer else "loss overhead"
        elif phase == "stepping":
            phase = "collection"
        line = (caller.f_code.co_filename, caller.f_lineno) if technique and caller else None
        return Sample(phase, in_layer, technique, line, converted, remote, span)

    def _outermost_first(self, frame: FrameType | None) -> list[FrameType]:
        # Python looks for signals on entering a function, so that time was spent by its caller.
        if frame and frame is not self._outermost and frame.f_lineno == frame.f_code.co_firstlineno:
            frame = frame.f_back
        frames = []
        while frame is not None:
            frames.append(frame)
            frame = None if frame is self._outermost else frame.f_back
        return frames[::-1]

    def _learn(self, frame: FrameType) -> tuple[Role, str | None, CodeType]:
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        known = role_of(module, code), technique_of(f"{module}:{code.co_name}"), code
        self._known[id(code)] = known
        return known
