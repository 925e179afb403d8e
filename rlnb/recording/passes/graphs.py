"""A group of kernels as a function of flat tensors, one for each slot, that can be traced.

A program keeps no views, only where they lie. Inductor does not fuse across `as_strided`, so each
view is made again from reshapes, slices and a permutation.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rlnb.recording.program.kernel import Kernel
from rlnb.recording.program.slots import Slot, View, leaves, map_leaves


def run_flat(kernels: list[Kernel], memory: dict[int, Tensor], slots: tuple[Slot, ...]) -> None:
    """Run `kernels` on `memory`, which gains a flat tensor for each slot that they make."""

    def tensor_of(view: View) -> Tensor:
        if view.slot not in memory:  # only its shape is used, as by `ones_like`
            return torch.empty(view.shape, dtype=view.dtype, device=slots[view.slot].device)
        return view_of_flat(memory[view.slot], view)

    for kernel in kernels:
        args, kwargs = map_leaves(View, tensor_of, (kernel.args, kernel.kwargs))
        results = leaves(kernel.op(*args, **kwargs))
        for view, result in zip(leaves(kernel.result), results, strict=False):
            if view in kernel.made:
                in_memory_order = sorted(range(result.ndim), key=lambda d: -view.stride[d])
                memory[view.slot] = result.permute(in_memory_order).contiguous().view(-1)


def view_of_flat(flat: Tensor, view: View) -> Tensor:
    found = nesting(view, len(flat))
    assert found is not None
    dims, sizes, index = found
    tensor = flat[: torch.Size(sizes).numel()].view(sizes)[index]
    tensor = tensor.permute([dims.index(dim) for dim in sorted(dims)])
    for dim in range(len(view.shape)):
        tensor = tensor if dim in dims else tensor.unsqueeze(dim)
    # A write through `expand` would be traced as a sum, even where nothing is expanded.
    return tensor if tensor.shape == view.shape else tensor.expand(view.shape)


def nesting(view: View, total: int) -> tuple[list[int], list[int], tuple[Any, ...]] | None:
    """Its dimensions by falling stride, a shape for its slot, and the index that picks it out.

    None if the strides do not divide one another, as those of overlapping windows do not.
    """
    if 0 in view.shape:
        return None
    dims = [d for d, size in enumerate(view.shape) if size > 1 and view.stride[d]]
    dims.sort(key=lambda dim: -view.stride[dim])
    strides = [view.stride[dim] for dim in dims]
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
