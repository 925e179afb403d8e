"""Lesson 04, sub-sequences."""

from rlnb._internals.modules import is_plain_wrapper, shortcut
from rlnb.lessons.subsequence._exercises import (
    EXERCISES,
    live_exercise,
    rerun_exercise,
    speed_exercise,
    target_exercise,
)
from rlnb.lessons.subsequence._workloads import (
    BENCHMARKS,
    candidates,
    chain,
    memory,
    random_model,
    selecting,
)
from rlnb.subsequence._passes import needed_steps
from rlnb.subsequence._running import run_directly

__all__ = [
    "BENCHMARKS",
    "EXERCISES",
    "candidates",
    "chain",
    "is_plain_wrapper",
    "live_exercise",
    "memory",
    "needed_steps",
    "random_model",
    "rerun_exercise",
    "run_directly",
    "selecting",
    "shortcut",
    "speed_exercise",
    "target_exercise",
]
