"""Exercises of lesson 15. In each, the first dimension has a row for each member."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from rlnb import lab


def rows_of_each(storage: Tensor, index: Tensor) -> Tensor:
    return storage[torch.arange(len(storage)).unsqueeze(1), index]


def _first_members_index(storage: Tensor, index: Tensor) -> Tensor:
    return storage[:, index[0]]


def _storages() -> list[tuple[Tensor, Tensor]]:
    return [(torch.rand(members, 5, 2), torch.randint(5, (members, 3))) for members in (2, 40)]


def _any_storage(draw: Any) -> tuple[Tensor, Tensor]:
    members, rows, batch = draw.integer(1, 4), draw.integer(1, 6), draw.integer(1, 4)
    index = [[draw.integer(0, rows - 1) for _ in range(batch)] for _ in range(members)]
    return draw.stored(members, rows, *draw.shape()), torch.tensor(index)


sampling = lab.Exercise(
    rows_of_each,
    _storages,
    inputs=_any_storage,
    unchanged=["storage", "index"],
    rules=[lab.no_loop],
    mistakes={_first_members_index: "Each member has drawn other rows."},
)


def clip_each(gradients: Tensor, limit: float) -> Tensor:
    lengths = gradients.norm(dim=1, keepdim=True)
    return gradients * torch.where(lengths > limit, limit / lengths, 1)


def _one_norm_for_all(gradients: Tensor, limit: float) -> Tensor:
    return gradients * limit / gradients.norm().clamp(min=limit)


def _gradients() -> list[tuple[Tensor, float]]:
    return [(torch.tensor([[3.0, 4.0], [0.3, 0.4]]), 1.0), (torch.randn(40, 3), 0.5)]


def _any_gradients(draw: Any) -> tuple[Tensor, float]:
    gradients = draw.tensor(draw.integer(1, 4), draw.length(100))
    return gradients * ~draw.flags(len(gradients), 1), draw.choice(1.0, 0.25, 8.0, 0.0, torch.inf)


clipping = lab.Exercise(
    clip_each,
    _gradients,
    inputs=_any_gradients,
    unchanged=["gradients"],
    rules=[lab.no_loop],
    mistakes={_one_norm_for_all: "One norm for all lets one member's gradient shrink another's."},
)


def linear_of_each(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.baddbmm(bias.unsqueeze(1), x, weight.mT)


def _first_members_bias(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x @ weight.mT + bias[0]


def _layer(members: int, batch: int = 2, inputs: int = 3, outputs: int = 4) -> tuple[Tensor, ...]:
    shapes = (batch, inputs), (outputs, inputs), (outputs,)
    return tuple(torch.randn(members, *shape) for shape in shapes)


def _any_layer(draw: Any) -> tuple[Tensor, ...]:
    members, batch, inputs, outputs = (draw.integer(1, 4) for _ in range(4))
    shapes = (batch, inputs), (outputs, inputs), (outputs,)
    return tuple(draw.tensor(members, *shape).requires_grad_() for shape in shapes)


def _contenders(answer: Any) -> dict[str, Any]:
    layer = _layer(32, 16, 16, 16)
    return {"yours": partial(answer, *layer), "rlnb": partial(linear_of_each, *layer)}


linear = lab.Exercise(
    linear_of_each,
    lambda: [_layer(2), _layer(40)],
    inputs=_any_layer,
    unchanged=["x", "weight", "bias"],
    gradients=True,
    rules=[lab.no_loop, lab.at_most(allocations=1)],
    mistakes={_first_members_bias: "Each member has a bias of its own."},
    contenders=_contenders,
)
