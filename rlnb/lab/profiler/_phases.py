"""From a call stack to the phase of the training loop that it belongs to."""

from collections.abc import Sequence
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from tensordict import is_tensor_collection

from rlnb.lab.profiler._edits import Namespace, Place
from rlnb.lab.profiler._roles import Role, role_of
from rlnb.lab.profiler._techniques import CAPTURED, SEALED, technique_of
from rlnb.recording import recorded_stack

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
_KERNEL_DEPTH = 3  # A replay calls a kernel directly, or through a small function.
_MOST_CALLS = 200  # Each keeps an object alive until the profile ends.

Known = tuple[Role, str | None, CodeType]  # a function's role, and the technique that replaces it


class Sample(NamedTuple):
    """What the loop was doing at one moment."""

    phase: str
    in_layer: bool = False
    technique: str | None = None  # the one that would replace this work, or a mark
    line: Place | None = None  # where the user's code asked for this work
    call: int = 0  # the call that the technique would replace, as a key of `StackReader.calls`
    captured: int = 0  # likewise, the call of a captured function
    functions: tuple[Place, ...] = ()  # the user's functions that led here, outermost first
    remote: bool = False
    span: str | None = None


class Call(NamedTuple):
    """One function of a library, at work on one object: its first argument."""

    subject: Any
    arguments: dict[str, Any]


class StackReader:
    """Reads the part of a stack that lies inside the frame `outermost`."""

    def __init__(self, outermost: FrameType | None) -> None:
        self._outermost = outermost
        self.calls: dict[int, Call] = {}
        self.namespaces: dict[str, Namespace] = {}  # the globals of the user's files
        # Hashing a code object is slow. Each entry holds its code, so that the id stays unique.
        self._known: dict[int, Known] = {}
        if outermost is not None:
            self._known[id(outermost.f_code)] = Role.USER, None, outermost.f_code
            self.namespaces[outermost.f_code.co_filename] = outermost.f_globals

    def read(self, innermost: FrameType | None, span: str | None) -> Sample:
        frames = self._outermost_first(innermost)
        roles = [self._identify(frame)[0] for frame in frames]
        # A replayed kernel belongs to the phase in which it was recorded.
        roles += [self._learn(module, code)[0] for module, code in self._recorded(frames)]
        phase, in_layer = "other", False
        for role in roles:
            phase = _NEXT.get(phase, {}).get(role, phase)
            in_layer = role is Role.LAYER or (in_layer and role not in _NOT_LAYERS)
        if phase == "loss":
            phase = "loss layers" if in_layer else "loss overhead"
        elif phase == "stepping":
            phase = "collection"
        sample = Sample(phase, in_layer, remote=Role.PROCESSES in roles, span=span)
        return self._with_causes(sample, frames)

    def _with_causes(self, sample: Sample, frames: list[FrameType]) -> Sample:
        """Add what advice needs: the user's code that led here, and the first library call."""
        technique = line = None
        call = captured = 0
        functions = []
        for frame in frames:
            role, replaces, code = self._identify(frame)
            if replaces == CAPTURED:
                captured = self._remember(frame)
            elif replaces:
                technique, call = replaces, 0 if replaces == SEALED else self._remember(frame)
                break
            elif role is Role.USER:
                line = code.co_filename, frame.f_lineno
                if frame is not self._outermost:
                    functions.append((code.co_filename, code.co_firstlineno))
        if sample.phase == "other" and technique is None:
            line = None  # No advice will point at it, and each line would be a sample to keep.
        return sample._replace(
            technique=technique, line=line, call=call, captured=captured, functions=(*functions,)
        )

    def _recorded(self, frames: list[FrameType]) -> Sequence[tuple[str, CodeType]]:
        return next(filter(None, map(recorded_stack, frames[-_KERNEL_DEPTH:])), ())

    def _remember(self, frame: FrameType) -> int:
        """Keep the arguments of a library's call. A user's frame is never looked into."""
        code, values = frame.f_code, frame.f_locals
        arguments = {name: values.get(name) for name in code.co_varnames[: code.co_argcount]}
        subject = next(iter(arguments.values()), None)
        # The first argument of `step_mdp` is new at each call, and says nothing.
        if is_tensor_collection(subject) or isinstance(subject, FunctionType):
            subject, arguments = None, {}
        key = hash((id(code), id(subject)))
        if len(self.calls) < _MOST_CALLS:
            self.calls.setdefault(key, Call(subject, arguments))
        return key if key in self.calls else 0

    def _outermost_first(self, frame: FrameType | None) -> list[FrameType]:
        # Python looks for signals on entering a function, so that time was spent by its caller.
        if frame and frame is not self._outermost and frame.f_lineno == frame.f_code.co_firstlineno:
            frame = frame.f_back
        frames = []
        while frame is not None:
            frames.append(frame)
            frame = None if frame is self._outermost else frame.f_back
        return frames[::-1]

    def _identify(self, frame: FrameType) -> Known:
        if known := self._known.get(id(frame.f_code)):
            return known
        known = self._learn(str(frame.f_globals.get("__name__")), frame.f_code)
        if known[0] is Role.USER:
            self.namespaces[frame.f_code.co_filename] = frame.f_globals
        return known

    def _learn(self, module: str, code: CodeType) -> Known:
        if id(code) not in self._known:
            technique = technique_of(f"{module}:{code.co_name}")
            self._known[id(code)] = role_of(module, code), technique, code
        return self._known[id(code)]
