"""Cutting a value into rows or chunks: views of its tensors, in new and unlocked containers.

tensordict's own ``unbind`` hands out the very members of a lazy stack, which a mapped function
could then change, and it drops the name of the stack's dimension.
"""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import is_tensorclass
from tensordict.utils import is_non_tensor

from rlnb._internals.containers import (
    copy_containers,
    has_members,
    new_tensorclass_like,
    read,
    read_names,
    rebuild,
    restack,
    stack_name_of,
    tensorclass_storage,
)
from rlnb.batching._groups import is_unbatched, rebatch, with_size, without
from rlnb.batching._per_row import TensorPerRow, tensor_per_row


def split(value: Any, dim: int, chunk_size: int | None = None) -> Sequence[Any]:
    """The rows of ``value`` along ``dim``, or its chunks, which keep that dimension."""
    if isinstance(value, torch.Tensor) and not (is_unbatched(value) or type(value) is TensorPerRow):
        return value.unbind(dim) if chunk_size is None else value.split(chunk_size, dim)
    if has_members(value):
        return _split_stack(value, dim, chunk_size)
    if is_tensorclass(value) and not is_non_tensor(value):
        parts = split(tensorclass_storage(value), dim, chunk_size)
        return [new_tensorclass_like(value, part) for part in parts]

    shapes = _shapes(value.batch_size if is_unbatched(value) else value.shape, dim, chunk_size)
    if is_unbatched(value):
        return [rebatch(value, shape, None) for shape in shapes]
    if type(value) is TensorPerRow:
        absent = [None] * len(shapes)
        rows = [absent if row is None else split(row, dim, chunk_size) for row in value.rows]
        return [
            tensor_per_row(part, value.level, value.key, shape, value.device)
            for shape, *part in zip(shapes, *rows, strict=True)
        ]
    names = without(read_names(value), dim) if chunk_size is None else read_names(value)
    if is_non_tensor(value):
        return [rebatch(value, shape, names) for shape in shapes]
    entries, device = read(value), value.device
    columns = [split(entry, dim, chunk_size) for entry in entries.values()]
    return [
        rebuild(value, dict(zip(entries, part, strict=True)), shape, device, names)
        for shape, *part in zip(shapes, *columns, strict=True)
    ]


def _split_stack(stack: Any, dim: int, chunk_size: int | None) -> list[Any]:
    stack_dim, name = stack.stack_dim, stack_name_of(stack)
    if dim == stack_dim:
        members = [copy_containers(member) for member in stack.tensordicts]
        if chunk_size is None:
            return members
        starts = range(0, len(members), chunk_size)
        return [restack(stack, members[i : i + chunk_size], dim, name) for i in starts]
    before = dim < stack_dim
    columns = [split(x, dim if before else dim - 1, chunk_size) for x in stack.tensordicts]
    if before and chunk_size is None:
        stack_dim -= 1
    return [restack(stack, list(part), stack_dim, name) for part in zip(*columns, strict=True)]


def _shapes(shape: torch.Size, dim: int, chunk_size: int | None) -> list[torch.Size]:
    size, rest = shape[dim], without(shape, dim)
    if chunk_size is None:
        return [rest] * size
    return [with_size(rest, dim, min(chunk_size, size - i)) for i in range(0, size, chunk_size)]
