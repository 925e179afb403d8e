"""Deep Q-learning."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import dispatch
from torch import Tensor
from torchrl import objectives

from rlnb._internals.containers import new_tensordict
from rlnb._internals.losses import select_action_value
from rlnb.losses._batches import reduce, write
from rlnb.losses._lean import LeanUpdate
from rlnb.losses._loss import NonFunctionalLoss, counterpart
from rlnb.losses._networks import Network
from rlnb.losses._steps import Values
from rlnb.losses._switch import general_path, make_non_functional
from rlnb.losses._weights import Weights, weights_for


class DQNUpdate(LeanUpdate):
    def __init__(self, loss: Any, batch: TensorDictBase) -> None:
        super().__init__(loss, batch)
        self.require_estimator(loss.value_network)
        self.network = Network(loss.value_network)
        self.find_sequences(self.network)

    def forward(self) -> TensorDict:
        """Regresses Q(s, a) on r + γ·Q'(s', a'), where a' is the greedy action."""
        loss, keys = self.loss, self.keys
        weights = weights_for(self.network.module, loss.value_network_params)
        wanted = keys.action_value, keys.action
        both = self.on_both(self.network, weights, wanted) if loss.double_dqn else None
        root, following = both or (self.on_root(self.network, weights, keys.action_value), None)
        q = root[keys.action_value]
        taken = select_action_value(loss.action_space, self.root[keys.action], q)
        target = self.returns(self.next_value(weights, following))
        distance = objectives.distance_loss(taken, target, loss.loss_function)
        # Unreduced, the distance is returned too, and must not share the TD error's memory.
        reusable = loss.loss_function == "l2" and loss.reduction != "none"
        td_error = distance if reusable else (taken - target).square()
        write(self.root, keys.priority, td_error.detach().unsqueeze(-1), inplace=True)
        return new_tensordict({"loss": reduce(loss, distance, self.root)}, torch.Size())

    def next_value(self, weights: Weights, following: Values | None) -> Tensor:
        """Q'(s', a'). ``following`` has the trained network's outputs there, if they are known."""
        loss, keys, network = self.loss, self.keys, self.network
        target_weights = weights_for(network.module, loss.target_value_network_params)
        if not loss.double_dqn:
            key = self.estimator.tensor_keys.value
            return self.on_next(network, target_weights, [key])[key]
        if following is None:
            with torch.no_grad():
                following = self.on_next(network, weights, [keys.action])
        action = following[keys.action]  # the trained network chooses, and the target scores
        q = self.on_next(network, target_weights, [keys.action_value])[keys.action_value]
        return select_action_value(loss.action_space, action, q, keepdim=True)


@counterpart
class DQNLoss(NonFunctionalLoss, objectives.DQNLoss):
    """TorchRL's ``DQNLoss``, on plain tensors unless ``functional=True``."""

    @dispatch
    @make_non_functional("_forward_non_functional")
    @general_path
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return super().forward(tensordict)

    def _forward_non_functional(self, tensordict: TensorDictBase) -> Any:
        return DQNUpdate.attempt("forward", self, tensordict)
