"""Rollouts and data collection.

`rollout`, `collect` and `Collector` each describe their steps as a `Job`, and hand it to the one
loop in `loop.py`. The loop takes a step with `stepping/`, or replays it with `recorded/`, and
`batches/` stacks the results.
"""

from rlnb.rollouts import _explaining  # noqa: F401  (it registers envs and collectors)
from rlnb.rollouts._collect import Collection, collect
from rlnb.rollouts._collector import Collector
from rlnb.rollouts._rollout import rollout

__all__ = ["Collection", "Collector", "collect", "rollout"]
