"""A small recurrent DQN, and slices of long episodes to give it."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

from rlnb.lessons import cue_recall as task


def dqn_on_slices(slices: int = 3, length: int = 4) -> tuple[Any, TensorDictBase]:
    """TorchRL's loss, and a flat batch from a `SliceSampler`. The batch stores the RNN's states."""
    policy = QValueActor(task.make_critic(), action_space="categorical")
    loss = DQNLoss(policy, action_space="categorical")
    SoftUpdate(loss, tau=task.TAU)  # or TorchRL warns that there is no updater
    with torch.no_grad():
        steps = task.make_env(policy, envs=4, steps=100).rollout(50, policy)
    steps["episode"] = torch.arange(len(steps)).unsqueeze(-1).expand(steps.shape)
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(steps.numel()),
        sampler=SliceSampler(slice_len=length, traj_key="episode"),
    )
    buffer.extend(steps.reshape(-1))
    return loss, buffer.sample(slices * length)
