"""An update for torch.compile, whose graph and guards do the jobs of a plan and its check."""

from typing import Any

import torch

from rlnb._internals.targets import foreach_lerp
from rlnb._internals.tensors import foreach_copy_
from rlnb.targets._pairs import Pair
from rlnb.targets._plan import is_plain


def can_trace(pairs: list[Pair]) -> bool:
    """A compiler may drop a rounding to half precision, which the float32 average relies on."""
    return all(is_plain(pair) and 0 not in pair.target.stride() for pair in pairs)


class Traced:
    """What a ``Plan`` does, on the live tensors."""

    def __init__(self, pairs: list[Pair]) -> None:
        self._pairs = [pair for pair in pairs if pair.source is not pair.target]

    def average(self, tau: float, precise: Any) -> None:
        _average([pair for pair in self._pairs if pair.is_weight], tau)
        _copy([pair for pair in self._pairs if not pair.is_weight])

    def copy(self) -> None:
        _copy(self._pairs)


@torch.no_grad()
def _average(pairs: list[Pair], tau: float) -> None:
    if not pairs:
        return
    # A trace sees no addresses, so it cannot tell which targets are tied. Computing every
    # average before writing any moves each of them once all the same.
    targets, sources = [pair.target for pair in pairs], [pair.source for pair in pairs]
    averages = [
        average if source.requires_grad else torch.where(source.isinf().any(), source, average)
        for source, average in zip(sources, foreach_lerp(targets, sources, tau), strict=True)
    ]
    foreach_copy_(targets, averages)


@torch.no_grad()
def _copy(pairs: list[Pair]) -> None:
    if pairs:
        foreach_copy_([pair.target for pair in pairs], [pair.source for pair in pairs])
