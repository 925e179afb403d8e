"""Small operations on tensor collections, shared by hiding, restoring and joining."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDict, UnbatchedTensor, is_tensor_collection, is_tensorclass
from tensordict.utils import is_non_tensor

from rlnb._internals.containers import (
    has_members,
    new_tensorclass_like,
    read,
    read_names,
    rebuild,
    tensorclass_storage,
)
from rlnb.batching._per_row import TensorPerRow


def without(items: Any, dim: int) -> Any:
    """A batch size, or a list of names, less one dimension."""
    return None if items is None else items[:dim] + items[dim + 1 :]


def with_size(batch_size: torch.Size, dim: int, size: int) -> torch.Size:
    return torch.Size((*batch_size[:dim], size, *batch_size[dim:]))


def with_no_name(names: list[str | None] | None, dim: int) -> list[str | None] | None:
    return None if names is None else [*names[:dim], None, *names[dim:]]


def name_of_rows(values: list[Any], dims: list[Any]) -> str | None:
    """What the inputs call the mapped dimension, if those that name it agree."""
    names = set()
    for value, dim in zip(values, dims, strict=True):
        is_group = type(value) is TensorDict or is_tensor_collection(value)
        if is_group and dim is not None and (own := read_names(value)) is not None:
            names.add(own[dim])
    names.discard(None)
    return names.pop() if len(names) == 1 else None


def name_rows(outputs: list[Any], dims: list[Any], name: str | None) -> None:
    """Gives the mapped dimension its name again, in each output that has not used the name."""
    for output, dim in zip(outputs, dims, strict=True) if name else ():
        if dim is not None and is_tensor_collection(output) and name not in output.names:
            output.names = [*output.names[:dim], name, *output.names[dim + 1 :]]


def rebatch(value: Any, batch_size: torch.Size, names: list[str | None] | None) -> Any:
    """One object for all rows, a ``NonTensorData`` or an ``UnbatchedTensor``, for other rows."""
    if isinstance(value, UnbatchedTensor):
        result = value.copy()
        result.batch_size = batch_size
        return result
    return new_tensorclass_like(value, rebuild(None, {}, batch_size, value.device, names))


def leaves(value: Any) -> Iterator[Any]:
    """Every tensor and every non-tensor object in ``value``."""
    if not is_tensor_collection(value):
        yield value
    elif has_members(value):
        for member in value.tensordicts:
            yield from leaves(member)
    elif is_non_tensor(value):
        yield value.data
    elif is_tensorclass(value):
        yield from leaves(tensorclass_storage(value))
    else:
        for _, entry in sorted(read(value).items()):
            yield from leaves(entry)


def are_alike(values: Sequence[Any], dim: int | None = None) -> bool:
    """Whether ``values`` can be joined: no None, one kind and dtype, one shape but for ``dim``."""
    if dim is None and all(type(value) is torch.Tensor for value in values):
        shape, dtype = values[0].shape, values[0].dtype
        return all(value.shape == shape and value.dtype is dtype for value in values)
    first = _outline(values[0], dim)
    return first is not None and all(_outline(value, dim) == first for value in values[1:])


def _outline(value: Any, dim: int | None) -> tuple[Any, ...] | None:
    if value is None or type(value) is TensorPerRow:
        return None
    if type(value) is TensorDict and dim is None:
        return value.batch_size, "group"
    shape = value.shape if dim is None or is_unbatched(value) else without(value.shape, dim)
    if isinstance(value, torch.Tensor):
        return shape, value.dtype
    if is_non_tensor(value):
        return shape, "objects"
    return shape, type(value) if is_tensorclass(value) else "group"


def is_unbatched(value: Any) -> bool:
    return type(value) is not torch.Tensor and isinstance(value, UnbatchedTensor)
