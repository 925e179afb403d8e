"""The losses in plain PyTorch, on the weights of a TorchRL loss.

Each does the least arithmetic that gives the same gradients, and checks nothing.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn import functional as F

from rlnb.benchmarks.networks import state_keys

GAMMA = 0.99
Batch = dict[str, Tensor]  # flat keys, such as "next.reward"
PlainLoss = Callable[[Batch], dict[str, Tensor]]


@dataclass
class Weights:
    """One network, or a stack of them along the first dimension."""

    rnn: list[Tensor]
    linear: list[Tensor]  # weight, bias, weight, bias...

    @classmethod
    def of(cls, params: TensorDictBase) -> "Weights":
        named = [(key[-1], tensor) for key, tensor in params.items(True, True)]
        rnn = [tensor for name, tensor in named if name.endswith("_l0")]
        return cls(rnn, [tensor for name, tensor in named if name in ("weight", "bias")])

    def members(self) -> list["Weights"]:
        split = len(self.rnn)
        rows = zip(*(tensor.unbind() for tensor in self.rnn + self.linear), strict=True)
        return [Weights(list(row[:split]), list(row[split:])) for row in rows]

    def detach(self) -> "Weights":
        return Weights([w.detach() for w in self.rnn], [w.detach() for w in self.linear])


def mlp(weights: Weights, x: Tensor) -> Tensor:
    for layer in range(0, len(weights.linear), 2):
        x = F.linear(x.relu() if layer else x, *weights.linear[layer : layer + 2])
    return x


def stacked_mlp(weights: Weights, x: Tensor) -> Tensor:
    """Every member at once, for `x` of shape [members or 1, batch, features]."""
    x = x.expand(len(weights.linear[0]), -1, -1)
    for layer in range(0, len(weights.linear), 2):
        weight, bias = weights.linear[layer : layer + 2]
        x = torch.baddbmm(bias.unsqueeze(1), x.relu() if layer else x, weight.mT)
    return x


def td_target(batch: Batch, next_value: Tensor) -> Tensor:
    going_on = ~batch["next.terminated"].squeeze(-1)
    return batch["next.reward"].squeeze(-1) + GAMMA * going_on * next_value


def dqn(loss: Any) -> PlainLoss:
    online = Weights.of(loss.value_network_params)
    target = Weights.of(loss.target_value_network_params)

    def run(batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            wanted = td_target(batch, mlp(target, batch["next.observation"]).amax(-1))
        q = mlp(online, batch["observation"]).gather(-1, batch["action"].unsqueeze(-1))
        return {"loss": F.mse_loss(q.squeeze(-1), wanted)}

    return run


def sac(loss: Any) -> PlainLoss:
    actor, critics = Weights.of(loss.actor_network_params), Weights.of(loss.qvalue_network_params)
    targets, frozen = Weights.of(loss.target_qvalue_network_params), critics.detach()
    log_alpha, target_entropy = loss.log_alpha, loss.target_entropy

    def act(observation: Tensor) -> tuple[Tensor, Tensor]:
        loc, raw_scale = mlp(actor, observation).chunk(2, -1)
        scale = F.softplus(raw_scale + math.log(math.expm1(0.99))) + 0.01
        noise = torch.randn_like(loc)
        drawn = loc + scale * noise
        squash = 2 * (math.log(2) - drawn - F.softplus(-2 * drawn))
        log_prob = -0.5 * (noise**2 + math.log(2 * math.pi)) - scale.log() - squash
        return drawn.tanh(), log_prob.sum(-1)

    def q(weights: Weights, observation: Tensor, action: Tensor) -> Tensor:
        return stacked_mlp(weights, torch.cat([observation, action], -1)).squeeze(-1)

    def run(batch: Batch) -> dict[str, Tensor]:
        observation, following = batch["observation"], batch["next.observation"]
        with torch.no_grad():
            alpha = log_alpha.exp()
            action, log_prob = act(following)
            wanted = td_target(batch, q(targets, following, action).amin(0) - alpha * log_prob)
        taken = q(critics, observation, batch["action"])
        action, log_prob = act(observation)
        return {
            "loss_qvalue": F.smooth_l1_loss(taken, wanted.expand_as(taken)) * len(taken),
            "loss_actor": (alpha * log_prob - q(frozen, observation, action).min(0)[0]).mean(),
            "loss_alpha": -log_alpha * (log_prob.detach().mean() + target_entropy),
        }

    return run


def fused_rnn(weights: list[Tensor], x: Tensor, states: list[Tensor]) -> Tensor:
    """One kernel call. It ignores resets: the time of a batch without any is the floor."""
    state = [stored[:, 0].transpose(0, 1).contiguous() for stored in states]
    options = True, 1, 0.0, torch.is_grad_enabled(), False, True
    if len(state) == 2:
        return torch.lstm(x, state, weights, *options)[0]
    return torch.gru(x, state[0], weights, *options)[0]


def discrete_sac(loss: Any, cell: str) -> PlainLoss:
    actor, critics = Weights.of(loss.actor_network_params), Weights.of(loss.qvalue_network_params)
    targets = Weights.of(loss.target_qvalue_network_params)
    log_alpha, target_entropy = loss.log_alpha, loss.target_entropy

    def memory(net: Weights, name: str, batch: Batch, under: str) -> Tensor:
        states = [batch[under + key] for key in state_keys(name, cell)]
        return fused_rnn(net.rnn, batch[under + "observation"], states)

    def log_policy(batch: Batch, under: str = "") -> Tensor:
        return mlp(actor, memory(actor, "actor", batch, under)).log_softmax(-1)

    def values(nets: Weights, batch: Batch, under: str = "") -> Tensor:
        rnns = Weights(nets.rnn, []).members()
        x = torch.stack([memory(net, "critic", batch, under) for net in rnns])
        return stacked_mlp(nets, x.flatten(1, 2)).unflatten(1, x.shape[1:3])

    def run(batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            alpha = log_alpha.exp()
            log_pi = log_policy(batch, "next.")
            soft_q = values(targets, batch, "next.").amin(0) - alpha * log_pi
            wanted = td_target(batch, (log_pi.exp() * soft_q).sum(-1))
        q = values(critics, batch)
        taken = q.take_along_dim(batch["action"][None, ..., None], -1).squeeze(-1)
        log_pi = log_policy(batch)
        pi = log_pi.exp()
        return {
            "loss_qvalue": F.smooth_l1_loss(taken, wanted.expand_as(taken)) * len(taken),
            "loss_actor": (pi * (alpha * log_pi - q.detach().amin(0))).sum(-1).mean(),
            "loss_alpha": -log_alpha * ((pi * log_pi).detach().sum(-1).mean() + target_entropy),
        }

    return run


def ppo(loss: Any) -> PlainLoss:
    actor, critic = loss.actor_network.module[0].module[0], loss.critic_network.module

    def log_prob(free: Tensor, noise: Tensor, scale: Tensor) -> Tensor:
        squash = 2 * (math.log(2) - free - F.softplus(-2 * free))
        return (-0.5 * (noise**2 + math.log(2 * math.pi)) - scale.log() - squash).sum(-1)

    def run(batch: Batch) -> Batch:
        loc, raw_scale = actor(batch["observation"]).chunk(2, -1)
        scale = F.softplus(raw_scale + math.log(math.expm1(0.99))) + 0.01
        taken, noise = batch["action"].atanh(), torch.randn_like(loc)
        ratio = (log_prob(taken, (taken - loc) / scale, scale) - batch["action_log_prob"]).exp()
        advantage = batch["advantage"].squeeze(-1)
        gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        return {
            "loss_objective": -gain.mean(),
            "loss_entropy": 0.01 * log_prob(loc + scale * noise, noise, scale).mean(),
            "loss_critic": F.smooth_l1_loss(critic(batch["observation"]), batch["value_target"]),
        }

    return run
