"""One soft update of a target network."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torchrl import objectives
from torchrl.modules import QValueActor

from rlnb.lab import Candidate
from rlnb.targets import SoftUpdate

TAU = 0.005
OBSERVATIONS, ACTIONS = 4, 2


def mlp(width: int, depth: int) -> nn.Sequential:
    """A Q-network for CartPole with `depth` hidden layers of `width` units."""
    layers: list[nn.Module] = []
    for inputs in [OBSERVATIONS] + [width] * (depth - 1):
        layers += [nn.Linear(inputs, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, ACTIONS))


def dqn_loss(network: nn.Module) -> objectives.DQNLoss:
    """TorchRL's DQN loss on a copy of `network`, with a target that starts equal to it."""
    actor = QValueActor(deepcopy(network), in_keys=["observation"], action_space="one_hot")
    return objectives.DQNLoss(actor, action_space="one_hot", delay_value=True)


def soft_updates(
    width: int,
    depth: int = 2,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    *,
    frozen_body: bool = False,
    peers: bool = False,
    naive: Callable[[nn.Module, nn.Module, float], None] | None = None,
) -> dict[str, Candidate]:
    """One soft update of equal networks, for each contender. `peers` adds Stable-Baselines3."""
    network = mlp(width, depth).to(device, dtype)
    network[:-1].requires_grad_(not frozen_body)

    def on_loss(updater: Callable[..., Any]) -> Candidate:
        loss = dqn_loss(network)
        step = updater(loss, tau=TAU).step
        return _checked(step, loss.value_network_params, loss.target_value_network_params)

    def on_modules(prepare: Callable[[nn.Module, nn.Module], Callable[[], Any]]) -> Candidate:
        source, target = deepcopy(network), deepcopy(network)
        return _checked(prepare(source, target), source, target)

    contenders = {}
    if naive:
        contenders["naive"] = on_modules(lambda s, t: partial(naive, s, t, TAU))
    contenders |= {
        "torchrl": on_loss(objectives.SoftUpdate),
        "rlnb": on_loss(SoftUpdate),
        "floor": on_modules(_one_long_vector),
    }
    if peers and find_spec("stable_baselines3"):
        contenders["sb3"] = on_modules(_polyak_update)
    return contenders


def _checked(step: Callable[[], Any], source: nn.Module, target: nn.Module) -> Candidate:
    """Move the trainable sources away, so that an update that does nothing fails the check."""
    for parameter in source.parameters():
        parameter.data.add_(10 if parameter.requires_grad else 0)
    # A loss keeps its targets as buffers.
    return Candidate(step, result=lambda _: [*target.parameters(), *target.buffers()])


def _one_long_vector(source: nn.Module, target: nn.Module) -> Callable[[], Any]:
    """The floor: each network's parameters are views of one vector, so one operation is enough."""
    vectors = []
    for network in (target, source):
        vectors.append(nn.utils.parameters_to_vector(network.parameters()).detach())
        nn.utils.vector_to_parameters(vectors[-1], network.parameters())
    return partial(vectors[0].lerp_, vectors[1], TAU)


def _polyak_update(source: nn.Module, target: nn.Module) -> Callable[[], Any]:
    from stable_baselines3.common.utils import polyak_update

    # Stable-Baselines3's agents call it in this way, with fresh iterators.
    return lambda: polyak_update(source.parameters(), target.parameters(), TAU)


def within_rounding(expected: list[Tensor], actual: list[Tensor]) -> None:
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=2e-2)
