"""A group of kernels as a function of flat tensors, one for each block, that can be traced.

A tape keeps no views, only where they lie. Inductor does not fuse across `as_strided`, so each
view is made again from reshapes, slices and a permutation.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rlnb.recording.program.kernel import Step
from rlnb.recording.program.slots import Block, View, leaves, map_leaves


def flat_view(block: Block) -> View:
    dtype = next(iter(block.views.values())).dtype
    return View(block, dtype, (block.nbytes // dtype.itemsize,), (1,), 0)


def can_trace(step: Step) -> bool:
    views = [*step.operands, *step.made]
    # A fused optimizer or RNN is as quick as it can be, and so is a foreach call on weights.
    is_fused = "fused" in step.name or "rnn" in step.name or "_foreach" in step.name
    moves_weights = any(view.block.storage is not None for view in step.edited)
    return (
        step.is_pure
        and not (is_fused and (moves_weights or "rnn" in step.name))
        and not (step.edited and step.made)
        and all(_nesting(view) is not None for view in views)
        and all(v.dtype == view.dtype for view in views for v in view.block.views.values())
        and all(v.is_dense and (v.start, v.end) == (0, v.block.nbytes) for v in step.made)
    )


def as_function(steps: list[Step], blocks: list[Block], outputs: list[Block]) -> Callable[..., Any]:
    """It takes the flat tensors of `blocks`, and writes to those of `outputs`."""

    def function(*flat: Tensor) -> tuple[()]:
        given = dict(zip(blocks, flat, strict=True))
        memory = dict(given)
        for step in steps:
            args, kwargs = map_leaves(View, partial(_tensor_of, memory), (step.args, step.kwargs))
            results = leaves(step.op(*args, **kwargs))
            for view, result in zip(leaves(step.result), results, strict=False):
                if any(view is made for made in step.made):
                    in_memory_order = sorted(range(result.ndim), key=lambda d: -view.stride[d])
                    memory[view.block] = result.permute(in_memory_order).contiguous().view(-1)
        for block in outputs:
            if memory[block] is not given[block]:
                given[block].copy_(memory[block])
        return ()

    return function


def _tensor_of(memory: dict[Block, Tensor], view: View) -> Tensor:
    if view.block not in memory:  # only its shape is used, as by `ones_like`
        return torch.empty(view.shape, dtype=view.dtype, device=view.block.device)
    nesting = _nesting(view)
    assert nesting is not None
    dims, sizes, index = nesting
    tensor = memory[view.block][: torch.Size(sizes).numel()].view(sizes)[index]
    tensor = tensor.permute([dims.index(dim) for dim in sorted(dims)])
    for dim in range(len(view.shape)):
        tensor = tensor if dim in dims else tensor.unsqueeze(dim)
    # A write through `expand` would be traced as a sum, even where nothing is expanded.
    return tensor if tensor.shape == view.shape else tensor.expand(view.shape)


def _nesting(view: View) -> tuple[list[int], list[int], tuple[Any, ...]] | None:
    """Its dimensions by falling stride, a shape for its block, and the index that picks it out.

    None if the strides do not divide one another, as those of overlapping windows do not.
    """
    if 0 in view.shape:
        return None
    dims = [d for d, size in enumerate(view.shape) if size > 1 and view.stride[d]]
    dims.sort(key=lambda dim: -view.stride[dim])
    strides = [view.stride[dim] for dim in dims]
    total = view.block.nbytes // view.dtype.itemsize
    if any(outer % inner for outer, inner in pairwise(strides)):
        return None
    sizes = [outer // inner for outer, inner in pairwise([total, *strides, 1])]
    index: list[Any] = []
    rest = view.offset
    for dim, stride, size in zip(dims, strides, sizes, strict=False):
        first, rest = divmod(rest, stride)
        if first + view.shape[dim] > size:
            return None
        index.append(slice(first, first + view.shape[dim]))
    return dims, sizes, (*index, rest)
