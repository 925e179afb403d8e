"""TorchRL's losses with regular calls in place of vmap and parameter swaps.

From the bottom up: `_weights` pairs layers with tensors, `_layers` and `_steps` run the modules
that they know as plain functions, and `_networks` runs any network, alone or as an ensemble.
`_squashed`, `_categorical` and `_batches` do without distribution objects and key parsing.

Two paths stand on that. The general one (`_loss`, `_ensembles`, `_estimators`) keeps TorchRL's own
code and replaces its vmapped calls, so it serves every loss and every option. The lean one (`_lean`
and a file for each of DQN, SAC, discrete SAC and TD3) computes the loss on plain tensors, and
leaves to the general one any call that it does not understand.
"""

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
