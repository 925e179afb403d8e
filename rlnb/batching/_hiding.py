"""Hiding one dimension of a tensor or a tensor collection, and restoring it.

Every entry of a TensorDict starts with the batch dimensions, so batch dimension ``dim`` of the
container is dimension ``dim`` of each entry. Hiding it in each entry and striking it from the
batch size gives a TensorDict that is as valid as the first, without a check.
"""

from typing import Any

import torch
from tensordict import TensorDict, is_tensorclass
from tensordict.utils import is_non_tensor
from torch import Tensor

from rlnb._internals.batching import hide_dim, hide_when_materialised, restore_dim
from rlnb._internals.containers import (
    batch_size_of,
    copy_containers,
    device_of,
    entries_of,
    has_members,
    names_of,
    new_stack,
    new_tensorclass_like,
    new_tensordict,
    read,
    read_names,
    rebuild,
    restack,
    stack_name_of,
    tensorclass_extras,
    tensorclass_storage,
)
from rlnb.batching._groups import (
    are_alike,
    is_unbatched,
    rebatch,
    with_no_name,
    with_size,
    without,
)
from rlnb.batching._per_row import ObjectPerRow, TensorPerRow, tensor_per_row, unusable
from rlnb.batching._splitting import split


def hide(value: Any, dim: int, level: int) -> Any:
    """``value`` as one row sees it: without dimension ``dim``, which is not negative."""
    if type(value) is Tensor:
        return hide_dim(value, dim, level)
    if type(value) is TensorDict:
        entries = {key: hide(entry, dim, level) for key, entry in entries_of(value).items()}
        batch_size, names = without(batch_size_of(value), dim), without(names_of(value), dim)
        return new_tensordict(entries, batch_size, device_of(value), names)
    return _hide_other(value, dim, level)


def restore(value: Any, dim: int, level: int, size: int) -> Any:
    """The reverse of ``hide``: ``value`` with its ``size`` rows along ``dim``."""
    if type(value) is Tensor:
        return restore_dim(value, dim, level, size)
    if type(value) is TensorDict and not _has_stand_in(value):
        entries = {key: restore(x, dim, level, size) for key, x in entries_of(value).items()}
        batch_size = with_size(batch_size_of(value), dim, size)
        names = with_no_name(names_of(value), dim)
        return new_tensordict(entries, batch_size, device_of(value), names)
    return _restore_other(value, dim, level, size)


def _has_stand_in(data: TensorDict) -> bool:
    return any(type(entry) is TensorPerRow for entry in entries_of(data).values())


def _hide_other(value: Any, dim: int, level: int) -> Any:
    if isinstance(value, TensorPerRow):
        return value.map(lambda row: hide(row, dim, level), without(value.shape, dim))
    if is_unbatched(value):
        return rebatch(value, without(value.batch_size, dim), None)
    if isinstance(value, Tensor):
        return value if hide_when_materialised(value, dim, level) else hide_dim(value, dim, level)
    if has_members(value):
        if dim == value.stack_dim:
            return _hide_rows(value.tensordicts, level)
        before = dim < value.stack_dim  # the members do not count the stack's own dimension
        members = [hide(x, dim if before else dim - 1, level) for x in value.tensordicts]
        return restack(value, members, value.stack_dim - before, stack_name_of(value))
    batch_size, names = without(value.batch_size, dim), without(read_names(value), dim)
    if is_non_tensor(value):
        return rebatch(value, batch_size, names)
    if is_tensorclass(value):
        return new_tensorclass_like(value, hide(tensorclass_storage(value), dim, level))
    entries = {key: hide(entry, dim, level) for key, entry in read(value).items()}
    return rebuild(value, entries, batch_size, value.device, names)


def _hide_rows(rows: list[Any], level: int) -> Any:
    """Hide the dimension that runs along the list ``rows``. This is the one place that copies."""
    first = rows[0]
    if is_unbatched(first):
        return first
    if isinstance(first, Tensor):
        return hide_dim(torch.stack(rows), 0, level)
    if any(row.batch_size != first.batch_size for row in rows):
        raise ValueError(
            "vmap cannot map over the members of a lazy stack if their batch sizes differ. "
            "Use rlnb.loop_map."
        )
    for stack in filter(has_members, rows):
        columns = zip(*(split(row, stack.stack_dim) for row in rows), strict=True)
        members = [_hide_rows(list(column), level) for column in columns]
        return restack(stack, members, stack.stack_dim, stack_name_of(stack))
    if is_non_tensor(first):
        return _holding(first, ObjectPerRow([row.data for row in rows], level))
    if is_tensorclass(first):
        storages = [tensorclass_storage(row) for row in rows]
        return new_tensorclass_like(first, _hide_rows(storages, level))

    tables = [read(row) for row in rows]
    entries = {}
    for key in {key: None for table in tables for key in table}:
        column: list[Any] = [table.get(key) for table in tables]
        if are_alike(column) and -1 not in column[0].shape:
            entries[key] = _hide_rows(column, level)
        else:
            entries[key] = tensor_per_row(column, level, key, first.batch_size, first.device)
    return rebuild(first, entries, first.batch_size, first.device, read_names(first))


def _restore_other(value: Any, dim: int, level: int, size: int) -> Any:
    if isinstance(value, TensorPerRow):
        if value.level == level:
            raise unusable(value)  # only a lazy stack can hold these rows
        batch_size = with_size(value.shape, dim, size)
        return value.map(lambda row: restore(row, dim, level, size), batch_size)
    if is_unbatched(value):
        return rebatch(value, with_size(value.batch_size, dim, size), None)
    if isinstance(value, Tensor):
        return restore_dim(value, dim, level, size)
    if has_members(value):
        before = dim <= value.stack_dim
        members = [restore(x, dim if before else dim - 1, level, size) for x in value.tensordicts]
        return restack(value, members, value.stack_dim + before, stack_name_of(value))
    batch_size, names = with_size(value.batch_size, dim, size), with_no_name(read_names(value), dim)
    if is_non_tensor(value):
        if isinstance(value.data, ObjectPerRow) and value.data.level == level:
            return restack(value, [_holding(value, row) for row in value.data.rows], dim, None)
        return rebatch(value, batch_size, names)
    if is_tensorclass(value):
        return new_tensorclass_like(value, restore(tensorclass_storage(value), dim, level, size))

    carried = {
        key: entry
        for key, entry in read(value).items()
        if isinstance(entry, TensorPerRow) and entry.level == level
    }
    entries = {
        key: restore(entry, dim, level, size)
        for key, entry in read(value).items()
        if key not in carried
    }
    result = rebuild(value, entries, batch_size, value.device, names)
    if not carried:
        return result
    members = list(split(result, dim))
    for key, entry in carried.items():
        for member, row in zip(members, entry.rows, strict=True):
            if row is not None:
                member.set(key, copy_containers(row))
    return new_stack(members, dim)


def _holding(wrapper: Any, data: Any) -> Any:
    """A ``NonTensorData`` like ``wrapper``, around ``data``."""
    result = rebatch(wrapper, wrapper.batch_size, read_names(wrapper))
    tensorclass_extras(result)["data"] = data
    return result
