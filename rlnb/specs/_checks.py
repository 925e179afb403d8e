"""Checking that a value belongs to a leaf spec, with an error that says how it does not."""

from typing import Any

import torch
from torch import Tensor
from torchrl.data import Bounded, Categorical, MultiCategorical, MultiOneHot, OneHot, Unbounded

from rlnb._internals.specs import stored_bounds
from rlnb.specs._discrete import shared_sizes
from rlnb.specs._errors import OutOfSpecError
from rlnb.specs._masks import split_mask
from rlnb.specs._plan import is_stock

__all__ = ["check_leaf", "with_variable_dim"]

_PROJECT = "spec.project(value) gives a value that is inside."


@torch.compiler.disable  # a check branches on values, so there is nothing to compile
def check_leaf(spec: Any, value: Any) -> None:
    """Raise ``OutOfSpecError`` unless ``value``, a sample or a batch of them, is in ``spec``."""
    if is_stock(spec, "is_in") and isinstance(spec, (Bounded, Unbounded, Categorical, OneHot)):
        fault = _fault(spec, value)
    else:
        fault = None if spec.is_in(value) else "Its is_in method refuses it."
    if fault is not None:
        raise OutOfSpecError(f"The value is outside its {type(spec).__name__} spec. {fault}")


def with_variable_dim(spec: Any, value: Tensor) -> Tensor:
    """Restore the dimension that ``MultiCategorical`` drops from samples of a lone variable."""
    return value.unsqueeze(-1) if spec.shape == (1,) and value.shape[-1:] != (1,) else value


def _fault(spec: Any, value: Any) -> str | None:
    if not isinstance(value, Tensor):
        return f"Its type is {type(value).__name__}. spec.encode(value) makes a tensor."
    if value.dtype != spec.dtype:
        return f"Its dtype is {value.dtype}; convert it to {spec.dtype}."
    if isinstance(spec, MultiCategorical):
        value = with_variable_dim(spec, value)
    # As in TorchRL, a dimension of size 1 in the spec broadcasts.
    sizes = zip(reversed(spec.shape), reversed(value.shape), strict=False)
    if value.ndim < len(spec.shape) or any(want not in (got, 1, -1) for want, got in sizes):
        return f"Its shape is {tuple(value.shape)}, and must end in {tuple(spec.shape)}."
    if isinstance(spec, Unbounded) or not value.numel():
        return None
    if isinstance(spec, Bounded):
        low, high = (_comparable(bound.to(value.device)) for bound in stored_bounds(spec))
        number = _comparable(value)
        return _first_outside(value, (number >= low) & (number <= high), "is out of bounds")
    if isinstance(spec, OneHot):
        return _one_hot_fault(spec, value)
    return _index_fault(spec, value)


def _comparable(value: Tensor) -> Tensor:
    """``value`` in the same order, in a dtype that torch can compare."""
    if value.dtype == torch.uint64:
        return value.long() ^ -(2**63)
    if value.dtype in (torch.uint16, torch.uint32):
        return value.long()
    return value.float() if value.is_floating_point() and value.itemsize == 1 else value


def _first_outside(value: Tensor, inside: Tensor, reason: str) -> str | None:
    if inside.all():
        return None
    position = tuple((~inside).nonzero()[0].tolist())
    where = f" at {list(position)}" if position else ""
    return f"{value.expand_as(inside)[position].item()}{where} {reason}. {_PROJECT}"


def _index_fault(spec: Any, value: Tensor) -> str | None:
    several = isinstance(spec, MultiCategorical)
    if not several and spec.space.n < 0:
        return None  # any number of categories
    index = value.long()
    inside = (index >= 0) & (index < (spec.nvec.to(value.device) if several else spec.n))
    if value.is_floating_point():
        inside &= index == _comparable(value)
    fault = _first_outside(value, inside, "is not one of its categories")
    if fault is not None or spec.mask is None:
        return fault
    if several:
        sizes = torch.tensor(shared_sizes(spec), device=value.device)
        index = index + (sizes.cumsum(0) - sizes)
    else:
        index = index.unsqueeze(-1)
    allowed = spec.mask.to(value.device).expand(*index.shape[:-1], -1).gather(-1, index)
    return _first_outside(value, allowed.view_as(value), "is forbidden by the mask")


def _one_hot_fault(spec: Any, value: Tensor) -> str | None:
    hot = value.bool()
    sizes = [box.n for box in spec.space] if isinstance(spec, MultiOneHot) else [spec.n]
    if (hot is not value and (value != hot.to(value.dtype)).any()) or value.shape[-1] != sum(sizes):
        return f"It must hold {sum(sizes)} zeros and ones. {_PROJECT}"
    if any((part.sum(-1) != 1).any() for part in split_mask(hot, sizes)):
        return f"Each variable needs exactly one hot entry. {_PROJECT}"
    if spec.mask is not None and (hot & ~spec.mask.to(value.device)).any():
        return f"Its hot entry is forbidden by the mask. {_PROJECT}"
    return None
