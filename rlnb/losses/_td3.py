"""Twin delayed deterministic policy gradient."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl import objectives

from rlnb._internals.containers import find, new_tensordict
from rlnb._internals.modules import put
from rlnb.losses._actor_view import ActorView, SelectsByActorKeys
from rlnb.losses._formulas import critics_loss, smoothed
from rlnb.losses._loss import counterpart
from rlnb.losses._update import Update, require
from rlnb.networks import Weights, detached, lower


class TD3Update(Update):
    def __init__(self, loss: Any) -> None:
        super().__init__(loss)
        # The general path has begun, and is calling one of its own terms.
        require(not isinstance(loss.actor_network, ActorView), "actor", loss.actor_network)
        self.value_key = self.keys.state_action_value
        self.actor = lower(loss.actor_network).only(self.action_key)
        self.critics = lower(loss.qvalue_network).only(self.value_key)
        self.use(actor_network=self.actor, qvalue_network=self.critics)
        self.critic_weights = self.critics.weights(loss.qvalue_network_params)

    def read(self, batch: TensorDictBase) -> Update:
        super().read(batch)
        # TorchRL's TD3 takes from the root whatever "next" lacks, such as a fixed goal.
        for key in (*self.actor.reads, *self.critics.reads):
            lacks = find(self.next, key) is None and find(batch, key) is not None
            require(key == self.action_key or not lacks, "root only", key)
        return self

    def forward(self) -> TensorDict:
        loss_actor, actor_notes = self.actor_loss()
        loss_qvalue, notes = self.value_loss()
        put(self.root, self.keys.priority, notes.pop("td_error").detach().amax(0))
        losses = {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue}
        return new_tensordict(losses | actor_notes | notes, torch.Size())

    def actor_loss(self) -> tuple[Tensor, dict[str, Tensor]]:
        """−Q₁(s, π(s))."""
        weights = self.actor.weights(self.loss.actor_network_params)
        action = self.now(self.actor, weights)[self.action_key]
        weights = detached(self.critic_weights)
        if self.critics.repeatable and weights and self.loss.num_qvalue_nets > 1:
            # Only the first critic enters the loss, so the others need no backward pass.
            first = self._q(_rows(weights, slice(1)), action)
            with torch.no_grad():
                q = torch.cat([first, self._q(_rows(weights, slice(1, None)), action)])
        else:
            first = q = self._q(weights, action)
        return self.reduce(-first[0]), {"state_action_value_actor": q.detach()}

    def value_loss(self) -> tuple[Tensor, dict[str, Tensor]]:
        """Regresses each Q(s, a) on r + γ·min Q'(s', a'), where a' is π'(s') plus clipped noise."""
        loss = self.loss
        noise = torch.randn_like(self.root[self.action_key]) * loss.policy_noise
        with torch.no_grad():
            weights = self.actor.weights(loss.target_actor_network_params)
            action = self.after(self.actor, weights)[self.action_key]
            action = smoothed(action, noise, loss.noise_clip, loss.min_action, loss.max_action)
            weights = self.critics.weights(loss.target_qvalue_network_params)
            next_q = self.after(self.critics, weights, action)[self.value_key].squeeze(-1).amin(0)
        q = self._q(self.critic_weights)
        target = self.returns(next_q.unsqueeze(-1)).squeeze(-1)
        notes = {
            "td_error": (q - target).square(),
            "next_state_value": next_q,
            "pred_value": q.detach(),
            "target_value": target.detach(),
        }
        return self.reduce(critics_loss(q, target, loss.loss_function)), notes

    def _q(self, weights: Weights, action: Tensor | None = None) -> Tensor:
        return self.now(self.critics, weights, action)[self.value_key].squeeze(-1)


def _rows(weights: Weights, rows: slice) -> Weights:
    return {layer: {name: x[rows] for name, x in own.items()} for layer, own in weights.items()}


@counterpart
class TD3Loss(SelectsByActorKeys, objectives.TD3Loss):
    """TorchRL's ``TD3Loss``, on plain tensors and without vmap unless ``functional=True``."""

    fast_path = TD3Update
