"""Record the kernels of a function once, and replay them. It knows no loss and no env."""

from rlnb.recording.capture import Captured, CaptureWarning, capture
from rlnb.recording.fixed import Recorded, record
from rlnb.recording.runtime.executable import recorded_stack

__all__ = ["CaptureWarning", "Captured", "Recorded", "capture", "record", "recorded_stack"]
