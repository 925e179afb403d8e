"""The losses' arithmetic, as pure functions of tensors.

`q` has a row for each critic. The caller chooses which inputs carry a gradient.
"""

import torch
from torch import Tensor
from torchrl.objectives import distance_loss


def td_target(reward: Tensor, terminated: Tensor, discount: Tensor, next_value: Tensor) -> Tensor:
    """r + γ·V(s'), or r alone where the episode has terminated, whatever V(s') is there."""
    return torch.where(terminated, reward, reward + discount * next_value)


def critics_loss(q: Tensor, target: Tensor, distance: str) -> Tensor:
    """Σₖ distance(Qₖ, target), where the distance is "l1", "l2" or "smooth_l1"."""
    return distance_loss(q, target.expand_as(q), distance).sum(0)


def soft_value(q: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    """minₖ Qₖ(s, a) − α·log π(a|s): the reward to come, and a bonus for an unlikely action."""
    return q.amin(0) - alpha * log_prob


def soft_actor_loss(q: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    """α·log π(a|s) − minₖ Qₖ(s, a). Its gradient flows through the lowest critic alone."""
    return alpha * log_prob - q.min(0).values


def expectation(probs: Tensor, values: Tensor) -> Tensor:
    """Σₐ π(a|s)·values(a), over discrete actions."""
    return (probs * values).sum(-1)


def temperature_loss(log_alpha: Tensor, log_prob: Tensor, target_entropy: Tensor) -> Tensor:
    """−log α·(log π + target entropy): α grows while the policy has too little entropy."""
    return log_alpha * -(log_prob + target_entropy)


def smoothed(action: Tensor, noise: Tensor, clip: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """clamp(a + clamp(ε, −c, c), low, high), so that TD3's target cannot exploit a narrow peak."""
    return (action + noise.clamp(-clip, clip)).clamp(low, high)
