"""``loop_map``: what ``vmap`` means, computed one row at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

from rlnb._internals.containers import copy_containers
from rlnb.batching._dims import Dims, check_arguments, flatten_inputs, flatten_outputs, unflatten
from rlnb.batching._groups import name_of_rows
from rlnb.batching._joining import join_outputs
from rlnb.batching._splitting import split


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
