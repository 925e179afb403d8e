"""Workloads, pictures and exercises for the lesson on recording an update."""

from rlnb._internals.dispatch import TorchDispatchMode, tree_leaves
from rlnb.lessons.recording._benchmarks import BENCHMARKS, updates
from rlnb.lessons.recording._compiling import CompileRace, compiling_costs
from rlnb.lessons.recording._exercises import (
    EXERCISES,
    autograd_step,
    fast_step,
    finding_views,
    guarding,
)
from rlnb.lessons.recording._pictures import draw_tape
from rlnb.lessons.recording._updates import captured_learner, learner, make_batch, make_loss
from rlnb.recording import tape as tape_source
from rlnb.recording.runtime.calls import out_form, quickest, through_ops

__all__ = [
    "BENCHMARKS",
    "EXERCISES",
    "CompileRace",
    "TorchDispatchMode",
    "autograd_step",
    "captured_learner",
    "compiling_costs",
    "draw_tape",
    "fast_step",
    "finding_views",
    "guarding",
    "learner",
    "make_batch",
    "make_loss",
    "out_form",
    "quickest",
    "tape_source",
    "through_ops",
    "tree_leaves",
    "updates",
]
