"""Workloads, pictures and exercises for the lesson on recording an update."""

from rlnb.lessons.recording._benchmarks import BENCHMARKS, updates
from rlnb.lessons.recording._updates import captured_learner, learner, make_batch

__all__ = ["BENCHMARKS", "captured_learner", "learner", "make_batch", "updates"]
