"""Rollouts and data collection on one lean stepping engine.

=============== ==========================================================================
``_engine``     One step: act, step the env, record, advance, reset
``_paths``      Which shortcuts an env and a policy allow, and why
``_direct``     ``env.step`` without its per-step look-ups
``_gym``        A Gymnasium env, called without TorchRL's wrapper
``_transforms`` The bookkeeping transforms, on plain dicts
``_advance``    From one step's outcome to the next step's input
``_resets``     New episodes for some members of a batch
``_policy``     A TensorDict policy, run without its per-call plumbing
``_heads``      The usual last modules of a policy, likewise
``_networks``   The perceptron inside a policy, likewise
``_copies``     Copies that later steps cannot change
``_record``     Stacking them
``_layout``     The same keys and dtypes in every batch of a collection
``_checks``     Errors that name their cause
=============== ==========================================================================
"""

from rlnb.rollouts._collect import Collection, collect
from rlnb.rollouts._collector import Collector
from rlnb.rollouts._explaining import RolloutPath, rollout_path
from rlnb.rollouts._rollout import rollout

__all__ = ["Collection", "Collector", "RolloutPath", "collect", "rollout", "rollout_path"]
