"""Lesson 02, sampling from specs."""

from rlnb.lessons.specs._exercises import (
    EXERCISES,
    integer_range,
    masked_rows,
    multi_one_hot,
    speed_exercise,
)
from rlnb.lessons.specs._workloads import (
    BENCHMARKS,
    bounded,
    composite,
    gumbel_one_hot,
    kinds,
    masked,
    memory,
    one_hot,
    p_value,
    same_distribution,
)
from rlnb.specs._discrete import OneHotPlan
from rlnb.specs._masks import draw_allowed
from rlnb.specs._ranges import UniformPlan

__all__ = [
    "BENCHMARKS",
    "EXERCISES",
    "OneHotPlan",
    "UniformPlan",
    "bounded",
    "composite",
    "draw_allowed",
    "gumbel_one_hot",
    "integer_range",
    "kinds",
    "masked",
    "masked_rows",
    "memory",
    "multi_one_hot",
    "one_hot",
    "p_value",
    "same_distribution",
    "speed_exercise",
]
