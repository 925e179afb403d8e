"""Reading and building tensordict's containers without their per-entry checks.

A plain ``TensorDict`` is a dict, a batch size, a device and dimension names. Its public methods
parse the key and validate the value on every call, which is wasted on entries that came out of
another TensorDict. These helpers reach the four parts directly. Unless they say otherwise they are
for the exact types, ``type(x) is TensorDict`` and ``type(x) is LazyStackedTensorDict``: a subclass
may store its entries in another way.

They are functions, and spell out ``object.__new__``, because ``torch.compile`` cannot trace an
``operator.attrgetter``, nor an alias of that method in torch 2.11.
"""

from typing import Any

import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    TypedTensorDict,
    is_tensor_collection,
    is_tensorclass,
)
from tensordict.nn import TensorDictParams
from tensordict.utils import is_non_tensor

__all__ = [
    "batch_size_of",
    "copy_containers",
    "device_of",
    "entries_of",
    "find",
    "has_members",
    "is_locked",
    "is_plain_stack",
    "names_of",
    "new_like",
    "new_stack",
    "new_stack_like",
    "new_tensorclass_like",
    "new_tensordict",
    "read",
    "read_names",
    "rebuild",
    "restack",
    "stack_name_of",
    "tensorclass_extras",
    "tensorclass_fields",
    "tensorclass_storage",
]


def entries_of(data: TensorDict) -> dict[str, Any]:
    """The live dict of entries, non-tensor data still wrapped. Writing to it skips every check."""
    return data._tensordict


def find(data: Any, key: Any) -> Any:
    """``data.get(key, None)`` for any mapping, without parsing a simple key."""
    if type(data) is TensorDict:
        if type(key) is str:
            return data._tensordict.get(key)
        if len(key) == 2 and type(key[0]) is str:
            group = data._tensordict.get(key[0])
            return None if group is None else find(group, key[1])
    return data.get(key, None)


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
    result = object.__new__(TensorDict)
    result._tensordict = entries
    result._batch_size = batch_size
    result._device = device
    result._td_dim_names = names
    return result


def new_like(template: TensorDict, entries: dict[str, Any]) -> TensorDict:
    """``new_tensordict`` with the batch size, device and names of the plain ``template``."""
    result = object.__new__(TensorDict)
    result._tensordict = entries
    result._batch_size = template._batch_size
    result._device = template._device
    result._td_dim_names = template._td_dim_names
    return result


def is_plain_stack(value: Any) -> bool:
    """Whether ``value`` is exactly a lazy stack, has members, and shows them without hooks."""
    return (
        type(value) is LazyStackedTensorDict
        and value._hook_out is None
        and value._hook_in is None
        and len(value.tensordicts) > 0
    )


def new_stack(members: list[Any], stack_dim: int, name: str | None = None) -> LazyStackedTensorDict:
    """A lazy stack of one or more ``members`` on one device; ``stack_dim`` is not negative."""
    return LazyStackedTensorDict._new_lazy_unsafe(
        *members, stack_dim=stack_dim, stack_dim_name=name
    )


def new_stack_like(template: LazyStackedTensorDict, members: list[Any]) -> LazyStackedTensorDict:
    """A lazy stack that takes ``members`` as its own list, shaped like ``template``'s."""
    result = object.__new__(type(template))
    result._is_locked = None  # a lazy stack then asks its members
    result._hook_out = result._hook_in = None
    result.tensordicts = members
    result.stack_dim = template.stack_dim
    result._batch_size = template._batch_size
    result._td_dim_name = template._td_dim_name
    return result


def new_tensorclass_like(template: Any, storage: Any) -> Any:
    """An instance of ``template``'s tensorclass around ``storage``, whose keys are its fields.

    ``__post_init__`` does not run: the values have been through it already.
    """
    extras = template._non_tensordict
    result = object.__new__(type(template))
    object.__setattr__(result, "_tensordict", storage)
    object.__setattr__(
        result, "_non_tensordict", {key: extras[key] for key in extras if key not in storage}
    )
    return result


def tensorclass_fields(instance: Any) -> set[str]:
    return set(instance.__expected_keys__)


def has_members(value: Any) -> bool:
    """Like ``is_plain_stack``, but also for subclasses, such as a stack of non-tensor data."""
    return (
        # The metaclass makes isinstance slow when its answer is no.
        LazyStackedTensorDict in type(value).__mro__
        and value._hook_out is None
        and len(value.tensordicts) > 0
    )


def restack(
    template: LazyStackedTensorDict, members: list[Any], stack_dim: int, name: str | None
) -> LazyStackedTensorDict:
    """``new_stack`` that gives a stack of non-tensor data if ``template`` is non-tensor data."""
    kind = NonTensorStack if template._is_non_tensor else LazyStackedTensorDict
    return kind._new_lazy_unsafe(*members, stack_dim=stack_dim, stack_dim_name=name)


def read(group: Any) -> dict[str, Any]:
    """The entries of any TensorDictBase, to be read only. A lazy stack stacks them."""
    if type(group) is TensorDict:
        return group._tensordict
    if type(group) is TensorDictParams:
        return read(group._param_td)
    return dict(group.items())


def read_names(group: Any) -> list[str | None] | None:
    """``names_of`` for any tensor collection."""
    return group._maybe_names()


def rebuild(
    template: Any,
    entries: dict[str, Any],
    batch_size: torch.Size,
    device: torch.device | None,
    names: list[str | None] | None,
) -> Any:
    """``new_tensordict`` that keeps the class of a TensorDict subclass or a TypedTensorDict.

    Any other ``template`` is a view, a file or a module, and its stand-in is a plain TensorDict.
    """
    if type(template) is TensorDict or not isinstance(template, TensorDict | TypedTensorDict):
        return new_tensordict(entries, batch_size, device, names)
    result = template.empty(batch_size=batch_size, device=device, names=names)
    for key, value in entries.items():
        result._set_str(key, value, inplace=False, validated=True)
    return result


def copy_containers(value: Any) -> Any:
    """``value`` in new, unlocked containers at every depth, around the same tensors and objects."""
    kind = type(value)
    if kind is TensorDict:
        entries = value._tensordict.copy()
        for key, entry in value._tensordict.items():
            if type(entry) is not torch.Tensor:
                entries[key] = copy_containers(entry)
        return new_like(value, entries)
    if kind is NonTensorData and not (value._tensordict._is_shared or value._tensordict._is_memmap):
        result = object.__new__(NonTensorData)
        object.__setattr__(result, "_tensordict", new_like(value._tensordict, {}))
        object.__setattr__(result, "_non_tensordict", value._non_tensordict.copy())
        return result
    if kind is NonTensorStack and has_members(value):
        return new_stack_like(value, [copy_containers(member) for member in value.tensordicts])
    if not is_tensor_collection(value):
        return value
    if has_members(value):
        members = [copy_containers(member) for member in value.tensordicts]
        return restack(value, members, value.stack_dim, value._td_dim_name)
    if is_non_tensor(value):
        return value.copy()
    if is_tensorclass(value):
        return new_tensorclass_like(value, copy_containers(value._tensordict))
    entries = {key: copy_containers(entry) for key, entry in read(value).items()}
    return rebuild(value, entries, value.batch_size, value.device, value._maybe_names())
