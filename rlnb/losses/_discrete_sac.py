"""Soft actor-critic, for discrete actions."""

from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor
from torchrl import objectives

from rlnb._internals.losses import select_action_value
from rlnb.losses._batches import find, reduce
from rlnb.losses._categorical import probabilities
from rlnb.losses._loss import NonFunctionalLoss, counterpart
from rlnb.losses._soft import SoftActorCritic, require_same_shape
from rlnb.losses._switch import general_path, make_non_functional
from rlnb.losses._weights import detached


class DiscreteSACUpdate(SoftActorCritic):
    q: Tensor | None = None  # the critics' values on the current steps, once they are known

    def qvalue_loss(self) -> tuple[Tensor, dict[str, Tensor]]:
        """Regresses each Q(s, a) on r + γ·Σ π(a'|s')·(min Q'(s', a') − α·log π(a'|s'))."""
        key = self.keys.action_value
        with torch.no_grad():
            probs, _ = probabilities(self.head, self.policy_on_next())
            log_probs = probs.where(probs != 0, 1e-8).log()
            next_q = self.critics_on_next(self.critic, self.target_weights(), key).amin(0)
            target = self.returns((probs * (next_q - self.alpha * log_probs)).sum(-1, keepdim=True))
        self.q = q = self.critics_on_root(self.critic, self.critic_weights, key)
        action = self.root[self.keys.action]
        taken = select_action_value(self.loss.action_space, action.expand(len(q), *action.shape), q)
        return self.regress(taken, target)

    def actor_loss(self) -> tuple[Tensor, dict[str, Tensor]]:
        """Σ π(a|s)·(α·log π(a|s) − min Q(s, a))."""
        probs, log_probs = probabilities(self.head, self.policy_on_root())
        lowest = self.fixed_q().amin(0)
        require_same_shape(log_probs, lowest, "the actor's logits", "the critic's values")
        loss = (probs * (self.alpha * log_probs - lowest)).sum(-1)
        log_prob = (probs.detach() * log_probs.detach()).sum(-1)
        return reduce(self.loss, loss, self.root), {"log_prob": log_prob}

    def fixed_q(self) -> Tensor:
        """Q(s, ·) with no gradient for the critics. It does not depend on the actor's choice."""
        if self.q is not None and self.critic.is_repeatable() and not self._inputs_need_grad():
            return self.q.detach()
        weights = detached(self.critic_weights)
        return self.critics_on_root(self.critic, weights, self.keys.action_value)

    def _inputs_need_grad(self) -> bool:
        inputs = (find(self.root, key) for key in self.critic.module.in_keys)
        return any(getattr(value, "requires_grad", False) for value in inputs)


@counterpart
class DiscreteSACLoss(NonFunctionalLoss, objectives.DiscreteSACLoss):
    """TorchRL's ``DiscreteSACLoss``, on plain tensors, without vmap unless ``functional=True``."""

    @dispatch
    @make_non_functional("_forward_non_functional")
    @general_path
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return super().forward(tensordict)

    @make_non_functional("_qvalue_loss_non_functional")
    @general_path
    def qvalue_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        return super().qvalue_loss(tensordict)

    @make_non_functional("_actor_loss_non_functional")
    @general_path
    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        return super().actor_loss(tensordict)

    def _forward_non_functional(self, tensordict: TensorDictBase) -> Any:
        return DiscreteSACUpdate.attempt("forward", self, tensordict)

    def _qvalue_loss_non_functional(self, tensordict: TensorDictBase) -> Any:
        return DiscreteSACUpdate.attempt("qvalue_loss", self, tensordict)

    def _actor_loss_non_functional(self, tensordict: TensorDictBase) -> Any:
        return DiscreteSACUpdate.attempt("actor_loss", self, tensordict)
