"""Lesson 00, measuring."""

from rlnb.lab._statistics import median_interval
from rlnb.lab._timing import time_interleaved
from rlnb.lessons.measuring._exercises import EXERCISES, amdahl, doubling_returns, paired_speedup
from rlnb.lessons.measuring._workloads import (
    candidates,
    memory,
    returns_by_loop,
    returns_by_matrix,
    slowing_down,
)

__all__ = [
    "EXERCISES",
    "amdahl",
    "candidates",
    "doubling_returns",
    "median_interval",
    "memory",
    "paired_speedup",
    "returns_by_loop",
    "returns_by_matrix",
    "slowing_down",
    "time_interleaved",
]
