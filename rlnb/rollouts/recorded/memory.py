"""Memory that is laid out once: for the input of a recorded step, and for a batch."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlnb._internals.containers import (
    batch_size_of,
    device_of,
    entries_of,
    names_of,
    new_tensordict,
)
from rlnb.explaining import Reason
from rlnb.rollouts.batches.copies import deep_copy

Path = tuple[str, ...]

# The dtypes that NumPy has too.
_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_DTYPES |= {torch.float16, torch.float32, torch.float64}


def leaves(data: Any, path: Path = ()) -> dict[Path, Any]:
    """Everything in ``data`` that is not a plain TensorDict, by its path."""
    if type(data) is not TensorDict:
        return {path: data}
    found = {}
    for key, value in entries_of(data).items():
        if type(value) is TensorDict:
            found.update(leaves(value, (*path, key)))
        else:
            found[(*path, key)] = value
    return found


def is_plain(value: Any) -> bool:
    """Whether it is a tensor that NumPy can view."""
    return (
        type(value) is Tensor
        and value.is_cpu
        and value.dtype in _DTYPES
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_nested)
    )


def data_obstacles(data: TensorDictBase) -> list[Reason]:
    cause = "Only dense tensors on the CPU, without gradients, are replayed."
    odd = [path for path, value in leaves(data).items() if not is_plain(value)]
    return [Reason("/".join(path) or "the data", cause) for path in odd]


def is_like(value: Any, model: Tensor) -> bool:
    return is_plain(value) and value.dtype is model.dtype and value.shape == model.shape


class Inputs:
    """A copy of ``data`` whose tensors stay where they are, and take the values of later steps."""

    def __init__(self, data: TensorDictBase) -> None:
        self.data = deep_copy(data)
        self.tensors = leaves(self.data)
        self.view_as_arrays()

    def view_as_arrays(self) -> None:
        self.arrays = {path: tensor.numpy() for path, tensor in self.tensors.items()}

    def load(self, data: TensorDictBase) -> bool:
        """Take the values of ``data``, unless its keys, shapes or dtypes are others."""
        given, own = leaves(data), self.tensors
        if given.keys() != own.keys():
            return False
        changed = [(path, value) for path, value in given.items() if value is not own[path]]
        if not all(is_like(value, own[path]) for path, value in changed):
            return False
        for path, value in changed:
            self.arrays[path][...] = value.numpy()
        return True


def lay_out(row: TensorDict, dim: int, steps: int, columns: list[np.ndarray]) -> TensorDict:
    """An unwritten batch for ``steps`` rows like ``row``, with time at ``dim``.

    ``columns`` gains a view of each tensor with time first, in the order of ``leaves``.
    """
    entries: dict[str, Any] = {}
    for key, value in entries_of(row).items():
        if type(value) is TensorDict:
            entries[key] = lay_out(value, dim, steps, columns)
            continue
        shape = value.shape
        tensor = entries[key] = value.new_empty((*shape[:dim], steps, *shape[dim:]))
        columns.append(np.rollaxis(tensor.numpy(), dim) if dim else tensor.numpy())
    size = batch_size_of(row)
    names = names_of(row) or [None] * len(size)
    size = torch.Size((*size[:dim], steps, *size[dim:]))
    return new_tensordict(entries, size, device_of(row), [*names[:dim], "time", *names[dim:]])
