"""One training loop for every task, with a switch for each technique."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import EGreedyModule
from torchrl.objectives import LossModule, SoftUpdate

import rlnb
from rlnb.lessons.whole_loop._tasks import Task

TECHNIQUES = ("SoftUpdate", "collect", "non_functional")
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
    updater: Any
    frames: int = 0


def make_agent(task: Task, use: Collection[str] = (), seed: int = 0) -> Agent:
    """Seed torch and build an agent from stock TorchRL, but for the techniques named in `use`."""
    if isinstance(use, str) or not set(use) <= set(TECHNIQUES):
        raise ValueError(f"use is a list of names out of {TECHNIQUES}; got {use!r}.")
    torch.manual_seed(seed)
    env, policy, loss, exploration = task.build(task)
    env.set_seed(seed)
    loss.make_value_estimator(gamma=task.gamma)

    if "non_functional" in use:
        loss = rlnb.non_functional(loss)
    updater = (rlnb.SoftUpdate if "SoftUpdate" in use else SoftUpdate)(loss, tau=task.tau)
    stock_collector = partial(Collector, auto_register_policy_transforms=False)
    collector = (rlnb.collect if "collect" in use else stock_collector)(
        env, policy, frames_per_batch=task.frames_per_batch, init_random_frames=task.random_frames
    )

    # A batch of envs yields one episode each, which the buffer stores as one item.
    item_frames = task.frames_per_batch // env.batch_size.numel() if env.batch_size else 1
    storage = LazyTensorStorage(CAPACITY // item_frames)
    buffer = ReplayBuffer(storage=storage, batch_size=task.batch_size)
    optimizer = torch.optim.Adam(loss.parameters(), task.learning_rate, fused=True)
    return Agent(task, policy, exploration, iter(collector), buffer, loss, optimizer, updater)


def backward(losses: TensorDictBase) -> None:
    first, *others = (value for key, value in losses.items() if key.startswith("loss"))
    sum(others, first).backward()


def train(agent: Agent, frames: int) -> Agent:
    """Collect at least `frames` more frames, and learn from the buffer after each batch."""
    task, end = agent.task, agent.frames + frames
    while agent.frames < end:
        agent.buffer.extend(next(agent.batches))
        agent.frames += task.frames_per_batch
        if agent.exploration is not None:
            agent.exploration.step(task.frames_per_batch)
        if agent.frames <= task.random_frames:
            continue
        for _ in range(task.updates_per_batch):
            backward(agent.loss(agent.buffer.sample()))
            agent.optimizer.step()
            agent.optimizer.zero_grad()
            agent.updater.step()
    return agent


def evaluate(agent: Agent) -> float:
    """The mean return without exploration. Training goes on as if this had not been called."""
    greedy = set_exploration_type(ExplorationType.DETERMINISTIC)
    with torch.random.fork_rng(devices=[]), torch.no_grad(), greedy:
        return agent.task.evaluate(agent.policy)


def save_checkpoint(agent: Agent, path: str | Path) -> None:
    """Save an agent that uses every technique, in the middle of an episode if need be."""
    # One pickle keeps what is shared: the optimizer's parameters are still the policy's.
    # It is made in memory, so that a part that cannot be pickled leaves the last file whole.
    torch.save((agent, torch.get_rng_state()), pickled := BytesIO())
    Path(path).write_bytes(pickled.getbuffer())


def load_checkpoint(path: str | Path) -> Agent:
    """Restore an agent and torch's random state. Like any pickle, the file must be trusted."""
    agent, random_state = torch.load(path, weights_only=False)
    torch.set_rng_state(random_state)
    return agent
