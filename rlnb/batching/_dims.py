"""Matching ``in_dims`` and ``out_dims`` to the values that they describe.

A TensorDict counts as one value, like a tensor, and its dimensions are its batch dimensions.
"""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict, UnbatchedTensor, is_tensor_collection

from rlnb._internals.batching import broadcast_to_leaves, tree_flatten, tree_unflatten

#: A dimension, None for "not mapped", or a tuple, list or dict of these, shaped like the values.
Dims = int | None | tuple[Any, ...] | list[Any] | dict[Any, Any]


def check_arguments(func: Any, in_dims: Dims, out_dims: Dims) -> None:
    if not callable(func):
        raise TypeError(f"func must be a function or a module, not {type(func).__name__}.")
    if type(in_dims) is not int and not isinstance(in_dims, tuple):
        raise TypeError(
            f"in_dims must be an integer, or a tuple with one item per argument, not {in_dims!r}."
        )
    for name, dims in (("in_dims", in_dims), ("out_dims", out_dims)):
        if not _holds_only_dims(dims):
            raise TypeError(f"{name} may hold only integers and None, not {dims!r}.")


def flatten_inputs(args: tuple[Any, ...], in_dims: Dims) -> tuple[list[Any], list[Any], Any, int]:
    """The values in ``args``, a dimension >= 0 or None for each, their nesting, and the size."""
    values, dims, nesting = _flatten(args, in_dims, "in_dims", "arguments")
    sizes = []
    for index, dim in enumerate(dims):
        if dim is None:
            continue
        shape = _shape(values[index], "in_dims", "input", index)
        if not -len(shape) <= dim < len(shape):
            raise ValueError(
                f"in_dims asks for dimension {dim} of input {index}, {_describe(values[index])}. "
                "Map a dimension that it has, or give it None."
            )
        dims[index] = dim % len(shape)
        sizes.append(shape[dim])
    if not sizes:
        raise ValueError(
            "There is nothing to map over. Give at least one positional argument an integer in "
            "in_dims; keyword arguments are never mapped."
        )
    if sizes[0] < 0 or sizes.count(sizes[0]) != len(sizes):
        raise ValueError(
            f"The mapped dimensions must have one size, but have sizes {sizes}"
            + (
                ": -1 is a dimension on which a lazy stack's members differ."
                if -1 in sizes
                else "."
            )
        )
    return values, dims, nesting, sizes[0]


def flatten_outputs(result: Any, out_dims: Dims) -> tuple[list[Any], list[Any], Any]:
    """The values in one row's ``result``, a dimension >= 0 or None for each, and their nesting."""
    if _is_value(result):
        if isinstance(out_dims, tuple) and len(out_dims) == 1:
            out_dims = out_dims[0]
        values, dims, nesting = _flatten((result,), (out_dims,), "out_dims", "outputs")
        nesting = _ALONE
    else:
        values, dims, nesting = _flatten(result, out_dims, "out_dims", "outputs")
    for index, dim in enumerate(dims):
        if dim is None:
            continue
        places = len(_shape(values[index], "out_dims", "output", index)) + 1
        if not -places <= dim < places:
            raise ValueError(
                f"out_dims puts the mapped dimension at {dim} in output {index}, "
                f"{_describe(values[index])}. Choose from {-places} to {places - 1}."
            )
        dims[index] = dim % places
    return values, dims, nesting


# The two usual nestings, which need no pytree.
_ALONE, _TUPLE = "alone", "tuple"


def unflatten(values: Sequence[Any], nesting: Any) -> Any:
    if type(nesting) is str:
        return values[0] if nesting == _ALONE else tuple(values)
    return tree_unflatten(values, nesting)


def _flatten(tree: Any, dims: Any, argument: str, role: str) -> tuple[list[Any], list[Any], Any]:
    if type(tree) is tuple and all(map(_is_value, tree)):
        if _is_dim(dims):
            return list(tree), [dims] * len(tree), _TUPLE
        if type(dims) is tuple and len(dims) == len(tree) and all(map(_is_dim, dims)):
            return list(tree), list(dims), _TUPLE
    values, nesting = tree_flatten(tree, is_leaf=_is_value)
    flat_dims = broadcast_to_leaves(dims, nesting)
    if flat_dims is None:
        outline = tree_unflatten([type(value).__name__ for value in values], nesting)
        raise ValueError(
            f"{argument} {dims!r} does not match the {role}, {outline!r}. "
            "Give one integer or None for each; a whole TensorDict takes one."
        )
    return values, flat_dims, nesting


def _is_value(value: Any) -> bool:
    return (
        type(value) is TensorDict or isinstance(value, torch.Tensor) or is_tensor_collection(value)
    )


def _is_dim(dim: Any) -> bool:
    return dim is None or type(dim) is int


def _holds_only_dims(dims: Any) -> bool:
    if isinstance(dims, (tuple, list, dict)):
        return all(map(_holds_only_dims, dims.values() if isinstance(dims, dict) else dims))
    return _is_dim(dims)


def _shape(value: Any, argument: str, role: str, index: int) -> torch.Size:
    if type(value) is torch.Tensor:
        return value.shape
    if not _is_value(value):
        raise ValueError(
            f"Only tensors and TensorDicts can be mapped, but {role} {index} is of type "
            f"{type(value).__name__}. Give it None in {argument}."
        )
    return value.batch_size if type(value) is UnbatchedTensor else value.shape


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__} of batch size {list(value.batch_size)}"
