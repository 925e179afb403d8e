"""Lesson 05, vmap."""

from rlnb._internals.batching import hide_dim, open_level, restore_dim
from rlnb.batching._hiding import hide, restore
from rlnb.batching._vmap import _map_once as map_once
from rlnb.lessons.batching._exercises import (
    EXERCISES,
    gradient_exercise,
    pairs_exercise,
    shape_exercise,
    speed_exercise,
)
from rlnb.lessons.batching._workloads import (
    BENCHMARKS,
    ensemble_candidates,
    identity_candidates,
    memory,
    naive_map,
)

__all__ = [
    "BENCHMARKS",
    "EXERCISES",
    "ensemble_candidates",
    "gradient_exercise",
    "hide",
    "hide_dim",
    "identity_candidates",
    "map_once",
    "memory",
    "naive_map",
    "open_level",
    "pairs_exercise",
    "restore",
    "restore_dim",
    "shape_exercise",
    "speed_exercise",
]
