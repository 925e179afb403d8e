"""Batches of uneven episodes, and the contenders that estimate their advantages."""

from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.modules import MLP, ValueOperator
from torchrl.objectives.value import GAE

import rlnb
from rlnb.lab import Candidate

GAMMA, LAMBDA = 0.99, 0.95


def make_batch(
    envs: int, steps: int, episode: float = 100, device: torch.device | str = "cpu"
) -> TensorDict:
    """Random steps in episodes of that mean length, of which half end by a time limit."""
    value, next_value, reward = torch.randn(3, envs, steps, 1, device=device)
    observation, next_observation = torch.randn(2, envs, steps, 8, device=device)
    chance = torch.rand(envs, steps, 1, device=device) * episode
    following = {"observation": next_observation, "state_value": next_value, "reward": reward}
    following |= {"done": chance < 1, "terminated": chance < 0.5}
    entries = {"observation": observation, "state_value": value, "next": following}
    return TensorDict(entries, [envs, steps])


def estimators(
    envs: int, steps: int, episode: float = 100, width: int = 0, device: torch.device | str = "cpu"
) -> dict[str, Any]:
    """GAE in each of TorchRL's modes and in rlnb. With `width` 0 the batch holds the values."""
    batch = make_batch(envs, steps, episode, device)
    critic = ValueOperator(MLP(8, 1, num_cells=[width] * 2, device=device)) if width else None
    options = {"gamma": GAMMA, "lmbda": LAMBDA, "value_network": critic, "device": device}
    modes = {
        "torchrl loop": GAE(**options, vectorized=False),
        "torchrl vectorized": GAE(**options, vectorized=True),
        "rlnb": rlnb.GAE(**options),
    }
    return {
        name: Candidate(partial(gae, batch), result=lambda done: done["advantage"])
        for name, gae in modes.items()
    }


def close(expected: Tensor, actual: Tensor) -> bool:
    """Sums of many terms of either sign round differently when added in another order."""
    return torch.allclose(expected, actual, rtol=1e-4, atol=1e-4)
