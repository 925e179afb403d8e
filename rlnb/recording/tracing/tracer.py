"""Running a function once, and noting both its kernels and its Python."""

import pickle
import random
import signal
import sys
from _multiprocessing import SemLock
from collections.abc import Callable
from inspect import CO_GENERATOR
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlnb._internals.recording import (
    COMPILED_CALL,
    PASSES_THROUGH,
    kernel_name,
    torch_modes,
    without_dispatch_modes,
    without_function_modes,
)
from rlnb.recording.guards import allow_list
from rlnb.recording.guards.changes import Changes
from rlnb.recording.guards.kinds import MISSING, Entry, Origin, Probe, same
from rlnb.recording.guards.library_code import LibraryCode, Names
from rlnb.recording.guards.reach import Reach
from rlnb.recording.guards.user_code import UserCode
from rlnb.recording.obstacles import Line, Obstacle, is_library
from rlnb.recording.program.handover import Handover
from rlnb.recording.program.kernel import Kernel
from rlnb.recording.program.slots import View
from rlnb.recording.signature import Arguments, is_plain, layout_of
from rlnb.recording.tape import KernelTracer
from rlnb.recording.tracing.arrays import Arrays
from rlnb.recording.tracing.bytecode import handles_errors, reads_by_offset
from rlnb.recording.tracing.direct_reads import DirectReads
from rlnb.recording.tracing.eager_calls import STEPPERS, EagerCall, EagerCalls
from rlnb.recording.tracing.frames import line_in, listening, module_of
from rlnb.recording.tracing.kernels import KernelLog
from rlnb.recording.tracing.recipes import (
    RecipeWriter,
    given_by,
    needs_gradients,
    snapshot,
    tensor_attribute,
)

aten = torch.ops.aten
_OWN_CODE = ("rlnb.recording.tracing", "rlnb.recording.tape", "rlnb.lab.profiler")
_REFUSED = {
    COMPILED_CALL: Obstacle(
        "It calls code from torch.compile, whose kernels cannot be recorded.",
        "Leave torch.compile out, and use rlnb.capture(..., compile=True).",
    ),
    ("torch.random", "manual_seed"): allow_list.left_out("torch.manual_seed"),
    ("torch.random", "seed"): allow_list.left_out("torch.seed"),
    ("logging", "_log"): allow_list.left_out("logging"),
}


