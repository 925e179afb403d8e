"""The private names with which a stack hides its members' dimension, and keeps their books."""

from typing import Any

import torch
from torch._C import _functorch

__all__ = [
    "close_level",
    "count_samples",
    "has_own_generator",
    "is_hidden",
    "open_level",
    "owns_its_memory",
    "put_on_mode",
    "sample_with",
    "swap_contents",
    "take_off_mode",
    "unhidden",
]

is_hidden = _functorch.is_batchedtensor
put_on_mode = torch._C._push_on_torch_function_stack
swap_contents = torch._C._swap_tensor_impl  # `torch.utils.swap_tensors` refuses weak references


def open_level(size: int) -> None:
    """As `torch.vmap` does on entering. No other level may be open."""
    _functorch._vmap_increment_nesting(size, "error")


def close_level() -> None:
    if _functorch.maybe_current_level() != 1:
        raise RuntimeError("A stack's part cannot be called inside vmap or torch.func.grad.")
    _functorch._vmap_decrement_nesting()


def unhidden(tensor: torch.Tensor) -> torch.Tensor:
    """What a wrapper holds, with the hidden dimension first."""
    whole, dim = _functorch.get_unwrapped(tensor), _functorch.maybe_get_bdim(tensor)
    return whole.movedim(dim, 0) if dim else whole


def owns_its_memory(tensor: torch.Tensor) -> bool:
    """Whether no view, array or graph uses this tensor's memory."""
    storage = tensor.untyped_storage()  # which is the second user
    users = torch._C._storage_Use_Count(storage._cdata)
    return bool(tensor._use_count() == 1 and users == 2)  # type: ignore[attr-defined]


def take_off_mode(mode: Any) -> bool:
    """Take off a function mode if it is the innermost. Say whether it was."""
    depth = torch._C._len_torch_function_stack()
    is_on = depth > 0 and torch._C._get_function_stack_at(depth - 1) is mode
    if is_on:
        torch._C._pop_torch_function_stack()
    return is_on


def has_own_generator(buffer: Any) -> bool:
    return buffer._sampler._rng is not None or buffer._storage._rng is not None


def sample_with(buffer: Any, size: int, generator: torch.Generator) -> torch.Tensor:
    """The rows that a buffer's sampler names if it draws from `generator`."""
    sampler = buffer._sampler
    sampler._rng = generator
    try:
        return sampler.sample(buffer._storage, size)[0]
    finally:
        sampler._rng = None


def count_samples(buffer: Any, calls: int, rows: int) -> None:
    buffer._sample_call_count_value += calls
    buffer._sampled_item_count_value += rows
