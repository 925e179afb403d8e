"""Whole training loops as workloads. Each call goes on training where the last one stopped."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

import rlnb
from rlnb.benchmarks.agents import ALL_TECHNIQUES, Agent, make_agent, train
from rlnb.benchmarks.peers import Peer, make_sb3, make_sbx
from rlnb.benchmarks.plain_loops import PLAIN
from rlnb.benchmarks.tasks import RECURRENT, Task
from rlnb.lab import Candidate

UPDATES = 16  # in one timed call; PPO makes all 80 of a batch


def weights(module: nn.Module) -> torch.Tensor:
    return nn.utils.parameters_to_vector(module.parameters()).detach()


def outcome(agent: Agent) -> Any:
    """What must agree between the libraries after a first call from the same seed."""
    if agent.task.name == RECURRENT.name:
        # rlnb's recurrent target sees the first observation and TorchRL's does not (lesson 7),
        # so the weights part at the first update. What was collected before it must agree.
        kept = agent.buffer[:].select("observation", "action", "logits", ("next", "reward"))
        return torch.cat([kept[key].flatten() for key in sorted(kept.keys(True, True), key=str)])
    return weights(agent.policy)


def same_outcome(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    """Whether they differ by under a hundredth of one Adam step, on average."""
    # Adam divides by the size of a gradient, which magnifies rounding in the few near zero.
    return bool((actual - expected).abs().mean() < 1e-5)


def training(
    task: Task,
    use: Collection[str],
    updates: int,
    wrap: Callable[[Any], Any] = lambda update: update,
) -> Candidate:
    """A call that trains one agent for that many updates, its random frames already behind it."""
    agent = train(make_agent(task, use), task.random_frames)
    agent.update = wrap(agent.update)
    return Candidate(partial(train, agent, task.frames_for(updates)), result=outcome)


def floor(task: Task, updates: int) -> Candidate:
    """The same call in plain PyTorch. It draws other random numbers, so it is not checked."""
    agent = PLAIN[task.algorithm](task)
    agent.train(task.random_frames)
    return Candidate(partial(agent.train, task.frames_for(updates)), check=False)


def _peer(make: Callable[[Task], Peer], task: Task, updates: int) -> Candidate:
    _, train_peer = make(task)
    train_peer(task.random_frames)
    return Candidate(partial(train_peer, task.frames_for(updates)), check=False)


def stock_modes(task: Task) -> dict[str, Task]:
    """Each way in which stock TorchRL can run the task. The faster is the baseline."""
    modes = {"torchrl": task}
    if task.vmap:  # DQN has a single critic, and vmap cannot run the recurrent agent's LSTMs.
        modes["torchrl deactivate_vmap"] = replace(task, vmap=False)
    if task.on_policy:
        modes["torchrl functional=False"] = replace(task, functional=False)
    return modes


def loop_candidates(task: Task, updates: int = UPDATES) -> dict[str, Candidate]:
    """The contenders that need no compiler."""
    candidates = {name: training(mode, (), updates) for name, mode in stock_modes(task).items()}
    candidates["rlnb"] = training(task, ALL_TECHNIQUES, updates)
    if task.name != RECURRENT.name and find_spec("stable_baselines3"):
        candidates["sb3"] = _peer(make_sb3, task, updates)
    return candidates | {"floor plain PyTorch": floor(task, updates)}


def _with_compiled_loss(update: partial[None]) -> partial[None]:
    """Compiling the optimizer and the target update as well makes these loops slower."""
    loss, *others = update.args
    return partial(update.func, torch.compile(loss), *others)


def compiled_candidates(task: Task, updates: int = UPDATES) -> dict[str, Candidate]:
    """The contenders that compile. They do so in their first call, which is not timed."""
    candidates = {name: training(mode, (), updates) for name, mode in stock_modes(task).items()}
    others = [name for name in ALL_TECHNIQUES if name != "capture"]
    candidates["rlnb"] = training(task, others, updates, partial(rlnb.capture, compile=True))
    # Forget earlier rows, whose versions of the same functions would count toward a limit.
    torch.compiler.reset()
    compiled = training(replace(task, functional=False), (), updates, _with_compiled_loss)
    candidates["torch.compile"] = replace(compiled, check=False)  # it draws other random numbers
    if find_spec("sbx"):
        candidates["sbx"] = _peer(make_sbx, task, updates)
    return candidates
