"""Rollouts and data collection.

================== =======================================================================
``_replaying``     The idea: a recorded step, repeated in the same memory
``_runner``        When to record, and what to do when a recording no longer holds
``_keeping``       Keeping a runner from one rollout to the next
``_recorded``      Recording a step; ``_recordable`` says whether that may be tried
``_parts``         One part of a step, with a recording for each branch that it takes
``_memory``        The memory of a recorded step's inputs, and of a batch
``_engine``        One step without a recording: act, step the env, copy, advance, reset
``_paths``         Which of TorchRL's methods an env lets the engine stand in for
``_direct``        ``env.step`` without its look-ups; ``_gym`` and ``_transforms`` are parts
``_advance``       From one step's outcome to the next step's input
``_resets``        New episodes for some members of a batch; ``_trajectories`` numbers them
``_random``        Random actions
``_copies``        Copies that later steps cannot change; ``_record`` and ``_columns`` stack
``_layout``        The same keys and dtypes in every batch of a collection
``_checks``        Errors that name their cause
================== =======================================================================

``_rollout``, ``_collect``, ``_collector`` and ``_explaining`` hold what users call.
"""

from rlnb.rollouts._collect import Collection, collect
from rlnb.rollouts._collector import Collector
from rlnb.rollouts._explaining import RolloutPath, rollout_path
from rlnb.rollouts._rollout import rollout

__all__ = ["Collection", "Collector", "RolloutPath", "collect", "rollout", "rollout_path"]
