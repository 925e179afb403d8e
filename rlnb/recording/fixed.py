"""`record`: a tape for a function without arguments, for callers that manage memory themselves."""

from collections.abc import Callable
from typing import Any

from rlnb._internals.recording import torch_settings
from rlnb.explaining import Reason
from rlnb.recording.capture import Captured
from rlnb.recording.obstacles import Unrecordable, first_line
from rlnb.recording.program.handover import Handover
from rlnb.recording.runtime.executable import Tape, Undone
from rlnb.recording.signature import Arguments
from rlnb.recording.tracing.eager_calls import LiveSteps
from rlnb.recording.tracing.recording import Recording
from rlnb.recording.tracing.tracer import Watcher, is_watching


class Recorded:
    """One call of a function, which `replay` repeats in the same memory. Nothing is copied.

    Attributes:
        result: What the function returned. A replay overwrites the tensors in it.
        reasons: Why it cannot be replayed, if it cannot.
    """

    def __init__(self, function: Callable[[], Any], opaque: tuple[type, ...] = ()) -> None:
        self.reasons: tuple[Reason, ...] = ()
        self._settings = torch_settings()
        try:
            if is_watching():
                self.result = function()
                raise Unrecordable("It is called while another function is recorded.", "")
            watcher = Watcher(function, Arguments((), {}), LiveSteps(), Captured)
            watcher.reach.opaque = opaque
            self.result = watcher.run()
            recording = Recording(watcher)
            end = recording.program[-1]
            assert isinstance(end, Handover)
            for entry in end.stores:
                raise Unrecordable(
                    f"It assigns a new tensor to `{entry.origin.name.rpartition('.')[2]}`.",
                    "Write into the old one, with copy_ or add_.",
                    entry.origin.line,
                )
            if recording.inputs.used or len(recording.program) > len(recording.steps) + 1:
                raise Unrecordable("It trains.", "Use rlnb.capture for that.")
            end.recipes = []
            self._tape = Tape(recording, 0, recording.program, watcher.memory_of_results())
        except Unrecordable as refusal:
            self.reasons = (refusal.reason(first_line(function)),)

    def is_current(self) -> bool:
        """Whether the function would still call the same kernels on the same memory."""
        return (
            not self.reasons
            and torch_settings() == self._settings
            and self._tape.guards.broken() is None
        )

    def replay(self) -> bool:
        """Repeat the call, without asking `is_current`.

        Returns False, with only `result` changed, if Python would read another value this time.
        """
        try:
            self._tape.replay([], [])
        except Undone:
            return False
        return True


def record(function: Callable[[], Any], opaque: tuple[type, ...] = ()) -> Recorded:
    """Call `function` once. It reads its inputs from tensors that the caller will overwrite.

    The caller vouches that no library code in it reads the state of an object of an `opaque` type.
    """
    return Recorded(function, opaque)
