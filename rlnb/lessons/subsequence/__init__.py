"""Lesson 04, sub-sequences."""

from rlnb._internals.modules import layer_in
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
from rlnb.networks import call_members, run_step
from rlnb.subsequence._passes import needed_steps

# The names that older copies of the lesson use.
is_plain_wrapper, shortcut, run_directly = layer_in, run_step, call_members

__all__ = [
    "BENCHMARKS",
    "EXERCISES",
    "candidates",
    "chain",
    "is_plain_wrapper",
    "layer_in",
    "live_exercise",
    "memory",
    "needed_steps",
    "random_model",
    "rerun_exercise",
    "run_directly",
    "run_step",
    "selecting",
    "shortcut",
    "speed_exercise",
    "target_exercise",
]
