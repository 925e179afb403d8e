"""A program bound to one owner's memory and objects, ready to run."""

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from rlnb._internals.recording import InferenceMode, without_autocast
from rlnb.recording.program.handover import Handover
from rlnb.recording.program.kernel import Callers, Kernel
from rlnb.recording.program.program import Program
from rlnb.recording.program.slots import without_repeats
from rlnb.recording.runtime.calls import Diverged, bind
from rlnb.recording.runtime.delivery import Delivery
from rlnb.recording.runtime.fused import CheckedFused
from rlnb.recording.runtime.inputs import Copies
from rlnb.recording.runtime.layout import Layout
from rlnb.recording.runtime.undo import Undo, point_of_no_return
from rlnb.recording.tape import replay


class Undone(Exception):
    """A replay stopped, and left no trace. `check` is the one that failed, if it was one."""

    def __init__(self, check: Kernel | None) -> None:
        self.check = check


class _Segment(NamedTuple):
    """The kernels up to a handover, and the handover."""

    loaded: Copies
    steps: list[Callable[[], Any]]
    stored: Copies
    deliver: Delivery | None
    calls: list[Callable[[], Any]]


class Executable:
    def __init__(self, program: Program, objects: Sequence[Any]) -> None:
        # Autograd keeps no record of tensors that are made in inference mode.
        with InferenceMode(True), without_autocast():
            layout = Layout(program, objects)
            self.nbytes, self.fused = layout.nbytes, list[CheckedFused]()
            last_undoable = point_of_no_return(program)
            self._undo, self._can_undo = Undo(program, last_undoable, layout), False
            replay([bind(kernel, layout) for kernel in program.setup])
            self._segments = self._bound(program, last_undoable, layout)

    def _bound(self, program: Program, last_undoable: int, layout: Layout) -> list[_Segment]:
        segments, steps = [], list[Callable[[], Any]]()
        read, written = set[int](), set[int]()
        for position, step in enumerate(program.steps):
            if position == last_undoable:
                steps.append(self._pass_the_point_of_no_return)
            if not isinstance(step, Handover):
                call: Any = (bind if isinstance(step, Kernel) else CheckedFused)(step, layout)
                call.callers = step.callers
                steps.append(call)
                self.fused += [call] if isinstance(call, CheckedFused) else []
                read, written = read | step.reads, written | step.writes
                continue
            loaded, stored = Copies(program, read, layout), Copies(program, written, layout)
            deliver = Delivery(step, program.inputs, layout) if step.recipes else None
            segments.append(_Segment(loaded, steps, stored, deliver, [*map(layout, step.calls)]))
            steps = [_taking_back(layout(place).get, layout(view)) for place, view in step.lent]
            read, written = set(), set()
        return segments

    def _pass_the_point_of_no_return(self) -> None:
        self._can_undo = False

    def run(self, given: list[Any]) -> Any:
        """Do what the function would do, and return its result; or raise `Undone`.

        `given` holds the input tensors, and then the containers that they came in.
        """
        restorers, self._can_undo = self._undo.save(given), True
        try:
            for loaded, steps, stored, deliver, calls in self._segments:
                if steps:
                    with InferenceMode(True), without_autocast():
                        if loaded.numbers:
                            loaded.load(given)
                        replay(steps)
                        if stored.numbers:
                            stored.store(given)
                result = deliver and deliver(given)
                for call in calls:
                    call()
        except BaseException as error:
            if not self._can_undo:
                raise
            for restore in restorers:
                restore()
            if not isinstance(error, Exception):
                raise
            # If a kernel raised, the function will now raise too, with its own traceback.
            raise Undone(error.kernel if isinstance(error, Diverged) else None) from None
        return result


def _taking_back(get: Callable[[], Tensor], place: Tensor) -> Callable[[], Any]:
    return lambda: without_repeats(place).copy_(without_repeats(get()))


def recorded_stack(frame: FrameType) -> Callers:
    """For a profiler: if `frame` is replaying a kernel, the calls that first led to that kernel.

    Each is a module's name and a code object, outermost first. For any other frame it is empty.
    """
    is_replaying = frame.f_code is replay.__code__
    return getattr(frame.f_locals.get("step"), "callers", ()) if is_replaying else ()
