"""``loop_map``: what ``vmap`` means, computed one row at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import is_tensor_collection, maybe_dense_stack

from rlnb._internals.containers import copy_containers
from rlnb.batching._dims import Dims, check_arguments, flatten_inputs, flatten_outputs, unflatten
from rlnb.batching._groups import name_of_rows
from rlnb.batching._joining import join_outputs
from rlnb.batching._splitting import split
from rlnb.versions import untried


def loop_map(func: Callable[..., Any], in_dims: Dims = 0, out_dims: Dims = 0) -> Callable[..., Any]:
    """Like ``vmap``, but ``func`` is called once for each row and the results are stacked.

    So ``func`` may do what vmap forbids: run a fused RNN, branch on a value, read a row's string,
    or return TensorDicts that differ in keys and shapes, which become a lazy stack. Random
    operations draw different numbers for each row.
    """
    check_arguments(func, in_dims, out_dims)
    return partial(_call, func, in_dims, out_dims)


def _call(
    func: Callable[..., Any], in_dims: Dims, out_dims: Dims, /, *args: Any, **kwargs: Any
) -> Any:
    values, dims, nesting, size = flatten_inputs(args, in_dims)
    if size == 0:
        raise ValueError("loop_map needs at least one row to learn the shapes of the outputs.")
    if untried():
        rows = [_plain_row(values, dims, index) for index in range(size)]
        results = [
            flatten_outputs(func(*unflatten(row, nesting), **kwargs), out_dims) for row in rows
        ]
        _, places, structure = results[0]
        outputs = zip(*(parts for parts, _, _ in results), strict=True)
        return unflatten(list(map(_plain_stack, outputs, places)), structure)
    # Each row gets new containers, so what func writes reaches neither the caller nor the next row.
    columns = [
        [copy_containers(value) for _ in range(size)] if dim is None else split(value, dim)
        for value, dim in zip(values, dims, strict=True)
    ]
    calls = []
    for row in zip(*columns, strict=True):
        keywords = {name: copy_containers(value) for name, value in kwargs.items()}
        calls.append(flatten_outputs(func(*unflatten(row, nesting), **keywords), out_dims))
    return join_outputs(calls, name_of_rows(values, dims), chunks=False)


# On an untried release, rows are cut and joined by tensordict's public methods.


def _plain_row(values: list[Any], dims: list[Any], index: int) -> list[Any]:
    pairs = zip(values, dims, strict=True)
    row = [value if dim is None else value[(*[slice(None)] * dim, index)] for value, dim in pairs]
    return [value.copy() if is_tensor_collection(value) else value for value in row]


def _plain_stack(parts: tuple[Any, ...], dim: int | None) -> Any:
    if dim is None:
        return parts[0]
    return (torch.stack if torch.is_tensor(parts[0]) else maybe_dense_stack)(list(parts), dim)
