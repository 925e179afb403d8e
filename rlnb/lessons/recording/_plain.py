"""The same updates in plain PyTorch, on the weights of a TorchRL loss."""

import math
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from rlnb._internals.targets import foreach_lerp_
from rlnb.lessons.losses import plain_dqn, plain_sac
from rlnb.lessons.recording._updates import TAU, Learner, learner

Batch = dict[str, Tensor]


def _plain_ppo(loss: Any) -> Any:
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


PLAIN_LOSSES = {"DQN": plain_dqn, "SAC": lambda loss: plain_sac(loss, False), "PPO": _plain_ppo}


def plain_learner(agent: str, **options: Any) -> Learner:
    """Its update takes a dict of tensors, with flat keys such as "next.reward"."""
    loss, optimizer, _ = learner(agent, **options)
    terms_of = PLAIN_LOSSES[agent](loss)
    network = {"DQN": "value_network_params", "SAC": "qvalue_network_params"}.get(agent)
    targets, sources = (
        list(getattr(loss, prefix + network).data.values(True, True)) if network else []
        for prefix in ("target_", "")
    )

    def update(batch: Batch) -> Batch:
        terms = terms_of(batch)
        reduce(add, terms.values()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if targets:
            foreach_lerp_(targets, sources, TAU)
        return {name: term.detach() for name, term in terms.items()}

    return Learner(loss, optimizer, update)
