"""The exercises of lesson 5."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rlnb import lab
from rlnb.batching import loop_map, vmap


def mapped_shape(
    batch_size: list[int], feature_size: list[int], in_dim: int, out_dim: int
) -> list[int]:
    row = list(batch_size)
    size = row.pop(in_dim)
    row.insert(out_dim % len(batch_size), size)  # -1 is the last *batch* dimension
    return row + feature_size


def _shape_cases() -> Iterator[tuple[list[int], list[int], int, int]]:
    for batch in ([2, 3], [2, 3, 4]):
        dims = [*range(len(batch)), *range(-len(batch), 0)]
        for in_dim in dims:
            for out_dim in dims:
                yield list(batch), [7], in_dim, out_dim


def without_vmap(work: lab.Work) -> str | None:
    used = any(code.co_filename.endswith("vmap.py") for code in work.calls)
    return "It calls vmap, which this exercise does without." if used else None


def _counts_feature_dimensions(batch: list[int], feature: list[int], *dims: int) -> list[int]:
    return mapped_shape(batch + feature, [], *dims)


def _inserts_like_a_list(batch: list[int], feature: list[int], in_dim: int, out_dim: int) -> Any:
    row = list(batch)
    row.insert(out_dim, row.pop(in_dim))
    return row + feature


def _asks_vmap(batch: list[int], feature: list[int], *dims: Any) -> list[int]:
    data = TensorDict(x=torch.empty(batch + feature), batch_size=batch)
    return list(vmap(lambda row: row, *dims)(data)["x"].shape)


def _any_shape(draw: lab.Draw) -> tuple[list[int], list[int], int, int]:
    batch = draw.shape(1, 4)
    dims = [*range(len(batch)), *range(-len(batch), 0)]
    return batch, draw.shape(), draw.choice(*dims), draw.choice(*dims)


shape_exercise = lab.Exercise(
    mapped_shape,
    _shape_cases,
    inputs=_any_shape,
    unchanged=["batch_size", "feature_size"],
    rules=[without_vmap],
    mistakes={
        _counts_feature_dimensions: "A negative dimension counts from the last batch dimension.",
        _inserts_like_a_list: "list.insert(-1, x) puts x before the last entry, not after it.",
        _asks_vmap: "Take the size out of the list, and put it back in its new place.",
    },
)


def all_pairs(q: Callable[..., Tensor], states: TensorDict, actions: Tensor) -> Tensor:
    over_actions = vmap(q, in_dims=(None, 0))
    return vmap(over_actions, in_dims=(0, None))(states, actions)


def closeness(state: TensorDict, action: Tensor) -> Tensor:
    """Minus the squared distance from position + action to the goal, for one state."""
    miss = state["position"] + action - state["goal"]
    return -torch.dot(miss, miss)


def _pairs_cases() -> Iterator[tuple[Any, TensorDict, Tensor]]:
    for states, actions in [(2, 2), (2, 3), (5, 1), (1, 4)]:
        data = TensorDict({key: torch.randn(states, 2) for key in ("position", "goal")}, [states])
        yield closeness, data, torch.randn(actions, 2, requires_grad=True)


def alignment(state: TensorDict, action: Tensor) -> Tensor:
    """How far the action points toward the goal, for one state."""
    return torch.dot(action, state["goal"] - state["position"])


def _any_pairs(draw: lab.Draw) -> tuple[Any, TensorDict, Tensor]:
    states, actions, width = draw.shape(3, 3)
    data = {key: draw.tensor(states, width).requires_grad_() for key in ("position", "goal")}
    tried = draw.tensor(actions, width).requires_grad_()
    return draw.choice(closeness, alignment), TensorDict(data, [states]), tried


pairs_exercise = lab.Exercise(
    all_pairs,
    _pairs_cases,
    inputs=_any_pairs,
    trials=30,
    unchanged=["states", "actions"],
    gradients=True,
    rules=[lab.calls("q", at_most=1)],
    mistakes={
        lambda q, *data: loop_map(vmap(q, (None, 0)), (0, None))(*data): (
            "Map over the states too: vmap(vmap(q, ...), ...)."
        ),
        lambda *case: all_pairs(*case).T: "The outer map gives the first dimension.",
        lambda q, *data: vmap(q)(
            *data
        ): "One map pairs row i with row i. None holds an input still.",
        lambda *case: all_pairs(*case).detach(): "An actor learns through this table's gradient.",
    },
)


def gradient_norms(weight: Tensor, batch: TensorDict) -> Tensor:
    def loss(weight: Tensor, row: TensorDict) -> Tensor:
        return (row["obs"] @ weight - row["target"]) ** 2

    return vmap(lambda row: torch.func.grad(loss)(weight, row).norm())(batch)


def _regression(rows: int, width: int) -> tuple[Tensor, TensorDict]:
    batch = TensorDict(obs=torch.randn(rows, width), target=torch.randn(rows), batch_size=[rows])
    return torch.randn(width), batch


def _gradient_cases() -> Iterator[tuple[Tensor, TensorDict]]:
    return (_regression(*size) for size in [(1, 2), (2, 2), (3, 3), (40, 4)])


def _one_backward_pass_each(weight: Tensor, batch: TensorDict) -> Tensor:
    weight = weight.detach().requires_grad_()
    losses = ((row["obs"] @ weight - row["target"]) ** 2 for row in batch)
    return torch.stack([torch.autograd.grad(loss, weight)[0].norm() for loss in losses])


def _never_zeroes(weight: Tensor, batch: TensorDict) -> Tensor:
    errors = batch["obs"] @ weight - batch["target"]
    return (2 * errors[:, None] * batch["obs"]).cumsum(0).norm(dim=1)


def _minibatch(answer: Callable[..., Tensor]) -> dict[str, Any]:
    case = _regression(256, 16)
    ways = {"naive loop": _one_backward_pass_each, "yours": answer, "rlnb vmap": gradient_norms}
    return {name: partial(way, *case) for name, way in ways.items()}


def _any_regression(draw: lab.Draw) -> tuple[Tensor, TensorDict]:
    rows, width = draw.length(50), draw.integer(1, 5)
    batch = TensorDict(obs=draw.tensor(rows, width), target=draw.tensor(rows), batch_size=[rows])
    return draw.tensor(width), batch


gradient_exercise = lab.Exercise(
    gradient_norms,
    _gradient_cases,
    inputs=_any_regression,
    trials=30,
    unchanged=["weight", "batch"],
    rules=[lab.no_loop, lab.at_most(operations=60)],
    contenders=_minibatch,
    mistakes={
        _never_zeroes: "`.grad` adds up: each row's gradient includes those before it.",
        lambda *case: gradient_norms(*case) / 2: "The derivative of a square has a factor of 2.",
        _one_backward_pass_each: "Write the gradient of one row with torch.func.grad, and map it.",
    },
)
