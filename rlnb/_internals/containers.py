"""Reading and building tensordict's containers without their per-entry checks.

A plain ``TensorDict`` is a dict, a batch size, a device and dimension names. Its public methods
parse the key and validate the value on every call, which is wasted on entries that came out of
another TensorDict. These helpers reach the four parts directly. They are for the exact types,
``type(x) is TensorDict`` and ``type(x) is LazyStackedTensorDict``: a subclass may store its
entries in another way.

They are functions because ``torch.compile`` cannot trace an ``operator.attrgetter``.
"""

from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict

__all__ = [
    "batch_size_of",
    "device_of",
    "entries_of",
    "is_locked",
    "is_plain_stack",
    "names_of",
    "new_like",
    "new_stack",
    "new_stack_like",
    "new_tensorclass_like",
    "new_tensordict",
    "stack_name_of",
    "tensorclass_extras",
    "tensorclass_storage",
]

_allocate = object.__new__


def entries_of(data: TensorDict) -> dict[str, Any]:
    """The live dict of entries, non-tensor data still wrapped. Writing to it skips every check."""
    return data._tensordict


def batch_size_of(data: TensorDict) -> torch.Size:
    return data._batch_size


def device_of(data: TensorDict) -> torch.device | None:
    return data._device


def names_of(data: TensorDict) -> list[str | None] | None:
    """The dimension names, or None. tensordict never edits this list, so it may be shared."""
    return data._td_dim_names


def is_locked(data: TensorDict) -> bool:
    return data._is_locked


def stack_name_of(stack: LazyStackedTensorDict) -> str | None:
    """The name of a lazy stack's own dimension. The other names belong to its members."""
    return stack._td_dim_name


def tensorclass_storage(instance: Any) -> Any:
    """The TensorDict, or lazy stack, inside a tensorclass."""
    return instance._tensordict


def tensorclass_extras(instance: Any) -> dict[str, Any]:
    """The fields that a tensorclass keeps outside of its storage."""
    return instance._non_tensordict


def new_tensordict(
    entries: dict[str, Any],
    batch_size: torch.Size,
    device: torch.device | None = None,
    names: list[str | None] | None = None,
) -> TensorDict:
    """An unlocked TensorDict that takes ``entries`` as its own dict, without a copy or a check.

    The caller vouches that keys are strings, that values are tensors or tensor collections whose
    shapes start with ``batch_size`` (a ``torch.Size``), and that they are on ``device``, if any.
    """
    result = _allocate(TensorDict)
    result._tensordict = entries
    result._batch_size = batch_size
    result._device = device
    result._td_dim_names = names
    return result


def new_like(template: TensorDict, entries: dict[str, Any]) -> TensorDict:
    """``new_tensordict`` with the batch size, device and names of the plain ``template``."""
    result = _allocate(TensorDict)
    result._tensordict = entries
    result._batch_size = template._batch_size
    result._device = template._device
    result._td_dim_names = template._td_dim_names
    return result


def is_plain_stack(value: object) -> bool:
    """Whether ``value`` is exactly a lazy stack, has members, and shows them without hooks."""
    return (
        type(value) is LazyStackedTensorDict
        and value._hook_out is None
        and value._hook_in is None
        and bool(value.tensordicts)
    )


def new_stack(members: list[Any], stack_dim: int, name: str | None = None) -> LazyStackedTensorDict:
    """A lazy stack of one or more ``members`` on one device; ``stack_dim`` is not negative."""
    return LazyStackedTensorDict._new_lazy_unsafe(
        *members, stack_dim=stack_dim, stack_dim_name=name
    )


def new_stack_like(template: LazyStackedTensorDict, members: list[Any]) -> LazyStackedTensorDict:
    """A lazy stack that takes ``members`` as its own list, shaped like ``template``'s."""
    result = _allocate(LazyStackedTensorDict)
    result._is_locked = None  # a lazy stack then asks its members
    result._hook_out = result._hook_in = None
    result.tensordicts = members
    result.stack_dim = template.stack_dim
    result._batch_size = template._batch_size
    result._td_dim_name = template._td_dim_name
    return result


def new_tensorclass_like(template: Any, storage: Any) -> Any:
    """An instance of ``template``'s tensorclass around ``storage``, with its other fields."""
    extras = {
        name: value for name, value in template._non_tensordict.items() if name not in storage
    }
    return type(template)._from_tensordict(storage, extras)