class Tracer:
    """The call always runs to its end, just as it would untraced. What it did is in `steps`."""

    def __init__(self, arguments: Arguments, eager_calls: EagerCalls, reach: Reach) -> None:
        self.arguments, self._eager_calls, self.reach = arguments, eager_calls, reach
        self.steps: list[Kernel | Handover] = []
        self.obstacles: list[Obstacle] = []
        self.errors: list[Obstacle] = []  # of the tracer itself, which may follow from an obstacle
        self.catches_errors, self._modes = False, torch_modes()
        self.locks: dict[Any, None] = {}  # between processes, which a replay must hold too
        self.stored: dict[Entry, Any] = {}  # each place that the call changes, as last handed over
        self.log, self.changes, self.library = KernelLog(), Changes(reach), LibraryCode(reach)
        self._arrays = Arrays(arguments, self.log)
        self._user = UserCode(reach, self._line, self._arrays)
        self._reads = DirectReads(lambda *what: self._attempt(self._note_read, *what))
        self._kernels: list[tuple[Any, ...]] = []  # which have run, and are not yet in `steps`
        self._frames: list[FrameType] = []
        self._names: dict[FrameType, Names] = {}  # of the libraries' frames
        self._ignored: FrameType | None = None  # until it returns
        self._call: EagerCall | None = None  # which that frame belongs to
        self._with_reads_on: list[FrameType] = []
        # A signal handler may start anywhere, and is no part of the function.
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        self._strangers = {getattr(handler, "__code__", None) for handler in handlers}

    def run(self, function: Any) -> Any:
        arguments = self.arguments
        before = [*map(layout_of, arguments.tensors)], [*map(snapshot, arguments.containers)]
        self._attempt(self._begin, function)
        try:
            with self._reads, _WaryTracer(self._kernels), listening(self._on_event, self._on_step):
                result = function(*arguments.args, **arguments.kwargs)
                if sys.getprofile() != self._on_event or not hasattr(sys.gettrace(), "__code__"):
                    self._refuse(
                        Obstacle("It starts a profiler or a debugger.", "Do that outside.")
                    )
                self._ignored = sys._getframe()  # noqa: SLF001
                self._attempt(self._user.check_origins, set(map(id, arguments.containers)))
        finally:
            self._frames.clear()  # a frame holds every caller's variables
            self._names.clear()
            self._ignored = self._call = None
        self._attempt(self._end, result, *before)
        return result

    def _attempt(self, action: Callable[..., Any], *args: Any) -> None:
        """Whatever goes wrong in the tracing must not disturb the call."""
        if self._call:
            return
        try:
            with without_function_modes(), without_dispatch_modes():
                action(*args)
        except Obstacle as obstacle:
            self._refuse(obstacle)
        except Exception as error:
            cause = f"rlnb could not follow it ({type(error).__name__}: {error})."
            self.errors.append(Obstacle(cause, "Move that line out of it.", self._line()))

    def _refuse(self, obstacle: Obstacle) -> None:
        self.obstacles.append(
            Obstacle(obstacle.cause, obstacle.cure, obstacle.line or self._line())
        )

    def _line(self) -> Line | None:
        return line_in(self._frames)

    def _begin(self, function: Any) -> None:
        for read, name in ((np.random.get_state, "numpy.random"), (random.getstate, "random")):
            state = lambda read=read: pickle.dumps(read())  # noqa: E731
            self.reach.random_sources.append(Probe(state, state(), Origin(name)))
        self.reach.classes_of(Tensor)
        self.library.start_from(function, Origin(getattr(function, "__name__", "self")))
        for each in self.arguments.objects:
            self.library.start_from(each, Origin(f"<{type(each).__name__}>"))
        if isinstance(function, allow_list.C_FUNCTIONS):
            allow_list.check_c_function(function, by_library=False)
        if any(map(needs_gradients, self.arguments.tensors)):
            raise Obstacle(
                "An argument needs gradients, and a replay builds no autograd graph.",
                "Detach it: collect data under torch.no_grad().",
            )

    def _end(self, result: Any, layouts: list[Any], snapshots: list[Any]) -> None:
        for tensor, line in (*self._arrays.read_by_numpy(), *self._arrays.shared):
            self._check_values(tensor, line)
        self._hand_over(None, result, snapshots)
        if layouts != list(map(layout_of, self.arguments.tensors)):
            raise Obstacle("It reshapes an argument in place.", "Make a view of it instead.")
        if any(map(vars, self.arguments.tensors)):
            raise tensor_attribute()
        self._arrays.check(self.steps, self.reach)

    def _hand_over(self, call: EagerCall | None, result: Any = None, snapshots: Any = ()) -> None:
        log, old = self.log, self.reach.old
        writer = RecipeWriter(given_by(self.arguments), log, old)
        written = set[int]()
        for step in self.steps:
            written = set() if isinstance(step, Handover) else written | step.writes
        stores, lent = [], []
        for entry in {**self.stored, **self.changes.now()}:
            value, last = entry.place.get(), self.stored.get(entry, entry.value)
            self.stored[entry] = value
            try:
                self.changes.check_storable(entry, value, is_final=call is None)
                is_fixed = is_plain(type(value)) or value is MISSING or id(value) in old
                view = log.view_of(value) if type(value) is Tensor and not is_fixed else None
                if not (same(last, value) and (is_fixed or (view and view.slot not in written))):
                    stores.append((log.ref(entry.place), writer.write(value)))
                lent += [(log.ref(entry.place), view)] if view and call else []
            except Obstacle as obstacle:
                self._refuse(Obstacle(obstacle.cause, obstacle.cure, entry.origin.line))
        for container, before in zip(self.arguments.containers, snapshots, strict=False):
            writer.write_edit(container, before)
        writer.is_result = True
        position = None if result is None else writer.write(result)
        calls = (log.ref(call),) if call else ()
        self.steps.append(Handover((*writer.recipes,), (*stores,), calls, (*lent,), position))

    # What the kernels do.

    def _note_kernel(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if isinstance(result, Exception):
            raise Obstacle(f"It catches an error of {op}.", "Avoid the error.")
        if kernel_name(op) == "lift_fresh":  # a tensor made from Python's data
            if not self._arrays.is_an_input(result, self._line()):
                view = self.log.view_of(result, is_new=True)
                self._add(Kernel(aten.clone.default, (self.log.constant(result),), {}, view))
        elif op.namespace != "profiler" and (kernel := self.log.kernel(op, args, kwargs, result)):
            self._add(kernel)

    def _add(self, kernel: Kernel, line: Line | None = None) -> None:
        callers = tuple((module_of(frame), frame.f_code) for frame in self._frames)
        self.steps.append(kernel.located(line or self._line(), callers))

    def _note_read(self, what: str, tensor: Tensor) -> None:
        if what == "gradient":
            if any(tensor is each for each in self.arguments.tensors):
                raise Obstacle("It uses an argument's `grad`.", "Pass or return it by itself.")
            self.reach.note_gradient(tensor)
        elif what == "edit count":
            self.reach.note_edit_count(tensor)
        else:
            self._check_values(tensor)
            if what == "memory":
                self._arrays.shares(tensor, self._line())

    def _check_values(self, tensor: Tensor, line: Line | None = None) -> None:
        pair: tuple[View, ...] = self.log.view_of(tensor), self.log.constant(tensor)
        self._add(Kernel(aten.equal.default, pair, {}, True), line)

    # What the Python does. These run as hooks, during which Python calls no hook.

    def _on_event(self, frame: FrameType, event: str, value: Any) -> None:
        if self._kernels:
            self._attempt(self._note_kernel, *self._kernels.pop())
        if self._ignored is not None:
            if frame is self._ignored and event == "return":
                self._ignored, call, self._call = None, self._call, None
                if call:
                    self._attempt(self._after_eager_call, call, value)
            elif self._call and event == "call" and not is_library(module_of(frame)):
                self._call.runs_user_code = True
                self._user.runs_unseen(frame.f_code, str(self._call))
        elif event == "call":
            self._on_call(frame, module_of(frame))
        elif self._frames and frame is self._frames[-1]:
            if event == "return":
                self._attempt(self._on_return, frame, value)
            elif event == "c_call":
                self._attempt(self._on_c_call, frame, value)

    def _on_step(self, frame: FrameType, event: str, value: Any) -> Any:
        is_traced = event == "opcode" and self._ignored is None
        if is_traced and frame.f_lasti in reads_by_offset(frame.f_code):
            self._attempt(self._user.run_instruction, frame)
        return self._on_step

    def _on_call(self, frame: FrameType, module: str) -> None:
        code = frame.f_code
        if code.co_name == "__torch_function__" and module.startswith(_OWN_CODE):
            return  # it calls on, to `backward` among others
        if module.startswith(_OWN_CODE) or code in self._strangers or code.co_name == "__del__":
            self._ignored = frame
        elif refusal := _REFUSED.get((module, code.co_name)):
            self._refuse(refusal)
            self._ignored = frame
        elif not module.startswith((*PASSES_THROUGH, "rlnb.recording")):
            self._attempt(self._enter, frame, module)

    def _enter(self, frame: FrameType, module: str) -> None:
        code, caller = frame.f_code, self._frames[-1] if self._frames else None
        if call := self._eager_calls.starting_in(frame, module):
            self.reach.classes_of(type(call.owner))
            if isinstance(call.owner, torch.optim.Optimizer) and is_library(module):
                self.library.enter(frame, module)  # for its hooks
            self._ignored = frame
            self._hand_over(call)
            self._call = call
            if isinstance(call.owner, STEPPERS) and not self.reach.origin_of(call.owner):
                cause = f"It calls {call} on an object that it makes, which a replay would reuse."
                raise Obstacle(cause, "Make that outside the function.")
        elif not is_library(module):
            self._frames.append(frame)
            if self._reads.is_off:  # as in a hook of the backward pass
                self._reads.__enter__().is_off = False
                self._with_reads_on.append(frame)
            self.catches_errors |= handles_errors(code)
            if not code.co_flags & CO_GENERATOR:  # which starts again after each `yield`
                given = set(frame.f_locals) - set(code.co_freevars)
                self._arrays.passes(map(frame.f_locals.get, given))
            self._user.enter(frame)
        else:
            if caller not in self._names and module.partition(".")[0] in sys.stdlib_module_names:
                self._ignored = frame
                allow_list.check_standard_module(module, code.co_name)
                self._ignored = None
                self.catches_errors |= type(frame.f_locals.get("self")).__name__ == "suppress"
            self._frames.append(frame)
            self._names[frame] = self.library.names_of(frame)
            self.library.enter(frame, module)

    def _on_return(self, frame: FrameType, value: Any) -> None:
        self._frames.pop()
        if self._with_reads_on[-1:] == [frame]:
            self._with_reads_on.pop()
            self._reads.__exit__(None, None, None)
            self._reads.is_off = True
        if self._names.pop(frame, None) is None:
            self._arrays.passes([value])
        if self._frames and value is not None:
            if names := self._names.get(self._frames[-1]):
                self.library.follow([value], names)
            else:
                self._user.receive(self._frames[-1], value)

    def _on_c_call(self, frame: FrameType, function: Any) -> None:
        owner, name = getattr(function, "__self__", None), function.__name__
        if isinstance(owner, Tensor) and name in ("tolist", "numpy") and self._reads.is_off:
            self._note_read("memory" if name == "numpy" else "values", owner)
        if isinstance(owner, SemLock) and owner.maxvalue == 1 and frame in self._names:
            self.locks[owner] = None
        else:
            # The user reads and sets torch's switches through thin wrappers.
            is_thin = len(self._frames) > 1 and self._frames[-2] not in self._names
            is_thin = is_thin and module_of(frame).startswith("torch.backends")
            allow_list.check_c_function(function, frame in self._names and not is_thin)

    def _after_eager_call(self, call: EagerCall, result: Any) -> None:
        if result is not None:
            raise Obstacle(f"{call} returns a value.", "Call it outside the function.")
        self.changes.after_eager_call(call, self.stored)
        # A replay makes the call outside the function's `with` blocks. torch's ignore autocast.
        may_matter = call.runs_user_code or torch.is_inference_mode_enabled()
        if may_matter and torch_modes() != self._modes:
            cause = f"It calls {call} under autocast or in inference mode."
            raise Obstacle(cause, "Call it after the `with` block.")


class _WaryTracer(KernelTracer):
    """Lists a kernel that raises too. The function may catch that, on this batch alone."""

    def __init__(self, kernels: list[tuple[Any, ...]]) -> None:
        super().__init__(lambda *kernel: kernels.append(kernel))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return super().__torch_dispatch__(op, types, args, kwargs)
        except Exception as error:
            if not op.is_view:  # which fails by the shapes alone
                self.note(op, args, kwargs, error)
            raise
