"""Averaging a half-precision target, in which a small step would round to nothing."""

from collections.abc import Iterable

import torch
from torch import Tensor

from rlnb.targets._pairs import has_address

_PIECE = 2**20  # numbers averaged at a time, which bounds the size of the temporaries


def is_narrow(tensor: Tensor) -> bool:
    """Whether a tensor holds floats of fewer than 32 bits."""
    return tensor.is_floating_point() and tensor.element_size() < 4


def average_narrow(
    name: str, source: Tensor, target: Tensor, tau: float, precise: dict[str, Tensor]
) -> None:
    """Keep the average in float32, as ``precise[name]``, and make the target its rounding."""
    average = precise.get(name)
    if average is None or average.shape != target.shape:
        average = precise[name] = float32_copy(target, target.device)
    elif average.device != target.device:
        average = precise[name] = float32_copy(average, target.device)
    for exact, rounded, goal in _pieces(average, target, source):
        # Where the target is not the rounded average, someone else has written to it, as loading
        # a checkpoint does. Their value wins.
        torch.where(exact.to(rounded.dtype) == rounded, exact, rounded, out=exact)
        rounded.copy_(exact.lerp_(goal.to(exact), tau))


def float32_copy(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy that can be updated in place later, even if it is made in inference mode."""
    with torch.inference_mode(False):
        return tensor.detach().to(device, torch.float32, copy=True)


def _pieces(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    if tensors[0].numel() > _PIECE and all(has_address(t) and t.is_contiguous() for t in tensors):
        return zip(*(tensor.view(-1).split(_PIECE) for tensor in tensors), strict=True)
    return [tensors]
