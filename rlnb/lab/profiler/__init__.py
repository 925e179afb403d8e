"""Where a training loop spends its time, and what each technique could save."""

from rlnb.lab.profiler._advice import Advice, amdahl
from rlnb.lab.profiler._phases import PHASES
from rlnb.lab.profiler._profile import Profile, profile

__all__ = ["PHASES", "Advice", "Profile", "amdahl", "profile"]
