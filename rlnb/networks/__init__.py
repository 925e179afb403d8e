"""A TorchRL network as a function of weights and tensors.

`lower` walks a module once, and returns a `Program`: a list of steps. `_rules` is the table of the
layers that it knows, and `_running` runs the steps, alone or as an ensemble. A step that rlnb
cannot look into is called as it is, and keeps the reason.

A loss lowers its networks at each call, so a hook or a layer added later is always seen. A `Caller`
keeps its program for the steps of a rollout, and checks it before each.
"""

from rlnb.networks._calling import Caller, call_members, run_step
from rlnb.networks._distributions import LOG_ZERO, draw, probabilities
from rlnb.networks._explaining import reasons_of
from rlnb.networks._program import (
    Program,
    Values,
    function_of,
    lower,
    lower_actor,
    obstacle_everywhere,
    replaced_methods,
)
from rlnb.networks._rules import STOOD_IN_FOR, core_of, fusable, lowers_like
from rlnb.networks._running import Weights
from rlnb.networks._weights import detached

__all__ = [
    "LOG_ZERO",
    "STOOD_IN_FOR",
    "Caller",
    "Program",
    "Values",
    "Weights",
    "call_members",
    "core_of",
    "detached",
    "draw",
    "function_of",
    "fusable",
    "lower",
    "lower_actor",
    "lowers_like",
    "obstacle_everywhere",
    "probabilities",
    "reasons_of",
    "replaced_methods",
    "run_step",
]
