"""A call's arguments, taken apart into tensors and a signature that holds everything else."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import is_dataclass
from enum import Enum
from functools import cache
from types import MethodType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from tensordict import TensorDict, is_tensor_collection
from torch import Tensor, nn

from rlnb._internals.containers import batch_size_of, device_of, entries_of, is_locked, names_of
from rlnb._internals.recording import bookkeeping_of, torch_settings

Answer = TypeVar("Answer")

_PLAIN = {type(None), type(...), bool, int, float, complex, str, bytes, range}
_PLAIN |= {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}


def cached_by_type(function: Callable[[type], Answer]) -> Callable[[type], Answer]:
    """`functools.cache`, in a form in which mypy accepts a type as the argument."""
    return cache(function)


@cached_by_type
def is_plain(kind: type) -> bool:
    """Whether the values of this type cannot change, and equal ones serve equally well."""
    return kind in _PLAIN or issubclass(kind, (Enum, np.number, np.bool_, np.str_))


@cached_by_type
def is_record(kind: type) -> bool:
    """Whether this type is data in attributes: a dataclass, a tensorclass or a lazy stack."""
    is_data = is_dataclass(kind) or kind is SimpleNamespace or is_tensor_collection(kind)
    return is_data and kind.__dictoffset__ != 0 and not issubclass(kind, nn.Module)


def contents_of(container: Any) -> Any:
    """The list, or the dict of entries, of something in `Arguments.containers`."""
    if type(container) is TensorDict:
        return entries_of(container)
    if isinstance(container, (list, dict)):
        return container
    skipped = bookkeeping_of(container)
    return {name: value for name, value in vars(container).items() if name not in skipped}


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    """All that decides which kernels run on a tensor, short of its values."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad


def frame_of(data: TensorDict) -> tuple[Any, ...]:
    """All of a TensorDict but its entries."""
    names = names_of(data)
    return batch_size_of(data), device_of(data), names and tuple(names), is_locked(data)


class Same:
    """Stands for an object in a signature. It equals only itself, and does not keep it alive."""

    def __init__(self, value: Any) -> None:
        self.id = id(value)
        self.get = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value

    def __hash__(self) -> int:
        return self.id

    def __eq__(self, other: object) -> bool:
        return type(other) is Same and other.id == self.id and other.get() is self.get()


class Arguments:
    """Two calls with equal signatures differ only in the values that their `tensors` hold."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors: list[Tensor] = []
        self.containers: list[Any] = []  # which the function may write to, or return
        self.objects: list[Any] = []  # such as modules, which are guarded like a closure's
        self.arrays: list[tuple[np.ndarray, Tensor]] = []  # each with the tensor that views it
        self._seen: dict[int, int] = {}
        self.signature = (
            torch_settings(),
            self._of_each(args),
            (kwargs and (tuple(kwargs), self._of_each(kwargs.values()))) or None,
        )

    def _of_each(self, values: Any) -> tuple[Any, ...]:
        parts: list[Any] = []
        for value in values:
            # One with attributes of its own is an object like any other.
            if type(value) is Tensor and value.layout is torch.strided and not value.__dict__:
                self.tensors.append(value)
                parts.append(layout_of(value))
            else:
                parts.append(self._of(value))
        return tuple(parts)

    def _of(self, value: Any) -> Any:
        kind: Any = type(value)
        if is_plain(kind):  # 0.0 == -0.0, and nan != nan
            return kind, repr(value) if isinstance(value, (float, np.floating)) else value
        if kind is slice:
            return kind, self._of_each((value.start, value.stop, value.step))
        if kind is MethodType:
            return kind, self._of_each((value.__func__, value.__self__))
        if not (kind is TensorDict or _counts_by_value(value)):
            self.objects.append(value)
            return Same(value)
        if issubclass(kind, tuple):
            return kind, self._of_each(value)
        if id(value) in self._seen:
            return "again", self._seen[id(value)]
        self._seen[id(value)] = len(self.containers)
        self.containers.append(value)
        if kind is np.ndarray:
            self.arrays.append((value, tensor := torch.from_numpy(value)))
            return kind, self._of_each([tensor])
        entries = contents_of(value)
        if kind is list:
            return kind, self._of_each(value)
        if kind is TensorDict:
            return frame_of(value), tuple(entries), self._of_each(entries.values())
        factory = value.default_factory if isinstance(value, defaultdict) else None
        return kind, self._of_each([factory, *entries, *entries.values()])


def _counts_by_value(value: Any) -> bool:
    kind = type(value)
    if kind is np.ndarray:  # if a tensor can view it
        is_numeric = value.dtype.kind in "biuf" and value.dtype.isnative and value.itemsize <= 8
        is_regular = all(step >= 0 and not step % value.itemsize for step in value.strides)
        return is_numeric and is_regular and value.flags.writeable
    if issubclass(kind, (tuple, dict)):  # unless a subclass holds more than its items
        return not (kind.__dictoffset__ and vars(value)) and not getattr(kind, "__slots__", ())
    return kind is list or is_record(kind)
