"""The exercises of lesson 8."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlnb import lab
from rlnb.rollouts.recorded.replaying import replay_steps


def record_copies(step: Callable[[], dict[str, Any]], steps: int) -> dict[str, Tensor]:
    # `torch.tensor` copies an array. `torch.from_numpy` and `torch.as_tensor` would not.
    rows = [{key: torch.tensor(array) for key, array in step().items()} for _ in range(steps)]
    return {key: torch.stack([row[key] for row in rows]) for key in rows[0]}


class _Simulator:
    """Adds to its arrays at every step. Unless it `rebinds`, it returns the same ones each time."""

    def __init__(self, state: dict[str, Any], rebinds: bool = False) -> None:
        self.state, self.rebinds, self.calls = state, rebinds, 0

    def __call__(self) -> dict[str, Any]:
        self.calls += 1
        if self.rebinds:
            self.state = {key: array.copy() for key, array in reversed(self.state.items())}
        for array in self.state.values():
            array += np.arange(1, array.size + 1).reshape(array.shape).astype(array.dtype)
        return self.state

    def __repr__(self) -> str:
        habit = "returns new arrays" if self.rebinds else "overwrites its arrays"
        return f"a simulator that {habit}, and starts from {self.state}"


def _point(size: int) -> _Simulator:
    return _Simulator({"position": np.zeros(size, np.float32), "time": np.zeros(1, np.int64)})


def _simulators() -> Iterator[tuple[Any, ...]]:
    for size, steps in [(1, 1), (1, 3), (2, 2), (3, 7), (5, 20)]:
        yield _point(size), steps


def _any_simulator(draw: lab.Draw) -> tuple[Any, ...]:
    dtypes = {"position": np.float32, "time": np.int64, "energy": np.float64, "pixels": np.uint8}
    keys = draw.some(dtypes, fewest=1)
    state = {key: draw.tensor(*draw.shape()).abs().numpy().astype(dtypes[key]) for key in keys}
    return _Simulator(state, rebinds=draw.flag()), draw.length(50)


def _record(function: Callable[..., Any], step: _Simulator, steps: int) -> Any:
    result = function(step, steps)
    if step.calls != steps:
        raise lab.Disagreement(f"It called `step` {step.calls} times, and `steps` is {steps}.")
    return result


def restart_finished(state: Tensor, fresh: Tensor, done: Tensor) -> Tensor:
    # Broadcasting aligns the last dimensions, and the mask belongs to the first.
    mask = done.reshape(-1, *[1] * (state.ndim - 1))
    return torch.where(mask, fresh, state)


def _states() -> Iterator[tuple[Any, ...]]:
    for shape in [(2,), (2, 1), (2, 2), (3, 2), (3, 3, 3), (1, 4), (5, 2, 4), (24, 2)]:
        state = torch.randint(1, 10, shape).float()
        yield (
            state.clone().requires_grad_(),
            (-state).requires_grad_(),
            torch.arange(shape[0]) % 2 == 0,
        )
    blown_up = torch.tensor([[1.0], [torch.inf]], requires_grad=True)  # which ended its episode
    yield blown_up, torch.zeros(2, 1, requires_grad=True), torch.tensor([False, True])


def _any_states(draw: lab.Draw) -> tuple[Any, ...]:
    """What is not chosen may be anything, such as NaN."""
    shape = draw.shape(1, 4)
    state, fresh, done = draw.tensor(*shape), draw.tensor(*shape), draw.flags(shape[0])
    if draw.flag():
        state[done], fresh[~done] = torch.nan, torch.nan
    return state.requires_grad_(), fresh.requires_grad_(), done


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


def _without_copies(step: Any, steps: int) -> dict[str, Tensor]:
    rows = [{key: torch.as_tensor(array) for key, array in step().items()} for _ in range(steps)]
    return {key: torch.stack([row[key] for row in rows]) for key in rows[0]}


def _restart_in_place(state: Tensor, fresh: Tensor, done: Tensor) -> Tensor:
    state[done] = fresh[done]
    return state


def _restart_by_arithmetic(state: Tensor, fresh: Tensor, done: Tensor) -> Tensor:
    mask = done.reshape(-1, *[1] * (state.ndim - 1))
    return mask * fresh + ~mask * state


def _restart_one_by_one(state: Tensor, fresh: Tensor, done: Tensor) -> Tensor:
    return torch.stack([fresh[i] if done[i] else state[i] for i in range(len(done))])


def record_in_place(step: Callable[[], dict[str, Any]], steps: int) -> dict[str, Tensor]:
    first = step()
    columns = {key: np.empty((steps, *array.shape), array.dtype) for key, array in first.items()}
    for t in range(steps):
        for key, array in (step() if t else first).items():
            columns[key][t] = array  # an assignment copies
    return {key: torch.from_numpy(column) for key, column in columns.items()}


def _all_as_floats(step: Any, steps: int) -> dict[str, Tensor]:
    return {key: column.float() for key, column in record_in_place(step, steps).items()}


def _wastes_a_step(step: Any, steps: int) -> dict[str, Tensor]:
    step()
    return record_in_place(step, steps)


def _by_replay_steps(simulator: _Simulator, steps: int) -> dict[str, Tensor]:
    state = simulator.state
    columns = {key: np.empty((steps, *array.shape), array.dtype) for key, array in state.items()}
    row = [(state[key], column) for key, column in columns.items()]
    replay_steps(simulator, row, [], [], 0, steps)  # type: ignore[arg-type]
    return {key: torch.from_numpy(column) for key, column in columns.items()}


def _record_race(answer: Callable[..., Any]) -> dict[str, Callable[[], Any]]:
    runs = {"yours": answer, "rlnb": _by_replay_steps}
    return {name: partial(lambda run: run(_point(3), 200), run) for name, run in runs.items()}


safe_record = lab.Exercise(
    record_copies,
    _simulators,
    run=_record,
    inputs=_any_simulator,
    mistakes={
        _without_copies: "Every row still points at the simulator's arrays.",
        _all_as_floats: "Keep each array's dtype.",
    },
)

partial_reset = lab.Exercise(
    restart_finished,
    _states,
    inputs=_any_states,
    unchanged=["state", "fresh", "done"],
    gradients=True,
    rules=[lab.no_loop],
    mistakes={
        lambda state, fresh, done: torch.where(done, fresh, state): (
            "Broadcasting aligns the last dimensions, and the flags belong to the first."
        ),
        lambda state, fresh, done: _restart_in_place(state.detach(), fresh.detach(), done): (
            "Make a new tensor: the old one holds the episode's last observation."
        ),
        _restart_by_arithmetic: "Zero times infinity is NaN. Select, and do not multiply.",
        _restart_one_by_one: "One masked operation serves all the envs.",
    },
)

trajectory_ids = lab.Exercise(
    number_trajectories,
    _flags,
    inputs=lambda draw: (draw.flags(draw.integer(1, 6), draw.length(100)),),
    unchanged=["done"],
    mistakes={
        lambda done: done.cumsum(1) - done.long(): "No two envs may have the same id.",
        lambda done: number_trajectories(done.roll(-1, 1)): (
            "The step that is done still belongs to the old episode."
        ),
    },
)

fast_record = lab.Exercise(
    record_in_place,
    _simulators,
    run=_record,
    inputs=_any_simulator,
    rules=[lab.at_most(operations=8)],
    mistakes={
        record_copies: "Lay out one NumPy array for each key, and assign each step to its row.",
        _all_as_floats: "Give each column the dtype of its array.",
        _wastes_a_step: "The step that shows you the shapes is the first row.",
    },
    contenders=_record_race,
)
