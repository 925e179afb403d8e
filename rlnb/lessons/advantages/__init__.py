"""Lesson 12: advantages by a loop and by a scan, and the pictures of PPO."""

from rlnb.lessons.advantages._exercises import CLIPPED_GAIN, EXERCISES, RETURNS_SO_FAR, TD_ERRORS
from rlnb.lessons.advantages._figures import (
    GrowingCurve,
    draw_passes,
    plot_clipping,
    plot_values,
)
from rlnb.lessons.advantages._workloads import BENCHMARKS, candidates, close, make_batch, memory

__all__ = [
    "BENCHMARKS",
    "CLIPPED_GAIN",
    "EXERCISES",
    "RETURNS_SO_FAR",
    "TD_ERRORS",
    "GrowingCurve",
    "candidates",
    "close",
    "draw_passes",
    "make_batch",
    "memory",
    "plot_clipping",
    "plot_values",
]
