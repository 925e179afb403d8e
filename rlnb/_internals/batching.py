"""functorch's primitives for hiding a dimension, and torch's pytree functions.

``torch.vmap`` is built on the same primitives. Importing tensordict replaces three functions in
the layer above them; nothing here goes through that layer.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import utils
from torch._C import _functorch
from torch._functorch import vmap as _traceable
from torch.compiler import is_compiling
from torch.utils import _pytree

__all__ = [
    "broadcast_to_leaves",
    "hide_at_this_level",
    "hide_dim",
    "hide_when_materialised",
    "is_transformed",
    "load_batching_rules",
    "open_level",
    "restore_dim",
    "tree_flatten",
    "tree_unflatten",
    "varies_at",
    "without_vmap_fallback",
]

#: ``with open_level(size, randomness) as level``: dimensions hidden inside belong to ``level``.
open_level = _traceable.vmap_increment_nesting
#: Registers the few batching rules that torch writes in Python. Only the first call does work.
load_batching_rules = _traceable.lazy_load_decompositions

tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
#: ``broadcast_to_leaves(prefix, spec)``: one item of ``prefix`` per leaf, or None if they clash.
broadcast_to_leaves = _pytree._broadcast_to_and_flatten


def hide_dim(tensor: torch.Tensor, dim: int, level: int) -> torch.Tensor:
    """A wrapper whose shape lacks ``dim``, but whose operations run on all of ``tensor``."""
    # The traceable wrappers cost several times as much as the primitives.
    return (_traceable if is_compiling() else _functorch)._add_batch_dim(tensor, dim, level)


def hide_at_this_level(tensor: torch.Tensor) -> torch.Tensor:
    """Hide the first dimension for the next level that is opened, while none is."""
    return _functorch._add_batch_dim(tensor, 0, 1)


@contextmanager
def without_vmap_fallback() -> Iterator[None]:
    """Have vmap raise where it has no rule. By itself it would warn, and loop."""
    switches: Any = _functorch
    was_enabled = switches._is_vmap_fallback_enabled()
    switches._set_vmap_fallback_enabled(False)
    try:
        yield
    finally:
        switches._set_vmap_fallback_enabled(was_enabled)


def restore_dim(tensor: torch.Tensor, dim: int, level: int, size: int) -> torch.Tensor:
    """Show the hidden dimension at ``dim``. A tensor that has none is expanded to ``size``."""
    primitives = _traceable if is_compiling() else _functorch
    # The primitive takes any dimension, but expands correctly only at the first.
    result = primitives._remove_batch_dim(tensor, level, size, 0)
    return result.movedim(0, dim) if dim else result


def varies_at(tensor: torch.Tensor, level: int) -> bool:
    """Whether ``tensor`` has a dimension hidden at ``level``, the innermost that is open."""
    if is_compiling():  # which cannot trace the question about the level
        return _functorch.is_batchedtensor(tensor)
    return _functorch.maybe_get_level(tensor) == level


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether ``tensor`` is inside vmap or grad, where Python may not branch on its values."""
    return _functorch.is_functorch_wrapped_tensor(tensor)


def hide_when_materialised(value: Any, dim: int, level: int) -> bool:
    """If ``value`` is a stack of lazy parameters, note what to hide once it has a shape."""
    if isinstance(value, (utils._BatchedUninitializedParameter, utils._BatchedUninitializedBuffer)):
        value.in_dim, value.vmap_level = dim, level  # read by the hook that to_module installs
        return True
    return False
