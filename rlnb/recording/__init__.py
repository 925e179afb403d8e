"""Record the kernels of a function once, and replay them. It knows no loss and no env.

The stages are folders: `tracing` and `guards` make a `program`, `passes` improve it, and `runtime`
binds it to one owner's memory and runs it. `cache` decides at each call which of that is needed.
"""

from rlnb.recording.capture import Captured, CaptureWarning, capture
from rlnb.recording.runtime.executable import recorded_stack
from rlnb.recording.switch import eager

__all__ = ["CaptureWarning", "Captured", "capture", "eager", "recorded_stack"]
