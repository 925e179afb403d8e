"""The private names that the target updaters need."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torchrl.objectives import HardUpdate, SoftUpdate

from rlnb._internals.methods import Methods

__all__ = [
    "RULE_METHODS",
    "TORCHRL_STEP_HOOK",
    "fill_lazy_targets",
    "foreach_lerp",
    "foreach_lerp_",
    "mark_updated",
    "registries_of",
]

foreach_lerp = torch._foreach_lerp
foreach_lerp_ = torch._foreach_lerp_

# The method that a subclass of TorchRL's updaters overrides to change the rule.
TORCHRL_STEP_HOOK = "_step"
RULE_METHODS = Methods(dict.fromkeys((SoftUpdate, HardUpdate), TORCHRL_STEP_HOOK))


def registries_of(module: nn.Module) -> Iterable[dict[str, Any]]:
    """The live dicts in which ``module`` keeps its own parameters, buffers and sub-modules."""
    return module._parameters, module._buffers, module._modules


def mark_updated(loss: Any) -> None:
    """Tell a loss that its targets have an updater, so that it stops warning."""
    loss._has_update_associated.update(dict.fromkeys(loss._has_update_associated, True))


def fill_lazy_targets(loss: Any, name: str) -> None:
    """A loss copies a lazy layer into its target when the target is next read."""
    if getattr(loss._modules[name], "uninitialized_keys", None):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that there is no updater yet
            getattr(loss, name)
