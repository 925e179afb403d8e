"""Putting the results of several calls together: rows by stacking, chunks by concatenating."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict, is_tensorclass
from tensordict.utils import is_non_tensor

from rlnb._internals.batching import is_transformed
from rlnb._internals.containers import (
    has_members,
    new_tensorclass_like,
    read,
    read_names,
    rebuild,
    restack,
    stack_name_of,
    tensorclass_storage,
)
from rlnb.batching._dims import unflatten
from rlnb.batching._groups import (
    are_alike,
    is_unbatched,
    leaves,
    name_rows,
    rebatch,
    with_no_name,
    with_size,
    without,
)
from rlnb.batching._splitting import split


def join_outputs(
    calls: list[tuple[list[Any], list[Any], Any]], name: str | None, *, chunks: bool
) -> Any:
    """One result from several, each in the form that ``flatten_outputs`` returns."""
    _, dims, nesting = calls[0]
    if any(call[1:] != (dims, nesting) for call in calls):
        raise ValueError("The function must return the same structure of outputs for every row.")
    results = []
    for index, dim in enumerate(dims):
        parts = [values[index] for values, _, _ in calls]
        if dim is None:
            if not chunks and not all(_same(parts[0], part) for part in parts[1:]):
                raise varying_output(index)
            results.append(parts[0])
        elif isinstance(parts[0], torch.Tensor) and not are_alike(parts, dim if chunks else None):
            raise ValueError(
                f"Output {index} changes shape or dtype from row to row, so it cannot be one "
                "tensor. Return it in a TensorDict, which becomes a lazy stack."
            )
        else:
            results.append(concatenate(parts, dim) if chunks else stack(parts, dim))
    name_rows(results, dims, name)
    return unflatten(results, nesting)


def varying_output(index: int) -> ValueError:
    return ValueError(
        f"Output {index} has None in out_dims, but differs from row to row. Give it an integer."
    )


def stack(rows: Sequence[Any], dim: int) -> Any:
    """Stack ``rows`` densely where they agree, and lazily where their keys or shapes differ."""
    first = rows[0]
    if is_unbatched(first):
        return rebatch(first, with_size(first.batch_size, dim, len(rows)), None)
    if isinstance(first, torch.Tensor):
        return torch.stack(list(rows), dim)
    if _same_layout(rows) and are_alike(rows):
        before = dim <= first.stack_dim
        members = [stack(column, dim if before else dim - 1) for column in _members(rows)]
        return restack(first, members, first.stack_dim + before, stack_name_of(first))
    if _same_tensorclass(rows):
        return new_tensorclass_like(first, stack([tensorclass_storage(x) for x in rows], dim))
    columns = _columns(rows, None)
    if columns is None:
        return restack(first, list(rows), dim, None)
    entries = {key: stack(column, dim) for key, column in columns.items()}
    batch_size = with_size(first.batch_size, dim, len(rows))
    return rebuild(first, entries, batch_size, first.device, with_no_name(read_names(first), dim))


def concatenate(chunks: Sequence[Any], dim: int) -> Any:
    """``stack`` for parts that have the dimension already."""
    first = chunks[0]
    if isinstance(first, torch.Tensor) and not is_unbatched(first):
        return torch.cat(list(chunks), dim)
    if _same_layout(chunks) and first.stack_dim != dim:
        inner = dim if dim < first.stack_dim else dim - 1
        members = [concatenate(column, inner) for column in _members(chunks)]
        return restack(first, members, first.stack_dim, stack_name_of(first))
    if _same_tensorclass(chunks):
        storages = [tensorclass_storage(chunk) for chunk in chunks]
        return new_tensorclass_like(first, concatenate(storages, dim))
    size = sum(chunk.batch_size[dim] for chunk in chunks)
    batch_size = with_size(without(first.batch_size, dim), dim, size)
    if is_unbatched(first):
        return rebatch(first, batch_size, None)
    if is_non_tensor(first) and not any(map(has_members, chunks)):
        return rebatch(first, batch_size, read_names(first))  # no row had an object of its own
    columns = _columns(chunks, dim)
    if columns is None:
        return stack([row for chunk in chunks for row in split(chunk, dim)], dim)
    entries = {key: concatenate(column, dim) for key, column in columns.items()}
    return rebuild(first, entries, batch_size, first.device, read_names(first))


def _columns(groups: Sequence[Any], dim: int | None) -> dict[str, list[Any]] | None:
    """The entries of ``groups`` by key, or None if they cannot be joined key by key."""
    if any(type(x) is not TensorDict and (has_members(x) or is_tensorclass(x)) for x in groups):
        return None
    tables = [read(group) for group in groups]
    if any(table.keys() != tables[0].keys() for table in tables):
        return None
    columns = {key: [table[key] for table in tables] for key in tables[0]}
    return (
        columns if all(are_alike(column, dim) for column in (groups, *columns.values())) else None
    )


def _same_layout(groups: Sequence[Any]) -> bool:
    if not all(map(has_members, groups)):
        return False
    return len({(group.stack_dim, len(group.tensordicts)) for group in groups}) == 1


def _members(stacks: Sequence[Any]) -> Any:
    return zip(*(each.tensordicts for each in stacks), strict=True)


def _same_tensorclass(groups: Sequence[Any]) -> bool:
    first = groups[0]
    if is_non_tensor(first) or not is_tensorclass(first):
        return False
    return all(type(group) is type(first) for group in groups)


def _same(first: Any, second: Any) -> bool:
    """Whether two rows gave the same output, as far as that can be told."""
    left, right = list(leaves(first)), list(leaves(second))
    return len(left) == len(right) and all(map(_same_leaf, left, right))


def _same_leaf(left: Any, right: Any) -> bool:
    if left is right:
        return True
    if isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor):
        if left.shape != right.shape:
            return False
        if is_transformed(left) or is_transformed(right):
            return True
        return bool(((left == right) | (left.isnan() & right.isnan())).all())
    return not isinstance(left, (int, float, str)) or left == right
