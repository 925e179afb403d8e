"""Fast, readable versions of the techniques that TorchRL training loops spend their time in."""

from importlib import import_module
from typing import Any

_HOMES = {
    "loop_map": "rlnb.batching",
    "vmap": "rlnb.batching",
    "Candidate": "rlnb.lab",
    "Comparison": "rlnb.lab",
    "Sweep": "rlnb.lab",
    "compare": "rlnb.lab",
    "explore": "rlnb.lab",
    "sweep": "rlnb.lab",
    "profile": "rlnb.lab.profiler",
    "CQLLoss": "rlnb.losses",
    "CrossQLoss": "rlnb.losses",
    "DQNLoss": "rlnb.losses",
    "DiscreteIQLLoss": "rlnb.losses",
    "DiscreteSACLoss": "rlnb.losses",
    "FQLLoss": "rlnb.losses",
    "IQLLoss": "rlnb.losses",
    "REDQLoss": "rlnb.losses",
    "SACLoss": "rlnb.losses",
    "TD3BCLoss": "rlnb.losses",
    "TD3Loss": "rlnb.losses",
    "TQCLoss": "rlnb.losses",
    "TransitiveQLoss": "rlnb.losses",
    "make_non_functional": "rlnb.losses",
    "non_functional": "rlnb.losses",
    "step_mdp": "rlnb.mdp",
    "collect": "rlnb.rollouts",
    "rollout": "rlnb.rollouts",
    "rollout_path": "rlnb.rollouts",
    "rand": "rlnb.specs",
    "sampler": "rlnb.specs",
    "to_categorical": "rlnb.specs",
    "to_numpy": "rlnb.specs",
    "to_one_hot": "rlnb.specs",
    "select_subsequence": "rlnb.subsequence",
    "HardUpdate": "rlnb.targets",
    "SoftUpdate": "rlnb.targets",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rlnb' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOMES[name]), name)
    return value
