"""Soft actor-critic, for continuous actions."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, dispatch, set_interaction_type
from torch import Tensor
from torchrl import objectives

from rlnb.losses._batches import reduce
from rlnb.losses._lean import require
from rlnb.losses._loss import NonFunctionalLoss, counterpart
from rlnb.losses._soft import SoftActorCritic, require_same_shape
from rlnb.losses._squashed import draw
from rlnb.losses._switch import general_path, make_non_functional
from rlnb.losses._weights import detached


class SACUpdate(SoftActorCritic):
    def __init__(self, loss: Any, batch: TensorDictBase) -> None:
        require("value_network" not in vars(loss))  # the first version of SAC, with a V network
        super().__init__(loss, batch)

    def qvalue_loss(self) -> tuple[Tensor, dict[str, Tensor]]:
        """Regresses each Q(s, a) on r + γ·(min Q'(s', a') − α·log π(a'|s')), with a' ~ π."""
        key = self.keys.state_action_value
        with torch.no_grad():
            with set_interaction_type(InteractionType.RANDOM):
                action, log_prob = draw(self.head, self.policy_on_next())
            next_q = self.critics_on_next(self.critic, self.target_weights(), key, action).amin(0)
            if log_prob.ndim < next_q.ndim:
                log_prob = log_prob.unsqueeze(-1)
            target = self.returns(next_q - self.alpha * log_prob)
        q = self.critics_on_root(self.critic, self.critic_weights, key)
        return self.regress(q.squeeze(-1), target)

    def actor_loss(self) -> tuple[Tensor, dict[str, Tensor]]:
        """α·log π(a|s) − min Q(s, a), with a ~ π. The gradient reaches the actor through a."""
        with set_interaction_type(InteractionType.RANDOM):
            action, log_prob = draw(self.head, self.policy_on_root())
        weights = detached(self.critic_weights)
        q = self.critics_on_root(self.critic, weights, self.keys.state_action_value, action)
        lowest = q.min(0).values.squeeze(-1)
        require_same_shape(log_prob, lowest, "the log-probability", "the critic's value")
        loss = reduce(self.loss, self.alpha * log_prob - lowest, self.root)
        return loss, {"log_prob": log_prob.detach()}


@counterpart
class SACLoss(NonFunctionalLoss, objectives.SACLoss):
    """TorchRL's ``SACLoss``, on plain tensors and without vmap unless ``functional=True``."""

    @dispatch
    @make_non_functional("_forward_non_functional")
    @general_path
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return super().forward(tensordict)

    @make_non_functional("_qvalue_v2_loss_non_functional")
    @general_path
    def qvalue_v2_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        return super().qvalue_v2_loss(tensordict)

    @make_non_functional("_actor_loss_non_functional")
    @general_path
    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        return super().actor_loss(tensordict)

    def _forward_non_functional(self, tensordict: TensorDictBase) -> Any:
        return SACUpdate.attempt("forward", self, tensordict)

    def _qvalue_v2_loss_non_functional(self, tensordict: TensorDictBase) -> Any:
        return SACUpdate.attempt("qvalue_loss", self, tensordict)

    def _actor_loss_non_functional(self, tensordict: TensorDictBase) -> Any:
        return SACUpdate.attempt("actor_loss", self, tensordict)
