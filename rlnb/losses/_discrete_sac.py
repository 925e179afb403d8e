"""Soft actor-critic, for discrete actions."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl import objectives

from rlnb._internals.containers import find
from rlnb._internals.losses import select_action_value
from rlnb.losses._actor_view import ViewsActor
from rlnb.losses._formulas import expectation, soft_value
from rlnb.losses._loss import counterpart
from rlnb.losses._sac import SoftActorCritic, Term, require_same_shape
from rlnb.networks import LOG_ZERO, detached, probabilities


class DiscreteSACUpdate(SoftActorCritic):
    q: Tensor | None = None  # the critics' values on the current steps, once they are known

    def __init__(self, loss: Any) -> None:
        super().__init__(loss, loss.tensor_keys.action_value)

    def forward(self) -> TensorDict:
        return self.all_terms(self.qvalue_loss)

    def qvalue_loss(self) -> Term:
        """Regresses each Q(s, a) on r + γ·V(s'), where V averages over all the actions at s'."""
        with torch.no_grad():
            probs, log_probs = probabilities(self.head, self.policy(after=True))
            next_value = expectation(probs, soft_value(self.target_q(), log_probs, self.alpha))
            target = self.returns(next_value.unsqueeze(-1)).squeeze(-1)
        self.q = q = self.now(self.critics, self.critic_weights)[self.value_key]
        action = self.root[self.keys.action]
        taken = select_action_value(self.loss.action_space, action.expand(len(q), *action.shape), q)
        return self.regress(taken, target)

    def actor_loss(self) -> Term:
        """−V(s), with the critics held still."""
        probs, log_probs = probabilities(self.head, self.policy(after=False))
        q = self.fixed_q()
        require_same_shape(log_probs, q, "the actor's logits", "the critic's values", members=1)
        loss = self.reduce(-expectation(probs, soft_value(q, log_probs, self.alpha)))
        return loss, {"log_prob": expectation(probs.detach(), log_probs.detach())}

    def fixed_q(self) -> Tensor:
        """Q(s, ·) without the critics' gradient: from the first pass, if a second would agree."""
        inputs = (find(self.root, key) for key in self.critics.module.in_keys)
        trains_inputs = any(getattr(value, "requires_grad", False) for value in inputs)
        if self.q is not None and self.critics.repeatable and not trains_inputs:
            return self.q.detach()
        return self.now(self.critics, detached(self.critic_weights))[self.value_key]


@counterpart
class DiscreteSACLoss(ViewsActor, objectives.DiscreteSACLoss):
    """TorchRL's ``DiscreteSACLoss``, on plain tensors, without vmap unless ``functional=True``."""

    fast_path = DiscreteSACUpdate

    def distribution_of(self, actor: Any, data: TensorDictBase) -> Any:
        """TorchRL's code multiplies π by log π, which is NaN for an action that is masked."""
        distribution = actor.get_dist(data)
        if isinstance(distribution, torch.distributions.Categorical):
            distribution.logits = distribution.logits.clamp(min=LOG_ZERO)
        return distribution
