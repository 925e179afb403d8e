"""Three pieces of a collector, for the reader to write."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlnb.lab import Exercise


def record_copies(step: Callable[[], dict[str, Any]], steps: int) -> dict[str, Tensor]:
    # `torch.tensor` copies an array. `torch.from_numpy` and `torch.as_tensor` would not.
    rows = [{key: torch.tensor(array) for key, array in step().items()} for _ in range(steps)]
    return {key: torch.stack([row[key] for row in rows]) for key in rows[0]}


class _Simulator:
    """Returns one dict, and overwrites its arrays at every step."""

    def __init__(self, size: int) -> None:
        self.state: dict[str, Any] = {
            "position": np.zeros(size, np.float32),
            "time": np.zeros(1, np.int64),
        }

    def __call__(self) -> dict[str, Any]:
        self.state["time"] += 1
        self.state["position"] += np.arange(1, len(self.state["position"]) + 1)
        return self.state

    def __repr__(self) -> str:
        return "a simulator that overwrites its arrays"


def _simulators() -> Iterator[tuple[Any, ...]]:
    for size, steps in [(1, 1), (1, 3), (2, 2), (3, 7), (5, 20)]:
        yield _Simulator(size), steps


def restart_finished(state: Tensor, fresh: Tensor, done: Tensor) -> Tensor:
    # Broadcasting aligns the last dimensions, and the mask belongs to the first.
    mask = done.reshape(-1, *[1] * (state.ndim - 1))
    return torch.where(mask, fresh, state)


def _states() -> Iterator[tuple[Any, ...]]:
    for shape in [(2,), (2, 1), (2, 2), (3, 2), (3, 3, 3), (1, 4), (5, 2, 4)]:
        state = torch.randint(1, 10, shape).float()
        yield state, -state, torch.arange(shape[0]) % 2 == 0


def _with_its_input(function: Callable[..., Any], state: Tensor, *others: Any) -> dict[str, Any]:
    return {"result": function(state, *others), "state afterwards": state}


def number_trajectories(done: Tensor) -> Tensor:
    envs, steps = done.shape
    ids, unused, columns = torch.arange(envs), envs, []
    for t in range(steps):
        columns.append(ids)
        ended = done[:, t]
        ids = torch.where(ended, unused + ended.cumsum(0) - 1, ids)
        unused += int(ended.sum())
    return torch.stack(columns, 1)


def _flags() -> Iterator[tuple[Any, ...]]:
    yield (torch.tensor([[False, True, False]]),)
    yield (torch.tensor([[False, True, False, False], [True, False, True, False]]),)
    yield (torch.zeros(2, 3, dtype=torch.bool),)
    yield (torch.ones(3, 3, dtype=torch.bool),)
    for envs, steps in [(1, 1), (2, 8), (4, 6), (7, 30)]:
        yield (torch.rand(envs, steps) < 0.3,)


safe_record = Exercise(record_copies, _simulators)
partial_reset = Exercise(restart_finished, _states, run=_with_its_input)
trajectory_ids = Exercise(number_trajectories, _flags)
EXERCISES = [safe_record, partial_reset, trajectory_ids]
