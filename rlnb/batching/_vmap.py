"""``vmap``: hide a dimension, call the function once, restore the dimension."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import repeat
from typing import Any

import torch

from rlnb._internals.batching import load_batching_rules, open_level, varies_at
from rlnb._internals.containers import copy_containers
from rlnb.batching._dims import Dims, check_arguments, flatten_inputs, flatten_outputs, unflatten
from rlnb.batching._groups import leaves, name_of_rows, name_rows
from rlnb.batching._hiding import hide, restore
from rlnb.batching._joining import join_outputs, varying_output
from rlnb.batching._per_row import ObjectPerRow, TensorPerRow
from rlnb.batching._splitting import split
from rlnb.versions import untried

_RANDOMNESS = ("error", "different", "same")


def vmap(
    func: Callable[..., Any],
    in_dims: Dims = 0,
    out_dims: Dims = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """Turn ``func``, written for one row, into a function of many rows that calls it once.

    Inputs and outputs are tensors, TensorDicts, lazy stacks and tensorclasses, alone or in tuples,
    lists and dicts. ``func`` gets containers of its own, so it may write entries into them.

    Args:
        func: a function or a module. Keyword arguments reach it unmapped.
        in_dims: the dimension to map, or a tuple with one for each positional argument. None
            gives every row the same value. A TensorDict's dimensions are its batch dimensions.
        out_dims: where the mapped dimension goes in each output. None is for an output that is
            the same for every row.
        randomness: what a random operation does: raise an ``"error"``, or draw ``"different"``
            numbers or the ``"same"`` numbers for each row.
        chunk_size: map this many rows at a time, to bound memory.
    """
    check_arguments(func, in_dims, out_dims)
    if randomness not in _RANDOMNESS:
        raise ValueError(f"randomness must be one of {_RANDOMNESS}, not {randomness!r}.")
    if chunk_size is not None and (type(chunk_size) is not int or chunk_size < 1):
        raise ValueError(f"chunk_size must be a positive integer or None, not {chunk_size!r}.")
    return partial(_call, func, in_dims, out_dims, randomness, chunk_size)  # a partial pickles


def _call(
    func: Callable[..., Any],
    in_dims: Dims,
    out_dims: Dims,
    randomness: str,
    chunk_size: int | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if untried():
        mapped = torch.vmap(func, in_dims, out_dims, randomness, chunk_size=chunk_size)  # type: ignore[arg-type]
        return mapped(*args, **kwargs)
    values, dims, nesting, size = flatten_inputs(args, in_dims)
    load_batching_rules()

    def row_function(*row: Any) -> tuple[list[Any], list[Any], Any]:
        keywords = {name: copy_containers(value) for name, value in kwargs.items()}
        try:
            return flatten_outputs(func(*unflatten(row, nesting), **keywords), out_dims)
        except RuntimeError as error:
            _advise(error)
            raise

    if chunk_size is None or chunk_size >= size:
        results, places, result_nesting = _map_once(row_function, values, dims, size, randomness)
        name_rows(results, places, name_of_rows(values, dims))
        return unflatten(results, result_nesting)

    columns = [
        repeat(value) if dim is None else split(value, dim, chunk_size)
        for value, dim in zip(values, dims, strict=True)
    ]
    calls = []
    for start, *chunk in zip(range(0, size, chunk_size), *columns, strict=False):
        rows = min(chunk_size, size - start)
        # For every row to draw the same numbers, all chunks must start from one generator state.
        rewind = randomness == "same" and start + rows < size
        with _rewinding_generators() if rewind else nullcontext():
            calls.append(_map_once(row_function, chunk, dims, rows, randomness))
    return join_outputs(calls, name_of_rows(values, dims), chunks=True)


def _map_once(
    func: Callable[..., Any], values: list[Any], dims: list[Any], size: int, randomness: str
) -> tuple[list[Any], list[Any], Any]:
    """Hide, call, restore. The level is closed on the way out, also by an exception."""
    with open_level(size, randomness) as level:
        row = [
            # An unmapped container is copied, or func could leave hidden tensors in the caller's.
            copy_containers(value) if dim is None else hide(value, dim, level)
            for value, dim in zip(values, dims, strict=True)
        ]
        outputs, out_dims, nesting = func(*row)
        for index, dim in enumerate(out_dims):
            if dim is not None:
                outputs[index] = restore(outputs[index], dim, level, size)
            elif any(_varies(leaf, level) for leaf in leaves(outputs[index])):
                raise varying_output(index)
    return outputs, out_dims, nesting


def _varies(leaf: Any, level: int) -> bool:
    if isinstance(leaf, (ObjectPerRow, TensorPerRow)):
        return leaf.level == level
    return isinstance(leaf, torch.Tensor) and varies_at(leaf, level)


def _rewinding_generators() -> AbstractContextManager[None]:
    # Left to itself, fork_rng would start CUDA on every device.
    return torch.random.fork_rng(
        range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    )


def _advise(error: RuntimeError) -> None:
    """If ``error`` says that vmap cannot do something, raise one that names the way out."""
    message = str(error)
    if "loop_map" in message:  # an inner map has advised already
        return
    if re.search(r"Batching rule not implemented for aten::\w*(lstm|gru|rnn)", message):
        raise RuntimeError(
            "A fused RNN kernel has no vmap rule. Use rlnb.loop_map, which takes the same "
            "dimensions; for the critics of a loss, use rlnb.non_functional(loss). "
            f"torch said: {message}"
        ) from error
    if re.search(r"Batching rule not implemented|^vmap: (It looks like|We do not)", message):
        raise RuntimeError(
            "vmap cannot run this function. Use rlnb.loop_map, which takes the same dimensions; "
            f"for the critics of a loss, use rlnb.non_functional(loss). torch said: {message}"
        ) from error
