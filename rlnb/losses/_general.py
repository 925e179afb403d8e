"""The losses that keep TorchRL's own arithmetic, and call their critics without vmap."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl import objectives

from rlnb.losses._actor_view import RepeatsSteps, SelectsByActorKeys
from rlnb.losses._loss import NonFunctionalLoss, counterpart
from rlnb.losses._switch import general_path, unchanged


@counterpart
class CQLLoss(RepeatsSteps, objectives.CQLLoss):
    """TorchRL's ``CQLLoss``, without vmap unless ``functional=True``."""


@counterpart
class CrossQLoss(NonFunctionalLoss, objectives.CrossQLoss):
    """TorchRL's ``CrossQLoss``, without vmap unless ``functional=True``."""

    @general_path
    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        try:
            return super().actor_loss(tensordict)
        finally:
            if not self.training:  # TorchRL leaves the critic in training mode
                self.qvalue_network.eval()


@counterpart
class DiscreteIQLLoss(NonFunctionalLoss, objectives.DiscreteIQLLoss):
    """TorchRL's ``DiscreteIQLLoss``, without vmap unless ``functional=True``."""


@counterpart
class FQLLoss(NonFunctionalLoss, objectives.FQLLoss):
    """TorchRL's ``FQLLoss``, without vmap unless ``functional=True``."""


@counterpart
class IQLLoss(SelectsByActorKeys, objectives.IQLLoss):
    """TorchRL's ``IQLLoss``, without vmap unless ``functional=True``."""


@counterpart
class REDQLoss(SelectsByActorKeys, objectives.REDQLoss):
    """TorchRL's ``REDQLoss``, without vmap unless ``functional=True``."""


@counterpart
class TD3BCLoss(SelectsByActorKeys, objectives.TD3BCLoss):
    """TorchRL's ``TD3BCLoss``, without vmap unless ``functional=True``."""


@counterpart
class TQCLoss(NonFunctionalLoss, objectives.TQCLoss):
    """TorchRL's ``TQCLoss``, without vmap unless ``functional=True``."""


@counterpart
class TransitiveQLoss(NonFunctionalLoss, objectives.TransitiveQLoss):
    """TorchRL's ``TransitiveQLoss``, without vmap unless ``functional=True``."""

    vmap_randomness = "different"  # whatever its networks hold

    def prepared_for(self, batch: TensorDictBase) -> AbstractContextManager[TensorDictBase]:
        return unchanged(batch)  # it holds (state, subgoal, goal) records, not sequences

    def call_on_sequences(
        self, call: Callable[[TensorDictBase], TensorDictBase], module: Any, data: Any
    ) -> TensorDictBase:
        if "is_init" in module.in_keys:  # each record starts from a zero state
            device = data.get(self.tensor_keys.action).device
            data = data.copy().set("is_init", torch.ones(*data.shape, 1, device=device).bool())
        return call(data)
