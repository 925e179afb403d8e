"""Lesson 11, replay buffers: the naive buffer, the workloads, the pictures and the exercises."""

from rlnb.lessons.replay._benchmarks import BENCHMARKS
from rlnb.lessons.replay._exercises import EXERCISES, find_exercise, ring_exercise, starts_exercise
from rlnb.lessons.replay._figures import draw_ring, draw_sum_tree
from rlnb.lessons.replay._workloads import (
    ListBuffer,
    filled,
    memory,
    numbered,
    sampling,
    slicing,
    transitions,
    with_a_list,
)
from rlnb.replay._episodes import Episodes
from rlnb.replay._rows import gather
from rlnb.replay._trees import SumTree, Tree

__all__ = [
    "BENCHMARKS",
    "EXERCISES",
    "Episodes",
    "ListBuffer",
    "SumTree",
    "Tree",
    "draw_ring",
    "draw_sum_tree",
    "filled",
    "find_exercise",
    "gather",
    "memory",
    "numbered",
    "ring_exercise",
    "sampling",
    "slicing",
    "starts_exercise",
    "transitions",
    "with_a_list",
]
