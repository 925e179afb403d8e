"""Drawing among the categories that a mask allows, at a cost that does not grow with their number.

A mask is read on every draw and never cached: envs overwrite masks in place, often through NumPy,
where nothing records the change.
"""

from collections.abc import Sequence

from torch import Tensor

from rlnb.specs._errors import SpecError
from rlnb.specs._noise import below, integers
from rlnb.specs._plan import Generator, Shape

__all__ = ["draw_allowed", "split_mask"]


def draw_allowed(mask: Tensor, n: int, size: Shape, generator: Generator) -> Tensor:
    """Indices of shape ``size``, each uniform over the True entries of its row of ``mask``."""
    _check_width(mask, n)
    # TorchRL stores a shared row expanded to the spec's shape, which gives strides of zero.
    if mask.ndim == 1 or (mask.numel() and not any(mask.stride()[:-1])):
        row = mask if mask.ndim == 1 else mask[(0,) * (mask.ndim - 1)]
        allowed = row.nonzero()
        if not allowed.numel():
            raise _allows_nothing("")
        pick = integers(allowed.numel(), size, mask.device, generator)
        return allowed.take(pick)
    # List the allowed categories of all rows end to end; each row picks within its own stretch.
    allowed = mask.nonzero()[:, -1]
    counts = mask.sum(-1)
    if not counts.all():
        raise _allows_nothing(f" in row {(counts == 0).nonzero()[0].tolist()}")
    starts = counts.flatten().cumsum(0).view_as(counts) - counts
    return allowed.take(below(counts, size, generator).add_(starts))


def split_mask(mask: Tensor, sizes: Sequence[int]) -> tuple[Tensor, ...]:
    """The part of ``mask`` that belongs to each variable of a multi-variable spec."""
    _check_width(mask, sum(sizes))
    return mask.split_with_sizes(sizes, -1)


def _check_width(mask: Tensor, n: int) -> None:
    if not mask.ndim or mask.shape[-1] != n:
        raise SpecError(
            f"The mask has shape {tuple(mask.shape)}. Its last size must be {n}, "
            "one entry for each category."
        )


def _allows_nothing(where: str) -> SpecError:
    return SpecError(
        f"The mask allows no category{where}. Keep at least one entry True, in final states too."
    )
