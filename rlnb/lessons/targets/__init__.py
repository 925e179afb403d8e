"""Lesson 01, target updates."""

from rlnb._internals.targets import foreach_lerp_
from rlnb._internals.tensors import foreach_copy_
from rlnb.lessons.targets._exercises import (
    EXERCISES,
    catching_up,
    fast_update,
    tied_weights,
    with_buffers,
)
from rlnb.lessons.targets._workloads import (
    BENCHMARKS,
    candidates,
    dqn_loss,
    memory,
    mlp,
    naive_update,
)
from rlnb.targets._plan import Plan

__all__ = [
    "BENCHMARKS",
    "EXERCISES",
    "Plan",
    "candidates",
    "catching_up",
    "dqn_loss",
    "fast_update",
    "foreach_copy_",
    "foreach_lerp_",
    "memory",
    "mlp",
    "naive_update",
    "tied_weights",
    "with_buffers",
]
