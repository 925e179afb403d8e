"""Lesson 03, stepping the MDP."""

from rlnb._internals.containers import new_like
from rlnb.lessons.mdp._exercises import (
    EXERCISES,
    centre_exercise,
    overlay_exercise,
    speed_exercise,
    team_exercise,
)
from rlnb.lessons.mdp._workloads import (
    BENCHMARKS,
    candidates,
    differing_members,
    memory,
    naive_step,
    transition,
    with_strings,
)
from rlnb.mdp import _overlay_entries as overlay_entries

__all__ = [
    "BENCHMARKS",
    "EXERCISES",
    "candidates",
    "centre_exercise",
    "differing_members",
    "memory",
    "naive_step",
    "new_like",
    "overlay_entries",
    "overlay_exercise",
    "speed_exercise",
    "team_exercise",
    "transition",
    "with_strings",
]
