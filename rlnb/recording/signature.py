"""A call's arguments, taken apart into tensors and a `form` that holds everything else."""

from collections.abc import Callable
from dataclasses import is_dataclass
from enum import Enum
from functools import cache
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import TensorDict, is_tensor_collection
from torch import Tensor, nn

from rlnb._internals.containers import batch_size_of, device_of, entries_of, is_locked, names_of
from rlnb._internals.recording import bookkeeping_of, torch_settings

Answer = TypeVar("Answer")

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, Enum, np.generic)
_PLAIN_IN_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size)


def cached_by_type(function: Callable[[type], Answer]) -> Callable[[type], Answer]:
    """`functools.cache`, in a form in which mypy accepts a type as the argument."""
    return cache(function)


@cached_by_type
def is_plain(kind: type) -> bool:
    """Whether the values of this type cannot change, and equal ones serve equally well."""
    return issubclass(kind, _PLAIN + _PLAIN_IN_TORCH)


@cached_by_type
def is_record(kind: type) -> bool:
    """Whether this type is data in attributes: a dataclass, a tensorclass or a lazy stack."""
    is_data = is_dataclass(kind) or kind is SimpleNamespace or is_tensor_collection(kind)
    return is_data and kind.__dictoffset__ != 0 and not issubclass(kind, nn.Module)


def fields_of(record: Any) -> dict[str, Any]:
    skipped = bookkeeping_of(record)
    return {name: value for name, value in vars(record).items() if name not in skipped}


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    """All that decides which kernels run on a tensor, short of its values."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad


class Same:
    """Stands for an object in a form, and equals only itself."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is Same and other.value is self.value


class Arguments:
    """Two calls with equal forms differ only in the values that their `tensors` hold."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors: list[Tensor] = []
        self.containers: list[Any] = []  # which the function may write to, or return
        self.objects: list[Any] = []  # such as modules, which are guarded like a closure's
        self._seen: dict[int, int] = {}
        self.form = (
            torch_settings(),
            self._forms(args),
            (kwargs and (tuple(kwargs), self._forms(kwargs.values()))) or None,
        )

    def _forms(self, values: Any) -> tuple[Any, ...]:
        forms: list[Any] = []
        for value in values:
            if type(value) is Tensor and value.layout is torch.strided:
                self.tensors.append(value)
                forms.append(layout_of(value))
            else:
                forms.append(self._form(value))
        return tuple(forms)

    def _form(self, value: Any) -> Any:
        kind: Any = type(value)
        if is_plain(kind):
            return kind, repr(value) if kind is float else value  # 0.0 == -0.0, and nan != nan
        if issubclass(kind, tuple):
            return kind, self._forms(value)
        if not (kind is TensorDict or kind is list or issubclass(kind, dict) or is_record(kind)):
            self.objects.append(value)
            return Same(value)
        if id(value) in self._seen:
            return "again", self._seen[id(value)]
        self._seen[id(value)] = len(self.containers)
        self.containers.append(value)
        if kind is list:
            return kind, self._forms(value)
        if kind is TensorDict:
            entries = entries_of(value)
            return frame_of(value), tuple(entries), self._forms(entries.values())
        entries = value if issubclass(kind, dict) else fields_of(value)
        return kind, tuple(entries), self._forms(entries.values())


def frame_of(data: TensorDict) -> tuple[Any, ...]:
    """All of a TensorDict but its entries."""
    names = names_of(data)
    return batch_size_of(data), device_of(data), names and tuple(names), is_locked(data)
