"""TorchRL's losses with regular calls in place of vmap and parameter swaps.

The fast path computes DQN, SAC, discrete SAC and TD3 on plain tensors. `_formulas` has their
arithmetic, a file for each loss says which networks feed which formula, and `_update` decides
whether a call is understood. `_explaining` words the reason if it is not.

The general path (`_loss`, `_ensembles`, `_estimators`) keeps TorchRL's own code and replaces its
vmapped calls, so it serves every loss and every option. Both run networks through `rlnb.networks`.
"""

from rlnb.losses import _explaining  # noqa: F401  (it registers with `explain`)
from rlnb.losses._conversion import non_functional
from rlnb.losses._discrete_sac import DiscreteSACLoss
from rlnb.losses._dqn import DQNLoss
from rlnb.losses._general import (
    CQLLoss,
    CrossQLoss,
    DiscreteIQLLoss,
    FQLLoss,
    IQLLoss,
    REDQLoss,
    TD3BCLoss,
    TQCLoss,
    TransitiveQLoss,
)
from rlnb.losses._sac import SACLoss
from rlnb.losses._switch import make_non_functional
from rlnb.losses._td3 import TD3Loss

__all__ = [
    "CQLLoss",
    "CrossQLoss",
    "DQNLoss",
    "DiscreteIQLLoss",
    "DiscreteSACLoss",
    "FQLLoss",
    "IQLLoss",
    "REDQLoss",
    "SACLoss",
    "TD3BCLoss",
    "TD3Loss",
    "TQCLoss",
    "TransitiveQLoss",
    "make_non_functional",
    "non_functional",
]
