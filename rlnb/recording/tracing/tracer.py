"""Running a function once, and watching both its kernels and its Python."""

import cProfile
import gc
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from rlnb._internals.recording import COMPILED_CALL, PASSES_THROUGH, kernel_name
from rlnb.recording.guards.changes import Changes, check_storable
from rlnb.recording.guards.kinds import Entry, Origin, Probe
from rlnb.recording.guards.names import ANYONE, reader_of
from rlnb.recording.guards.reach import Reach
from rlnb.recording.obstacles import Line, Unrecordable, is_library
from rlnb.recording.program.handover import Handover, RecipeWriter, needs_gradients
from rlnb.recording.program.kernel import Stack, Step
from rlnb.recording.program.slots import Block, Memory, View, leaves
from rlnb.recording.signature import Arguments, is_plain, layout_of
from rlnb.recording.tape import Kernel
from rlnb.recording.tracing.direct_reads import DirectReads, WaryRecorder, check_c_call, left_out
from rlnb.recording.tracing.eager_calls import LiveCall, LiveSteps

aten = torch.ops.aten
_watching = threading.local()


def is_watching() -> bool:
    return getattr(_watching, "now", False)


class Watcher:
    """The call always runs to its end, just as it would unwatched.

    If a tape could not repeat it, `refusal` says why. Otherwise `program` holds its steps.
    """

    def __init__(self, function: Any, arguments: Arguments, live: LiveSteps, wrapper: type) -> None:
        self.function, self.arguments, self._live_steps = function, arguments, live
        self.refusal: Unrecordable | None = None
        self.program: list[Step | Handover] = []
        self.memory, self.reach = Memory(), Reach(wrapper)
        self.changes = Changes(self.reach)
        self.argument_views: list[View] = []
        self.kernels_seen = 0
        self._recipes = RecipeWriter(arguments, self.memory, self.reach.old)
        self._stored: dict[Entry, Any] = {}  # as of the last handover
        self._ever_stored: set[Entry] = set()
        self._shared_with_numpy: list[tuple[Tensor, Tensor, Line | None]] = []
        self._frames: list[FrameType] = []
        self._ignored: FrameType | None = None  # until it returns
        self._live: LiveCall | None = None
        self._is_busy = False  # with work of its own, which must not be recorded
        # A signal handler or a finalizer may start anywhere, and is no part of the function.
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        self._strangers = {getattr(handler, "__code__", None) for handler in handlers}

    def run(self) -> Any:
        layouts = list(map(layout_of, self.arguments.tensors))
        self._attempt(self._begin)
        with self._hooks():
            result = self.function(*self.arguments.args, **self.arguments.kwargs)
        self._attempt(self._end, result, layouts)
        return result

    def memory_of_results(self) -> dict[Block, torch.UntypedStorage]:
        """The memory that the call allocated for the tensors that it returned."""
        results = {self.memory.view_of(t).block: t for t in self._recipes.tensors()}
        return {b: tensor.untyped_storage() for b, tensor in results.items() if b.is_temporary}

    @contextmanager
    def _hooks(self) -> Iterator[None]:
        profiler = sys.getprofile()
        with ExitStack() as stack:
            if gc.isenabled():
                stack.callback(gc.enable)
                gc.disable()
            stack.enter_context(mock.patch.object(_watching, "now", True, create=True))
            # Or the mode below would turn attention layers away from the kernel that they use.
            stack.enter_context(mock.patch("torch.overrides.has_torch_function", lambda _: False))
            note_edits = partial(self._attempt, self.reach.note_edit_count)
            stack.enter_context(DirectReads(partial(self._attempt, self._note_read), note_edits))
            refuse = partial(self._attempt, _raise)
            stack.enter_context(WaryRecorder(partial(self._attempt, self._note_kernel), refuse))
            stack.callback(self._frames.clear)  # a frame holds every caller's variables
            try:
                sys.setprofile(self._on_event)
                yield
                if sys.getprofile() != self._on_event:
                    self.refusal = Unrecordable("It sets a profiler.", "Profile from outside it.")
            finally:
                sys.setprofile(None if isinstance(profiler, cProfile.Profile) else profiler)
                self._ignored = None
                if isinstance(profiler, cProfile.Profile):
                    profiler.enable()

    def _attempt(self, action: Callable[..., None], *args: Any) -> None:
        """Whatever goes wrong in the watching must not disturb the call."""
        if self.refusal or self._is_busy or self._live:
            return
        self._is_busy = True
        try:
            action(*args)
        except Unrecordable as refusal:
            self.refusal = Unrecordable(refusal.cause, refusal.cure, refusal.line or self._line())
        except Exception as error:
            cause = f"rlnb could not follow it ({type(error).__name__}: {error})."
            self.refusal = Unrecordable(cause, "Move that line out of it.", self._line())
        finally:
            self._is_busy = False

    def _begin(self) -> None:
        if any(map(needs_gradients, self.arguments.tensors)):
            raise Unrecordable(
                "An argument needs gradients, and a replay builds no autograd graph.",
                "Detach it: collect data under torch.no_grad().",
            )
        self.argument_views = list(map(self.memory.view_of, self.arguments.tensors))
        for read, name in ((np.random.get_state, "numpy.random"), (random.getstate, "random")):
            self.reach.random_sources.append(Probe.of_state(read, Origin(name, None)))
        name = getattr(self.function, "__name__", type(self.function).__name__)
        self.reach.follow(self.function, ANYONE, Origin(name, None))
        for each in self.arguments.objects:
            self.reach.follow(each, ANYONE, Origin(f"<{type(each).__name__}>", None))

    def _end(self, result: Any, layouts: list[Any]) -> None:
        if layouts != list(map(layout_of, self.arguments.tensors)):
            raise Unrecordable("It reshapes an argument in place.", "Make a view of it instead.")
        for tensor, copy, line in self._shared_with_numpy:
            if not torch.equal(tensor, copy):
                cause = "It changes memory that a tensor shares with a NumPy array."
                raise Unrecordable(cause, "Do that work with tensors alone.", line)
        handover = self._hand_over(None)
        handover.recipes = [*self._recipes.edits(), self._recipes.result(result)]
        self.facts, self.carried = self.changes.facts(self._ever_stored)

    def _hand_over(self, live: LiveCall | None) -> Handover:
        self._recipes.forget()
        self._stored = self.changes.now()
        self._ever_stored |= self._stored.keys()
        for entry, value in self._stored.items():
            check_storable(entry, value, is_final=live is None)
        stores = {entry: self._recipes.recipe(entry.place.get()) for entry in self._ever_stored}
        self.program.append(handover := Handover(stores, live))
        return handover

    # What the kernels do.

    def _note_kernel(self, kernel: Kernel) -> None:
        op, args, kwargs, result = kernel
        if op.namespace == "profiler":
            return
        self.kernels_seen += 1
        if kernel_name(op) == "lift_fresh":  # a tensor made from Python's numbers
            copy = self.memory.view_of(result, is_new=True), self.memory.constant(result)
            self._add(aten.copy_.default, copy, {}, copy[0])
            return
        for leaf in leaves((args, kwargs, result)):
            if not (isinstance(leaf, (Tensor, torch.Generator)) or is_plain(type(leaf))):
                cause = f"It gives {op} a {type(leaf).__name__}, which a tape cannot hold."
                raise Unrecordable(cause, "Move that call out of the function.")
        args, kwargs = self.memory.describe((args, kwargs))
        self._add(op, args, kwargs, self.memory.describe(result, is_new=True))

    def _note_read(self, tensor: Tensor) -> None:
        with torch.no_grad():
            pair = self.memory.view_of(tensor), self.memory.constant(tensor)
        self._add(aten.equal.default, pair, {}, True)

    def _add(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        step = Step(op, args, kwargs, result, None, (), torch.is_grad_enabled())
        if step.does_work:
            step.line, step.stack = self._line(), self._stack()
            self.program.append(step)

    def _line(self) -> Line | None:
        """The innermost line of the user's that is running."""
        frames = (f for f in reversed(self._frames) if not is_library(_module_of(f)))
        return next((Line(f.f_code.co_filename, f.f_lineno) for f in frames), None)

    def _stack(self) -> Stack:
        return tuple((_module_of(frame), frame.f_code) for frame in self._frames)

    # What the Python does.

    def _on_event(self, frame: FrameType, event: str, value: Any) -> None:
        if self._ignored is not None:
            if frame is self._ignored and event == "return":
                self._ignored, live, self._live = None, self._live, None
                if live:
                    self._attempt(self._after_live_call, live, value)
            elif self._live and event == "call" and not is_library(_module_of(frame)):
                self._live.runs_user_code = True
        elif event == "call":
            self._attempt(self._on_call, frame)
        elif self._frames and frame is self._frames[-1]:
            if event == "return":
                self._attempt(self._on_return, frame, value)
            elif event == "c_call":
                self._attempt(self._on_c_call, frame, value)

    def _on_call(self, frame: FrameType) -> None:
        module, code = _module_of(frame), frame.f_code
        if code in self._strangers or code.co_name == "__del__" or _is_the_watchers(module, code):
            self._ignored = frame
            return
        if (module, code.co_name) == COMPILED_CALL:
            raise Unrecordable(
                "It calls code from torch.compile, whose kernels cannot be recorded.",
                "Leave torch.compile out, and use rlnb.capture(..., compile=True).",
            )
        if module == "torch.random" and code.co_name in ("manual_seed", "seed"):
            raise left_out(f"torch.{code.co_name}")
        if module.startswith((*PASSES_THROUGH, "rlnb.recording")):
            return
        live = self._live_steps.starting_in(frame)
        if live is None or isinstance(live.owner, torch.optim.Optimizer):  # for its hooks
            self._follow(frame)
        if live:
            self._hand_over(live)
            self._live, self._ignored = live, frame
        else:
            self._frames.append(frame)

    def _follow(self, frame: FrameType) -> None:
        module = _module_of(frame)
        reader = reader_of(frame.f_code, module)
        self.reach.follow_all(frame.f_locals.values(), reader)
        if module.partition(".")[0] not in sys.stdlib_module_names:
            self.reach.follow_globals(frame.f_globals, reader)

    def _on_return(self, frame: FrameType, value: Any) -> None:
        if not is_library(_module_of(frame)):
            self._follow(frame)  # its variables may have come to hold more since it started
        self._frames.pop()
        if self._frames:
            caller = self._frames[-1]
            self.reach.follow(value, reader_of(caller.f_code, _module_of(caller)))

    def _on_c_call(self, frame: FrameType, function: Any) -> None:
        owner = getattr(function, "__self__", None)
        if isinstance(owner, Tensor) and function.__name__ in ("tolist", "numpy"):
            self._note_read(owner)
            if function.__name__ == "numpy":
                self._shared_with_numpy.append((owner, owner.clone(), self._line()))
        else:
            check_c_call(function, by_library=is_library(_module_of(frame)))

    def _after_live_call(self, call: LiveCall, result: Any) -> None:
        if result is not None:
            raise Unrecordable(f"{call} returns a value.", "Call it outside the function.")
        self.changes.after_live_call(call, self._stored)


def _raise(refusal: Unrecordable) -> None:
    raise refusal


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_the_watchers(module: str, code: CodeType) -> bool:
    is_a_hook = code.co_name in ("__torch_dispatch__", "_attempt")
    return (
        module.startswith("rlnb.recording") if is_a_hook else module.startswith("rlnb.lab.profiler")
    )
