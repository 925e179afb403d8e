"""Plans for categories: draw an index, and spell it out as one-hot only where the spec asks."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torchrl.data import Binary, Categorical, MultiCategorical, MultiOneHot, OneHot

from rlnb.specs._errors import SpecError
from rlnb.specs._masks import draw_allowed, split_mask
from rlnb.specs._noise import integers
from rlnb.specs._plan import COMMON_DTYPES, DrawPlan, Generator, Shape, concrete, plans

__all__ = [
    "CategoricalPlan",
    "MultiCategoricalPlan",
    "MultiOneHotPlan",
    "OneHotPlan",
    "category_count",
    "shared_sizes",
]

_LONGEST_TABLE = 64  # past this many categories, writing one entry beats copying a row
_LARGEST_FUSED_BATCH = 128  # past this many samples, a remainder costs more than a call
_LARGEST_MODULUS = 2**28  # below this, torch.randint spends 32 random bits on a value


def category_count(spec: Any) -> int:
    """A ``Categorical``'s number of categories, which may be a provisional one."""
    try:
        return spec.n
    except RuntimeError:
        raise SpecError(
            "The number of categories is undefined (n=-1). Call spec.set_provisional_n(n) first."
        ) from None


def shared_sizes(spec: Any) -> list[int] | None:
    """A ``MultiCategorical``'s number of categories per variable, or None if its rows differ."""
    if spec.nvec.ndim == 1:
        return [box.n for box in spec.space.boxes]
    rows = spec.nvec.flatten(0, -2)
    return rows[0].tolist() if (rows == rows[0]).all() else None


def _no_categories() -> SpecError:
    return SpecError("The spec has no category to draw. Give each variable at least one.")


@plans(Categorical, Binary)
class CategoricalPlan(DrawPlan):
    regular = True

    def draw(self, shape: Shape, generator: Generator) -> Tensor:
        spec = self.spec
        n, size = category_count(spec), (*shape, *concrete(spec.shape))
        if spec.mask is not None:
            return draw_allowed(spec.mask, n, size, generator).to(spec.dtype)
        if n < 1:
            raise _no_categories()
        if spec.dtype in COMMON_DTYPES:
            return integers(n, size, spec.device, generator, spec.dtype)
        return integers(n, size, spec.device, generator).to(spec.dtype)


class _OneHotLayout(DrawPlan):
    regular = True

    def __init__(self, spec: Any) -> None:
        self.spec, self.space = spec, spec.space
        self.layout = self.shape, self.dtype, self.device = spec.shape, spec.dtype, spec.device
        self.size = tuple(concrete(self.shape))[:-1]

    def is_current(self) -> bool:
        spec = self.spec
        return spec.space is self.space and (spec.shape, spec.dtype, spec.device) == self.layout

    def mark(self, positions: Tensor) -> Tensor:
        """Zeros, with a one at each of the ``positions`` along the last dimension."""
        size = (*positions.shape[:-1], self.shape[-1])
        native = self.dtype in COMMON_DTYPES
        zeros = torch.zeros(
            size=size, dtype=self.dtype if native else torch.bool, device=self.device
        )
        zeros.scatter_(-1, positions, 1)
        return zeros if native else zeros.to(self.dtype)


@plans(OneHot)
class OneHotPlan(_OneHotLayout):
    """One random index for each sample, written straight into the spec's dtype."""

    def __init__(self, spec: Any) -> None:
        super().__init__(spec)
        self.n = self.space.n
        if self.n < 1:
            raise _no_categories()
        self.table = None
        if self.n <= _LONGEST_TABLE and self.dtype in COMMON_DTYPES:
            self.table = torch.eye(self.n, dtype=self.dtype, device=self.device)

    def draw(self, shape: Shape, generator: Generator) -> Tensor:
        size, mask = shape + self.size, self.spec.mask
        if mask is None:
            index = integers(self.n, size, self.device, generator)
        else:
            index = draw_allowed(mask, self.n, size, generator)
        if self.table is None:
            return self.mark(index.unsqueeze(-1))
        return torch.embedding(self.table, index)  # row i of the identity is the code of i


