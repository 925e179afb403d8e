"""Deep Q-learning."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import mse_loss
from torchrl import objectives

from rlnb._internals.containers import find, new_tensordict
from rlnb._internals.losses import select_action_value
from rlnb._internals.modules import put
from rlnb.losses._loss import NonFunctionalLoss, counterpart
from rlnb.losses._update import Update
from rlnb.networks import Values, Weights, lower


class DQNUpdate(Update):
    def __init__(self, loss: Any) -> None:
        super().__init__(loss, loss.value_network)
        self.network = lower(loss.value_network)
        self.use(value_network=self.network)

    def forward(self) -> TensorDict:
        """Regresses Q(s, a) on r + γ·Q'(s', a'), where a' is the greedy action."""
        loss, keys, network = self.loss, self.keys, self.network
        weights = network.weights(loss.value_network_params)
        both = loss.double_dqn and self.both(network.only(keys.action_value, keys.action), weights)
        now, after = both or (self.now(network.only(keys.action_value), weights), None)
        q = now[keys.action_value]
        taken = select_action_value(loss.action_space, self.root[keys.action], q, keepdim=True)
        target = self.returns(self.next_value(weights, after))
        if loss.loss_function == "l2" and self.takes_mean() and taken.shape == target.shape:
            result = mse_loss(taken, target)  # one kernel, forward and backward
        else:
            distance = objectives.distance_loss(taken, target, loss.loss_function)
            result = self.reduce(distance.squeeze(-1))
        td_error = (taken.detach() - target.detach()).square_()
        if find(self.root, keys.priority) is None:
            put(self.root, keys.priority, td_error)
        else:
            self.root.set(keys.priority, td_error, inplace=True)
        return new_tensordict({"loss": result}, torch.Size())

    def next_value(self, weights: Weights, after: Values | None) -> Tensor:
        """Q'(s', a'). ``after`` has the trained network's outputs there, if they are known."""
        loss, keys, network = self.loss, self.keys, self.network
        target_weights = network.weights(loss.target_value_network_params)
        if not loss.double_dqn:
            key = self.estimator.tensor_keys.value
            return self.after(network.only(key), target_weights)[key]
        with torch.no_grad():  # the trained network chooses, and the target scores
            after = self.after(network.only(keys.action), weights) if after is None else after
        q = self.after(network.only(keys.action_value), target_weights)[keys.action_value]
        return select_action_value(loss.action_space, after[keys.action], q, keepdim=True)


@counterpart
class DQNLoss(NonFunctionalLoss, objectives.DQNLoss):
    """TorchRL's ``DQNLoss``, on plain tensors unless ``functional=True``."""

    fast_path = DQNUpdate
