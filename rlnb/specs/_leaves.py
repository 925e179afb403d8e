"""The conversions of a single entry. ``spec`` is of one of TorchRL's own classes, or None."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor
from torchrl.data import Binary, Categorical, MultiCategorical, MultiOneHot, NonTensor, OneHot

from rlnb.specs._checks import check_leaf, with_variable_dim
from rlnb.specs._containers import stack_values
from rlnb.specs._discrete import category_count, shared_sizes
from rlnb.specs._errors import OutOfSpecError
from rlnb.specs._plan import COMMON_DTYPES

__all__ = ["as_array", "as_indices", "as_one_hot", "stack_arrays"]

_NUMPY_FLOATS = (torch.float32, torch.float64, torch.float16)


def as_indices(spec: Any, value: Any) -> Any:
    kind = type(spec)
    if kind is not OneHot and kind is not MultiOneHot:
        return value
    _require_tensor(value)
    if not value.ndim or value.shape[-1] != spec.shape[-1]:
        raise OutOfSpecError(
            f"One-hot codes of this spec end in a dimension of size {spec.shape[-1]}, "
            f"but the value has shape {tuple(value.shape)}."
        )
    if value.dtype is torch.bool:
        value = value.view(dtype=torch.uint8)  # argmax refuses booleans; a view copies nothing
    elif value.dtype not in COMMON_DTYPES:
        value = value.float()
    if kind is OneHot:
        return value.argmax(-1)
    parts = value.split_with_sizes([box.n for box in spec.space.boxes], -1)
    return torch.stack([part.argmax(-1) for part in parts], -1)


def as_one_hot(spec: Any, value: Any) -> Any:
    kind = type(spec)
    if kind not in (Categorical, Binary, MultiCategorical):
        return value
    _require_tensor(value)
    if kind is MultiCategorical:
        index, sizes = with_variable_dim(spec, value), shared_sizes(spec)
        if index.shape[-1:] != spec.shape[-1:]:
            check_leaf(spec, value.to(spec.dtype))
        if sizes is None:  # the rows have codes of different lengths
            dim = value.ndim - spec.ndim
            rows = zip(spec.unbind(0), value.unbind(dim), strict=True)
            return stack_values([as_one_hot(*row) for row in rows], dim)
    else:
        index, sizes = value.unsqueeze(-1), [category_count(spec)]
    index, size = index.long(), (*index.shape[:-1], sum(sizes))
    codes = torch.zeros(size=size, dtype=torch.bool, device=value.device)
    try:
        if len(sizes) == 1:
            return codes.scatter_(-1, index, 1)
        # A scatter for each variable, so that a wrong index cannot land in its neighbour's code.
        parts = codes.split_with_sizes(sizes, -1)
        for part, column in zip(parts, index.split(1, -1), strict=True):
            part.scatter_(-1, column, 1)
    except RuntimeError:
        check_leaf(spec, value.to(spec.dtype))  # names the index, if one was out of range
        raise
    return codes


def as_array(spec: Any, value: Any) -> Any:
    kind = type(spec)
    if kind is NonTensor:
        return value
    if kind is OneHot or kind is MultiOneHot:
        indices = as_indices(spec, value).numpy(force=True)
        if kind is MultiOneHot or not spec.use_register:
            return indices
        labels = spec.space.register.inverse()
        return np.array([labels[index] for index in indices.flat]).reshape(indices.shape)
    if not isinstance(value, Tensor):
        if is_non_tensor(value):
            return value
        if not is_tensor_collection(value):
            _require_tensor(value)
        return {key: as_array(None, entry) for key, entry in value.items()}
    if value.dtype not in _NUMPY_FLOATS and value.dtype.is_floating_point:
        value = value.float()
    return value.numpy(force=True)


def stack_arrays(members: Sequence[Any], dim: int) -> Any:
    """One array where the members agree; otherwise a list, with None where a key is missing."""
    present = [member for member in members if member is not None]
    if all(isinstance(member, dict) for member in present):
        keys = dict.fromkeys(key for member in present for key in member)
        return {
            key: stack_arrays([(member or {}).get(key) for member in members], dim) for key in keys
        }
    if all(is_non_tensor(member) for member in members):
        return stack_values(members, dim)
    shapes = {member.shape if isinstance(member, np.ndarray) else None for member in members}
    return np.stack(members, dim) if len(shapes) == 1 and None not in shapes else list(members)


def _require_tensor(value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"Expected a tensor, but got {type(value).__name__}. spec.encode(value) makes one."
        )
