"""Record the kernels of a function once, and replay them. It knows no loss and no env."""

from rlnb.recording._captured import Captured, CaptureWarning, capture
from rlnb.recording._fixed import Recorded, record
from rlnb.recording._replaying import recorded_stack

__all__ = ["CaptureWarning", "Captured", "Recorded", "capture", "record", "recorded_stack"]
