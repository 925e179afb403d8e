"""What continuous and discrete SAC share: a stochastic actor, critics and a temperature."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, unravel_key
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
)
from torch import Tensor
from torchrl.modules import (
    ProbabilisticActor,
    SafeProbabilisticModule,
    SafeProbabilisticTensorDictSequential,
)
from torchrl.objectives import distance_loss

from rlnb._internals.containers import new_tensordict
from rlnb._internals.losses import current_alpha
from rlnb._internals.modules import children_of, deterministic_part, members_of
from rlnb.losses._batches import reduce, write
from rlnb.losses._lean import LeanUpdate, require
from rlnb.losses._networks import Network
from rlnb.losses._steps import Values
from rlnb.losses._weights import weights_for
from rlnb.subsequence._sequences import ProbabilisticSubsequence

_ACTORS = (
    ProbabilisticActor,
    SafeProbabilisticTensorDictSequential,
    ProbabilisticTensorDictSequential,
    ProbabilisticSubsequence,
)
_HEADS = (SafeProbabilisticModule, ProbabilisticTensorDictModule)
_SCALAR = torch.Size()


class SoftActorCritic(LeanUpdate):
    """A subclass gives ``qvalue_loss`` and ``actor_loss``, which return what TorchRL's do."""

    qvalue_loss: Any
    actor_loss: Any
    policy: tuple[Values, Values] | None = None  # on the root and on "next", if one pass gave both

    def __init__(self, loss: Any, batch: TensorDictBase) -> None:
        super().__init__(loss, batch)
        require(not loss.skip_done_states)
        self.require_estimator()
        actor = loss.actor_network
        require(type(actor) in _ACTORS and not actor.return_composite)
        *_, self.head = members_of(actor).values()
        require(type(self.head) in _HEADS and not children_of(self.head))
        require(self.head.distribution_class is not CompositeDistribution)
        self.actor = Network(deterministic_part(actor), part_of=actor)
        self.head_keys = {key: unravel_key(key) for key in self.head.in_keys}
        groups = {key[0] for key in self.actor.module.out_keys if isinstance(key, tuple)}
        require(groups.isdisjoint(self.head_keys.values()))  # the head reads tensors, not a group
        self.critic = Network(loss.qvalue_network, one_by_one=loss.deactivate_vmap)
        self.require_independent(self.actor, self.critic)
        self.find_sequences(self.actor, self.critic)
        self.actor_weights = weights_for(actor, loss.actor_network_params)
        self.critic_weights = weights_for(self.critic.module, loss.qvalue_network_params)
        self.alpha = current_alpha(loss)

    def forward(self) -> TensorDict:
        loss = self.loss
        self.policy = self.on_both(self.actor, self.actor_weights, self.head.in_keys)
        loss_qvalue, critic_notes = self.qvalue_loss()
        loss_actor, actor_notes = self.actor_loss()
        log_prob = actor_notes["log_prob"]
        loss_alpha = reduce(loss, loss.log_alpha * -(log_prob + loss.target_entropy), self.root)
        write(self.root, self.keys.priority, critic_notes["td_error"])
        require_same_shape(loss_actor, loss_qvalue, "the actor's loss", "the critics' loss")
        losses = {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, "loss_alpha": loss_alpha}
        scalars = {"alpha": self.alpha, "entropy": -log_prob.mean()}
        if loss.reduction != "none":
            return new_tensordict(losses | scalars, _SCALAR)
        result = TensorDict(losses, self.root.batch_size)
        if loss.scalar_output_mode == "non_tensor":
            for key, value in scalars.items():
                result.set_non_tensor(key, value)
        return result

    def policy_on_root(self) -> dict[Any, Any]:
        """The parameters of the actor's distribution at the current steps, by key."""
        if self.policy is not None:
            return self._head_inputs(self.policy[0], self.root)
        return self._head_inputs(self.on_root(self.actor, self.actor_weights), self.root)

    def policy_on_next(self) -> dict[Any, Any]:
        if self.policy is not None:
            return self._head_inputs(self.policy[1], self.next)
        values = self.on_next(self.actor, self.actor_weights, self.head.in_keys)
        return self._head_inputs(values, self.next)

    def target_weights(self) -> Any:
        return weights_for(self.critic.module, self.loss.target_qvalue_network_params)

    def regress(self, q: Tensor, target: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The critics' loss, from their values ``q`` of shape [critics, *batch]."""
        distance = distance_loss(q, target.expand_as(q), self.loss.loss_function).sum(0)
        td_error = (q.detach() - target).abs().amax(0)
        return reduce(self.loss, distance, self.root), {"td_error": td_error}

    def _head_inputs(self, values: Any, data: TensorDict) -> dict[Any, Any]:
        found = {key: values.get(plain, None) for key, plain in self.head_keys.items()}
        # An action mask goes from the batch straight to the distribution.
        return {key: data.get(key, None) if x is None else x for key, x in found.items()}


def require_same_shape(first: Tensor, second: Tensor, first_name: str, second_name: str) -> None:
    if first.shape != second.shape:
        raise RuntimeError(
            f"Losses shape mismatch: {first_name} has shape {tuple(first.shape)} and {second_name} "
            f"{tuple(second.shape)}. Check the sizes of the actor's and the critic's last layers."
        )
