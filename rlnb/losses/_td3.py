"""Twin delayed deterministic policy gradient."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor
from torchrl import objectives

from rlnb._internals.containers import new_tensordict
from rlnb.losses._actor_view import ActorView, SelectsByActorKeys
from rlnb.losses._batches import reduce, write
from rlnb.losses._lean import LeanUpdate, require
from rlnb.losses._loss import counterpart
from rlnb.losses._networks import Network
from rlnb.losses._switch import general_path, make_non_functional
from rlnb.losses._weights import detached, weights_for


class TD3Update(LeanUpdate):
    def __init__(self, loss: Any, batch: TensorDictBase) -> None:
        super().__init__(loss, batch)
        self.require_estimator()
        require(not isinstance(loss.actor_network, ActorView))  # the general path has begun
        self.actor = Network(loss.actor_network)
        self.critic = Network(loss.qvalue_network, one_by_one=loss.deactivate_vmap)
        self.require_independent(self.actor, self.critic)
        # TorchRL's TD3 takes from the root whatever "next" lacks, such as a fixed goal.
        read = {*self.actor.data_keys, *self.critic.data_keys} - {self.action_key}
        require(all(key in self.next or key not in self.root for key in read))
        self.find_sequences(self.actor, self.critic)
        self.critic_weights = weights_for(self.critic.module, loss.qvalue_network_params)

    def forward(self) -> TensorDict:
        loss_actor, actor_notes = self.actor_loss()
        loss_qvalue, notes = self.value_loss()
        write(self.root, self.keys.priority, notes.pop("td_error").detach().amax(0))
        losses = {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue}
        return new_tensordict(losses | actor_notes | notes, torch.Size())

    def actor_loss(self) -> tuple[Tensor, dict[str, Tensor]]:
        """−Q₁(s, π(s))."""
        weights = weights_for(self.actor.module, self.loss.actor_network_params)
        action = self.on_root(self.actor, weights)[self.keys.action]
        key = self.keys.state_action_value
        weights = detached(self.critic_weights)
        q = self.critics_on_root(self.critic, weights, key, action).squeeze(-1)
        return reduce(self.loss, -q[0], self.root), {"state_action_value_actor": q.detach()}

    def value_loss(self) -> tuple[Tensor, dict[str, Tensor]]:
        """Regresses each Q(s, a) on r + γ·min Q'(s', a'), where a' is π'(s') plus clipped noise."""
        loss, action_key, key = self.loss, self.keys.action, self.keys.state_action_value
        noise = torch.randn_like(self.root[action_key]) * loss.policy_noise
        with torch.no_grad():
            weights = weights_for(self.actor.module, loss.target_actor_network_params)
            action = self.on_next(self.actor, weights, [action_key])[action_key]
            action = action + noise.clamp(-loss.noise_clip, loss.noise_clip)
            action = action.clamp(loss.min_action, loss.max_action)
            weights = weights_for(self.critic.module, loss.target_qvalue_network_params)
            next_q = self.critics_on_next(self.critic, weights, key, action).squeeze(-1).amin(0)
        q = self.critics_on_root(self.critic, self.critic_weights, key).squeeze(-1)
        target = self.returns(next_q.unsqueeze(-1))
        distance = objectives.distance_loss(q, target.expand_as(q), loss.loss_function).sum(0)
        notes = {
            "td_error": (q - target).square(),
            "next_state_value": next_q,
            "pred_value": q.detach(),
            "target_value": target.detach(),
        }
        return reduce(loss, distance, self.root), notes


@counterpart
class TD3Loss(SelectsByActorKeys, objectives.TD3Loss):
    """TorchRL's ``TD3Loss``, on plain tensors and without vmap unless ``functional=True``."""

    @dispatch
    @make_non_functional("_forward_non_functional")
    @general_path
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return super().forward(tensordict)

    @make_non_functional("_value_loss_non_functional")
    @general_path
    def value_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        return super().value_loss(tensordict)

    @make_non_functional("_actor_loss_non_functional")
    @general_path
    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        return super().actor_loss(tensordict)

    def _forward_non_functional(self, tensordict: TensorDictBase) -> Any:
        return TD3Update.attempt("forward", self, tensordict)

    def _value_loss_non_functional(self, tensordict: TensorDictBase) -> Any:
        return TD3Update.attempt("value_loss", self, tensordict)

    def _actor_loss_non_functional(self, tensordict: TensorDictBase) -> Any:
        return TD3Update.attempt("actor_loss", self, tensordict)
