"""Soft actor-critic, for continuous actions, and what it shares with the discrete form."""

from typing import Any

import torch
from tensordict import NestedKey, TensorDict, unravel_key
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor
from torchrl import objectives

from rlnb._internals.containers import find, new_tensordict
from rlnb._internals.losses import current_alpha
from rlnb._internals.modules import put
from rlnb.losses._formulas import critics_loss, soft_actor_loss, soft_value, temperature_loss
from rlnb.losses._loss import NonFunctionalLoss, counterpart
from rlnb.losses._update import Update, require
from rlnb.networks import detached, draw, lower, lower_actor

Term = tuple[Tensor, dict[str, Tensor]]  # a loss, and what TorchRL returns beside it


class SoftActorCritic(Update):
    """A stochastic actor, an ensemble of critics and a temperature."""

    passes: Any = None  # the actor's outputs now and after, if one pass gave both

    def __init__(self, loss: Any, value_key: NestedKey) -> None:
        super().__init__(loss)
        require(not loss.skip_done_states, "skip_done_states")
        actor: Any = lower_actor(loss.actor_network)
        require(actor is not None, "actor", loss.actor_network)
        self.head, self.value_key = actor[1], value_key
        self.actor = actor[0].only(*self.head.in_keys)
        self.critics = lower(loss.qvalue_network).only(value_key)
        self.use(actor_network=self.actor, qvalue_network=self.critics)
        self.actor_weights = self.actor.weights(loss.actor_network_params)
        self.critic_weights = self.critics.weights(loss.qvalue_network_params)
        self.alpha = current_alpha(loss)

    def all_terms(self: Any, critics_term: Any) -> TensorDict:
        loss = self.loss
        self.passes = self.both(self.actor, self.actor_weights)
        loss_qvalue, critic_notes = critics_term()
        loss_actor, actor_notes = self.actor_loss()
        log_prob = actor_notes["log_prob"]
        loss_alpha = self.reduce(temperature_loss(loss.log_alpha, log_prob, loss.target_entropy))
        put(self.root, self.keys.priority, critic_notes["td_error"])
        require_same_shape(loss_actor, loss_qvalue, "the actor's loss", "the critics' loss")
        losses = {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, "loss_alpha": loss_alpha}
        scalars = {"alpha": self.alpha, "entropy": -log_prob.mean()}
        if loss.reduction != "none":
            return new_tensordict(losses | scalars, torch.Size())
        result = TensorDict(losses, self.root.batch_size)
        for key, value in scalars.items() if loss.scalar_output_mode == "non_tensor" else ():
            result.set_non_tensor(key, value)
        return result

    def policy(self, *, after: bool) -> dict[Any, Any]:
        """The parameters of the actor's distribution at the current or the following steps."""
        run, data = (self.after, self.next) if after else (self.now, self.root)
        values = self.passes[after] if self.passes else run(self.actor, self.actor_weights)
        found = {key: values.get(unravel_key(key), None) for key in self.head.in_keys}
        # An action mask goes from the batch straight to the distribution.
        return {key: find(data, key) if x is None else x for key, x in found.items()}

    def target_q(self, action: Tensor | None = None) -> Tensor:
        weights = self.critics.weights(self.loss.target_qvalue_network_params)
        return self.after(self.critics, weights, action)[self.value_key]

    def regress(self, q: Tensor, target: Tensor) -> Term:
        loss = self.reduce(critics_loss(q, target, self.loss.loss_function))
        return loss, {"td_error": (q.detach() - target).abs().amax(0)}


class SACUpdate(SoftActorCritic):
    def __init__(self, loss: Any) -> None:
        require("value_network" not in vars(loss), "value_network")
        super().__init__(loss, loss.tensor_keys.state_action_value)

    def forward(self) -> TensorDict:
        return self.all_terms(self.qvalue_v2_loss)

    def qvalue_v2_loss(self) -> Term:
        """Regresses each Q(s, a) on r + γ·V(s'), where V is judged by an action drawn at s'."""
        with torch.no_grad():
            with set_interaction_type(InteractionType.RANDOM):
                action, log_prob = draw(self.head, self.policy(after=True))
            next_q = self.target_q(action)
            if log_prob.ndim < next_q.ndim - 1:
                log_prob = log_prob.unsqueeze(-1)
            target = self.returns(soft_value(next_q, log_prob, self.alpha)).squeeze(-1)
        q = self.now(self.critics, self.critic_weights)[self.value_key]
        return self.regress(q.squeeze(-1), target)

    def actor_loss(self) -> Term:
        """The gradient reaches the actor through the action it draws, and spares the critics."""
        with set_interaction_type(InteractionType.RANDOM):
            action, log_prob = draw(self.head, self.policy(after=False))
        values = self.now(self.critics, detached(self.critic_weights), action)
        q = values[self.value_key].squeeze(-1)
        require_same_shape(log_prob, q, "the log-probability", "the critic's value", members=1)
        loss = self.reduce(soft_actor_loss(q, log_prob, self.alpha))
        return loss, {"log_prob": log_prob.detach()}


@counterpart
class SACLoss(NonFunctionalLoss, objectives.SACLoss):
    """TorchRL's ``SACLoss``, on plain tensors and without vmap unless ``functional=True``."""

    fast_path = SACUpdate


def require_same_shape(a: Tensor, b: Tensor, a_name: str, b_name: str, members: int = 0) -> None:
    """With `members=1`, `b` has a row for each critic."""
    if a.shape != b.shape[members:]:
        raise RuntimeError(
            f"Losses shape mismatch: {a_name} has shape {tuple(a.shape)} and {b_name} "
            f"{tuple(b.shape[members:])}. Check the sizes of the actor's and critic's last layers."
        )
