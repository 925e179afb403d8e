"""Lesson 8: the naive rollout, the workloads and the exercises."""

from rlnb.lessons.rollouts._benchmarks import BENCHMARKS
from rlnb.lessons.rollouts._collectors import batched_pendulums, collector_race, vector_pendulums
from rlnb.lessons.rollouts._envs import Drift, Tally, make_actor, make_policy
from rlnb.lessons.rollouts._exercises import (
    EXERCISES,
    fast_record,
    partial_reset,
    safe_record,
    trajectory_ids,
)
from rlnb.lessons.rollouts._workloads import (
    agrees_with_torchrl,
    ladder,
    memory,
    naive_rollout,
    pendulum_collection,
    pendulum_rollouts,
    torch_rollouts,
)
from rlnb.rollouts.batches.copies import save_inputs
from rlnb.rollouts.recorded import replaying
from rlnb.rollouts.stepping.engine import Engine, move

__all__ = [
    "BENCHMARKS",
    "EXERCISES",
    "Drift",
    "Engine",
    "Tally",
    "agrees_with_torchrl",
    "batched_pendulums",
    "collector_race",
    "fast_record",
    "ladder",
    "make_actor",
    "make_policy",
    "memory",
    "move",
    "naive_rollout",
    "partial_reset",
    "pendulum_collection",
    "pendulum_rollouts",
    "replaying",
    "safe_record",
    "save_inputs",
    "torch_rollouts",
    "trajectory_ids",
    "vector_pendulums",
]
