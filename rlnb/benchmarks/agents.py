"""One training loop for every task, with a switch for each technique."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from torchrl.modules import EGreedyModule
from torchrl.objectives import LossModule, SoftUpdate
from torchrl.objectives.value import GAE

import rlnb
from rlnb.benchmarks.tasks import LAMBDA, MAX_GRADIENT_NORM, Task

TECHNIQUES = ("SoftUpdate", "collect", "non_functional")  # those that come before lesson 9
ALL_TECHNIQUES = (*TECHNIQUES, "Collector", "ReplayBuffer", "capture", "GAE")
CAPACITY = 50_000  # frames


@dataclass
class Agent:
    task: Task
    policy: nn.Module
    exploration: EGreedyModule | None
    batches: Iterator[TensorDictBase]
    buffer: ReplayBuffer
    loss: LossModule
    optimizer: torch.optim.Optimizer
    updater: Any  # None for an agent without a target network
    advantage: GAE | None
    update: Callable[[TensorDictBase], None]
    frames: int = 0
    collector: Any = None  # of which `batches` is an iterator


def make_agent(task: Task, use: Collection[str] = (), seed: int = 0) -> Agent:
    """Seed torch and build an agent from stock TorchRL, but for the techniques named in `use`."""
    if isinstance(use, str) or not set(use) <= set(ALL_TECHNIQUES):
        raise ValueError(f"use is a list of names out of {ALL_TECHNIQUES}; got {use!r}.")
    torch.manual_seed(seed)
    env, policy, loss, exploration, critic = task.build(task)
    env.set_seed(seed)
    loss.make_value_estimator(gamma=task.gamma)
    if "non_functional" in use:
        loss = rlnb.non_functional(loss)
    collect = partial(
        rlnb.Collector if "Collector" in use else Collector, auto_register_policy_transforms=False
    )
    if "collect" in use and "Collector" not in use:  # the same engine, in a form that pickles
        collect = partial(rlnb.collect)
    collector = collect(
        env, policy, frames_per_batch=task.frames_per_batch, init_random_frames=task.random_frames
    )
    optimizer = torch.optim.Adam(loss.parameters(), task.learning_rate, fused=True)

    updater = advantage = sampler = None
    if task.on_policy:
        advantage = (rlnb.GAE if "GAE" in use else GAE)(
            gamma=task.gamma, lmbda=LAMBDA, value_network=critic, vectorized=True
        )
        # The buffer holds the latest batch alone, and deals it out in a new order in each epoch.
        capacity, sampler = task.frames_per_batch, SamplerWithoutReplacement()
        update = partial(update_on_policy, loss, optimizer)
    else:
        updater = (rlnb.SoftUpdate if "SoftUpdate" in use else SoftUpdate)(loss, tau=task.tau)
        # A batch of envs yields one episode each, which the buffer stores as one item.
        item_frames = task.frames_per_batch // env.batch_size.numel() if env.batch_size else 1
        capacity = CAPACITY // item_frames
        update = partial(update_off_policy, loss, optimizer, updater)
    buffer = (rlnb.ReplayBuffer if "ReplayBuffer" in use else ReplayBuffer)(
        storage=LazyTensorStorage(capacity), sampler=sampler, batch_size=task.batch_size
    )
    parts = policy, exploration, iter(collector), buffer, loss, optimizer, updater, advantage
    return Agent(task, *parts, rlnb.capture(update) if "capture" in use else update, 0, collector)


def backward(losses: TensorDictBase) -> None:
    first, *others = (value for key, value in losses.items() if key.startswith("loss"))
    sum(others, first).backward()


def update_off_policy(
    loss: LossModule, optimizer: Any, updater: Any, batch: TensorDictBase
) -> None:
    backward(loss(batch))
    optimizer.step()
    optimizer.zero_grad()
    updater.step()


def update_on_policy(loss: LossModule, optimizer: Any, batch: TensorDictBase) -> None:
    backward(loss(batch))
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], MAX_GRADIENT_NORM, foreach=True)
    optimizer.step()
    optimizer.zero_grad()


def train(agent: Agent, frames: int) -> Agent:
    """Collect at least `frames` more frames, and learn from the buffer after each batch."""
    task, end = agent.task, agent.frames + frames
    while agent.frames < end:
        batch = next(agent.batches)
        agent.buffer.extend(batch if agent.advantage is None else agent.advantage(batch))
        agent.frames += task.frames_per_batch
        if agent.exploration is not None:
            agent.exploration.step(task.frames_per_batch)
        if agent.frames > task.random_frames:
            for _ in range(task.updates_per_batch):
                agent.update(agent.buffer.sample())
    return agent
