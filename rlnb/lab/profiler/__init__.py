"""Where a training loop spends its time, and what each technique could save."""

from rlnb.lab.profiler._advice import Advice, amdahl
from rlnb.lab.profiler._edits import Edit
from rlnb.lab.profiler._general_paths import GeneralPath
from rlnb.lab.profiler._phases import PHASES
from rlnb.lab.profiler._profile import Profile, profile

__all__ = ["PHASES", "Advice", "Edit", "GeneralPath", "Profile", "amdahl", "profile"]
