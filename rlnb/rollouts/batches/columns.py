"""Stacking one key's tensors, in little time if they are flags and little memory if large."""

import torch
from torch import Tensor

# From this size on, a tensor's data outweighs its Python object by far.
LARGE_BYTES = 8192


def stack_column(column: list[Tensor], dim: int, is_private: bool) -> Tensor:
    """``torch.stack``. ``is_private`` says that nobody but the record has seen these tensors."""
    usual = column[len(column) // 2]
    if usual.dtype is torch.bool and len(column) >= 32:
        others = {step: flag for step, flag in enumerate(column) if flag is not usual}
        # Unset flags are one shared blank. Mostly, only the first and the last step differ.
        if len(others) <= 2 and all(_is_like(flag, usual) for flag in (usual, *others.values())):
            return _repeat(usual, len(column), others, dim)
    stacked = torch.stack(column, dim)
    # A blank flag goes on being used, so it must not become part of a batch that is handed out.
    if is_private and is_large(usual) and usual.dtype is not torch.bool:
        _move_into(stacked, column, dim)
    return stacked


def is_large(tensor: Tensor) -> bool:
    return tensor.numel() * tensor.element_size() >= LARGE_BYTES


def _is_like(a: Tensor, b: Tensor) -> bool:
    return (
        type(a) is type(b) is Tensor
        and a.layout is b.layout is torch.strided
        and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
    )


def _repeat(usual: Tensor, steps: int, others: dict[int, Tensor], dim: int) -> Tensor:
    stacked = usual.new_empty((*usual.shape[:dim], steps, *usual.shape[dim:]))
    stacked.copy_(usual.unsqueeze(dim))
    for step, flag in others.items():
        stacked.select(dim, step).copy_(flag)
    return stacked


def _move_into(stacked: Tensor, column: list[Tensor], dim: int) -> None:
    """Make each tensor a view of its place in ``stacked``, which frees its own memory.

    An observation is also the "next" observation of the step before. So it would stay alive until
    that key too is stacked, and the peak would be three copies of the data in place of two.
    """
    if type(stacked) is Tensor and stacked.layout is torch.strided:
        for tensor, place in zip(column, stacked.detach().unbind(dim), strict=True):
            if tensor.dtype is place.dtype:
                tensor.data = place
