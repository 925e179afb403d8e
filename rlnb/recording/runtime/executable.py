"""A recording with memory of its own, ready to be replayed."""

from collections.abc import Callable
from contextlib import nullcontext
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlnb._internals.recording import (
    InferenceMode,
    bump_versions,
    without_autocast,
)
from rlnb._internals.tensors import foreach_copy_
from rlnb.recording.guards.checking import Guards
from rlnb.recording.guards.kinds import Origin
from rlnb.recording.program.handover import Handover
from rlnb.recording.program.kernel import Stack, Step
from rlnb.recording.program.slots import Block, without_repeats
from rlnb.recording.runtime.calls import Diverged, bind
from rlnb.recording.runtime.delivery import Delivery
from rlnb.recording.runtime.layout import Layout
from rlnb.recording.runtime.undo import Undo, point_of_no_return
from rlnb.recording.signature import Arguments, layout_of
from rlnb.recording.tape import replay
from rlnb.recording.tracing.eager_calls import LiveCall
from rlnb.recording.tracing.recording import Recording


class Undone(Exception):
    """A replay stopped, and left no trace. `step` is the check that failed, if it was one."""

    def __init__(self, step: Step | None) -> None:
        self.step = step


class _Copies:
    """Copies between some of a call's inputs and their places in the tape's memory."""

    def __init__(self, recording: Recording, blocks: set[Block], layout: Layout) -> None:
        views = recording.inputs.views
        self.numbers = [n for n in recording.inputs.used if views[n].block in blocks]
        self._places = [without_repeats(layout.tensor_of(views[n])) for n in self.numbers]
        self._has_expanded = any(0 in views[n].stride for n in self.numbers)

    def _chosen(self, inputs: list[Tensor]) -> list[Tensor]:
        chosen = [inputs[n] for n in self.numbers]
        return list(map(without_repeats, chosen)) if self._has_expanded else chosen

    def load(self, inputs: list[Tensor]) -> None:
        foreach_copy_(self._places, self._chosen(inputs))

    def store(self, inputs: list[Tensor]) -> None:
        foreach_copy_(self._chosen(inputs), self._places)


class _Stretch(NamedTuple):
    """The kernels up to a handover."""

    loaded: _Copies
    steps: list[Callable[[], Any]]
    stored: _Copies
    deliver: Delivery
    live: LiveCall | None


class Tape:
    def __init__(
        self,
        recording: Recording,
        containers: int,
        program: list[Any],
        placed: dict[Block, Any] | None = None,
    ) -> None:
        self.recording, self.guards = recording, Guards(recording.facts)
        self.kernels = sum(not isinstance(step, Handover) for step in program)
        constant = {view.block for step in recording.constants for view in step.operands}
        layout = Layout(
            program, constant.union(*(step.writes for step in recording.constants)), placed or {}
        )
        self.nbytes = layout.nbytes
        self._carried = [entry.place.get for entry in recording.carried]
        self._mode = (
            without_autocast
            if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
            else None
        )
        last_undoable = point_of_no_return(program)
        self._undo = Undo(program[:last_undoable], recording.inputs.views, layout)
        self._can_undo = False
        with torch.inference_mode(), without_autocast():
            replay([bind(step, layout.tensor_of) for step in recording.constants])
            self._stretches = self._bound(program, last_undoable, containers, layout)
        written = [
            b.storage for step in recording.steps for b in step.writes if b.storage is not None
        ]
        addresses = {storage.data_ptr() for storage in written}
        self._written = [
            w for w in recording.weights if w.untyped_storage().data_ptr() in addresses
        ]

    def _bound(
        self, program: list[Any], last_undoable: int, containers: int, layout: Layout
    ) -> list[_Stretch]:
        stretches, steps, blocks = [], list[Callable[[], Any]](), set[Block]()
        for position, step in enumerate(program):
            if position == last_undoable:
                steps.append(self._pass_the_point_of_no_return)
            if not isinstance(step, Handover):
                call: Any = (
                    bind(step, layout.tensor_of) if isinstance(step, Step) else step.bind(layout)
                )
                steps.append(call)
                call.stack = step.stack
                blocks |= step.reads
                continue
            loaded = _Copies(self.recording, blocks, layout)
            stored = _Copies(self.recording, step.written_inputs, layout)
            deliver = Delivery(step, self.recording.inputs.views, containers, layout)
            stretches.append(_Stretch(loaded, steps, stored, deliver, step.live))
            steps = [_taking_back(e.place.get, layout.tensor_of(v)) for e, v in step.lent.items()]
            blocks = set()
        return stretches

    def _pass_the_point_of_no_return(self) -> None:
        self._can_undo = False

    def inputs_of(self, arguments: Arguments) -> list[Tensor] | Origin:
        """The tensors to replay on, or else what is not as it was in the recording."""
        inputs = arguments.tensors
        if self._carried:
            carried = [get() for get in self._carried]
            layouts = [type(each) is Tensor and layout_of(each) for each in carried]
            if layouts != self.recording.carried_layouts:
                pairs = zip(
                    self.recording.carried, layouts, self.recording.carried_layouts, strict=True
                )
                return next(entry.origin for entry, now, then in pairs if now != then)
            inputs = inputs + carried
        if not self.recording.inputs.lie_as_recorded(inputs):
            return Origin("the memory that its arguments share", None)
        return inputs

    def replay(self, inputs: list[Tensor], containers: list[Any]) -> Any:
        """Do what the function would do, and return its result; or raise `Undone`."""
        restorers, given = self._undo.save(inputs), inputs + containers
        self._can_undo = True
        try:
            for loaded, steps, stored, deliver, live in self._stretches:
                if steps:
                    with InferenceMode(True), self._mode() if self._mode else _NO_MODE:
                        if loaded.numbers:
                            loaded.load(inputs)
                        replay(steps)
                        if stored.numbers:
                            stored.store(inputs)
                result = deliver(given)
                if live:
                    live()
        except BaseException as error:
            if not self._can_undo:
                raise
            for restore in restorers:
                restore()
            if not isinstance(error, Exception):
                raise
            # If a kernel raised, the function will now raise too, with its own traceback.
            raise Undone(error.step if isinstance(error, Diverged) else None) from None
        bump_versions(self._written)  # autograd, and some caches, count a tensor's edits
        return result


_NO_MODE = nullcontext()


def _taking_back(get: Callable[[], Tensor], place: Tensor) -> Callable[[], Any]:
    return lambda: without_repeats(place).copy_(without_repeats(get()))


def recorded_stack(frame: FrameType) -> Stack:
    """For a profiler: if `frame` is replaying a kernel, the calls that first led to that kernel.

    Each is a module's name and a code object, outermost first. For any other frame it is empty.
    """
    return (
        getattr(frame.f_locals.get("step"), "stack", ()) if frame.f_code is replay.__code__ else ()
    )
