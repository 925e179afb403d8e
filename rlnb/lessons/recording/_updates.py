"""One update of each agent: the loss, backward, the optimizer and the targets."""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl import objectives
from torchrl.modules import ValueOperator

import rlnb
from rlnb.lessons.losses import (
    ACTIONS,
    FEATURES,
    dqn_network,
    sac_networks,
    td3_networks,
    transitions,
)
from rlnb.lessons.networks import mlp

TAU = 0.005
WITH_CRITICS = ("SAC", "TD3", "IQL", "CQL", "REDQ", "CrossQ")  # for which TorchRL uses vmap


class Learner(NamedTuple):
    loss: nn.Module
    optimizer: torch.optim.Optimizer
    update: Callable[[Any], dict[str, Tensor]]


def make_loss(agent: str, library: Any = objectives, width: int = 64, **options: Any) -> Any:
    """`library` is `torchrl.objectives` or `rlnb`."""
    if agent == "DQN":
        return library.DQNLoss(dqn_network(width), action_space="categorical")
    actor, critic = td3_networks(width) if agent in ("DDPG", "TD3") else sac_networks(width)
    value = ValueOperator(mlp(FEATURES, 1, width))
    if agent == "PPO":
        return library.ClipPPOLoss(actor, value)
    if agent == "IQL":
        return library.IQLLoss(actor, critic, value, **options)
    options |= {"bounds": (-1, 1)} if agent == "TD3" else {}
    return getattr(library, f"{agent}Loss")(actor, critic, **options)


def make_batch(agent: str, size: int) -> TensorDict:
    batch = transitions(size, discrete=agent == "DQN")
    if agent == "PPO":
        batch["advantage"], batch["value_target"] = torch.randn(2, size, 1).clone().unbind()
        batch["action_log_prob"] = -0.7 * ACTIONS + 0.1 * torch.randn(size)
    return batch


def learner(
    agent: str = "SAC",
    losses: Any = objectives,
    updaters: Any = objectives,
    width: int = 64,
    fused: bool = True,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Learner:
    """A loss from `losses` and a soft update from `updaters`, with the same weights every time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        loss = make_loss(agent, losses, width, **options).to(device)
    optimizer = torch.optim.Adam(loss.parameters(), lr=3e-4, fused=fused or None)
    updater = None if agent in ("PPO", "CrossQ") else updaters.SoftUpdate(loss, tau=TAU)

    def update(batch: TensorDictBase) -> dict[str, Tensor]:
        terms = {name: term for name, term in loss(batch).items() if name.startswith("loss")}
        reduce(add, terms.values()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if updater is not None:
            updater.step()
        return {name: term.detach() for name, term in terms.items()}

    return Learner(loss, optimizer, update)


def captured_learner(agent: str = "SAC", compile: bool = False, **options: Any) -> Learner:
    """rlnb's loss for DQN and SAC, and TorchRL's own for the rest."""
    made = learner(agent, rlnb if agent in ("DQN", "SAC") else objectives, rlnb, **options)
    return made._replace(update=rlnb.capture(made.update, compile=compile))
