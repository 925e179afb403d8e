"""The private names of torch's tensors that several techniques need."""

import torch
from torch import Tensor

__all__ = ["edit_count", "foreach_copy_"]

foreach_copy_ = torch._foreach_copy_


def edit_count(tensor: Tensor, unknown: float = 0) -> float:
    """A number that grows with every in-place operation on ``tensor`` or on a view of it."""
    try:
        return tensor._version
    except RuntimeError:  # a tensor made in inference mode keeps no count
        return unknown
