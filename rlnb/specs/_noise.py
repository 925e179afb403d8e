"""The kinds of random numbers that the plans start from.

torch.compile fails on a dynamic size together with ``generator=None``, so None is never passed on.
Sizes go by keyword, which spares torch the work of telling ``rand((2, 3))`` from ``rand(2, 3)``.
"""

import torch
from torch import Tensor

from rlnb.specs._plan import Generator, Shape

__all__ = ["below", "integers", "normal", "uniform"]

_Device = torch.device | None


def uniform(size: Shape, dtype: torch.dtype, device: _Device, generator: Generator) -> Tensor:
    """Floats from [0, 1)."""
    if generator is None:
        return torch.rand(size=size, dtype=dtype, device=device)
    return torch.rand(size=size, dtype=dtype, device=device, generator=generator)


def below(counts: Tensor, size: Shape, generator: Generator) -> Tensor:
    """Integers from 0 to ``counts - 1``, where ``counts`` broadcasts to ``size``."""
    if counts.is_cpu:
        return uniform(size, torch.float64, counts.device, generator).mul_(counts).long()
    return integers(2**62, size, counts.device, generator).remainder_(counts)  # MPS has no float64


def normal(size: Shape, dtype: torch.dtype, device: _Device, generator: Generator) -> Tensor:
    if generator is None:
        return torch.randn(size=size, dtype=dtype, device=device)
    return torch.randn(size=size, dtype=dtype, device=device, generator=generator)


def integers(
    n: int, size: Shape, device: _Device, generator: Generator, dtype: torch.dtype = torch.int64
) -> Tensor:
    """Integers from 0 to ``n - 1``."""
    if generator is None:
        return torch.randint(n, size=size, dtype=dtype, device=device)
    return torch.randint(n, size=size, dtype=dtype, device=device, generator=generator)