class _Variables:
    """Independent indices, the i-th below ``sizes[i]``, for each sample."""

    def __init__(self, sizes: list[int], as_tensor: Tensor) -> None:
        if not sizes or min(sizes) < 1:
            raise _no_categories()
        self.sizes, self.device = sizes, as_tensor.device
        distinct = set(sizes)
        self.modulus = math.lcm(*distinct)
        self.divisors = as_tensor if len(distinct) > 1 else None

    def draw(self, shape: Shape, generator: Generator) -> Tensor:
        """Indices of shape ``(*shape, len(sizes))``; the memory layout is not specified."""
        if self.divisors is not None and (
            self.modulus >= _LARGEST_MODULUS or math.prod(shape) > _LARGEST_FUSED_BATCH
        ):
            return torch.stack([integers(n, shape, self.device, generator) for n in self.sizes], -1)
        # One call serves all variables: a uniform draw below a multiple of n is uniform modulo n.
        # With the variables first, it even takes the random numbers in the order of the loop.
        size = (len(self.sizes), *shape)
        index = integers(self.modulus, size, self.device, generator)
        if shape:
            index = index.movedim(0, -1)
        return index if self.divisors is None else index.remainder_(self.divisors)


def _draw_allowed_each(
    mask: Tensor, sizes: Sequence[int], size: Shape, generator: Generator
) -> Tensor:
    parts = zip(split_mask(mask, sizes), sizes, strict=True)
    return torch.stack([draw_allowed(part, n, size, generator) for part, n in parts], -1)


@plans(MultiOneHot)
class MultiOneHotPlan(_OneHotLayout):
    """One index for each variable, and one scatter for all of them."""

    def __init__(self, spec: Any) -> None:
        super().__init__(spec)
        self.sizes = [box.n for box in self.space.boxes]
        self.variables = _Variables(self.sizes, torch.tensor(self.sizes, device=self.device))
        self.starts = torch.tensor([0, *accumulate(self.sizes[:-1])], device=self.device)

    def draw(self, shape: Shape, generator: Generator) -> Tensor:
        size, mask = shape + self.size, self.spec.mask
        if mask is None:
            index = self.variables.draw(size, generator)
        else:
            index = _draw_allowed_each(mask, self.sizes, size, generator)
        return self.mark(index.add_(self.starts))


@plans(MultiCategorical)
class MultiCategoricalPlan(DrawPlan):
    def __init__(self, spec: Any) -> None:
        self.spec, self.nvec = spec, spec.nvec
        self.layout = self.shape, self.device = spec.shape, spec.device
        self.size = tuple(concrete(self.shape))
        # TorchRL drops the only dimension of a lone variable, unless it is masked.
        self.regular = self.size != (1,)
        sizes = self.nvec
        if len(self.size) > 1:
            # TorchRL draws with the last dimension outermost. The same order gives the same values.
            self.backwards = tuple(reversed(range(len(self.size))))
            sizes = sizes.expand(self.size).permute(self.backwards).flatten()
        if sizes.dtype is not torch.int64 or sizes.device != self.device:
            sizes = sizes.to(self.device, torch.int64)
        self.variables = _Variables(sizes.tolist(), sizes)

    def is_current(self) -> bool:
        spec = self.spec
        return spec.nvec is self.nvec and (spec.shape, spec.device) == self.layout

    def draw(self, shape: Shape, generator: Generator) -> Tensor:
        spec = self.spec
        if spec.mask is not None:
            sizes = shared_sizes(spec)
            if sizes is None:
                raise SpecError("A mask needs the same nvec in every row. Stack one spec per row.")
            size = shape + self.size[:-1]
            return _draw_allowed_each(spec.mask, sizes, size, generator).to(spec.dtype)
        index = self.variables.draw(shape, generator)
        if len(self.size) > 1:
            order = (*range(len(shape)), *(len(shape) + dim for dim in self.backwards))
            index = index.reshape(shape + self.size[::-1]).permute(order)
        elif self.shape == (1,) and spec.remove_singleton:
            index = index.squeeze(-1)
        index = index.contiguous()
        return index if spec.dtype is torch.int64 else index.to(spec.dtype)
