"""Plans for ``Bounded`` and ``Unbounded``: one draw of noise, moved into the range."""

import math
from typing import Any

import torch
from torch import Tensor
from torchrl.data.tensor_specs import (
    Bounded,
    BoundedContinuous,
    BoundedDiscrete,
    Unbounded,
    UnboundedContinuous,
    UnboundedDiscrete,
)

from rlnb._internals.specs import stored_bounds
from rlnb._internals.tensors import edit_count
from rlnb.specs._errors import SpecError
from rlnb.specs._noise import below, normal, uniform
from rlnb.specs._plan import COMMON_DTYPES, DrawPlan, Generator, Shape, concrete, plans

__all__: list[str] = []  # the plans are reached through `plan_for`

_FULL_SUPPORT = (torch.float32, torch.float64, torch.float16)  # narrower floats draw in float32
_SIGN_BIT = -(2**63)


@plans(Unbounded, UnboundedContinuous, UnboundedDiscrete)
class UnboundedPlan(DrawPlan):
    """Standard normal floats, or integers from zero to the largest of the dtype."""

    regular = True

    def draw(self, shape: Shape, generator: Generator) -> Tensor:
        spec = self.spec
        size, dtype = (*shape, *concrete(spec.shape)), spec.dtype
        if dtype.is_floating_point:
            if dtype in COMMON_DTYPES:
                return normal(size, dtype, spec.device, generator)
            return normal(size, torch.float32, spec.device, generator).to(dtype)
        if dtype in COMMON_DTYPES:
            return torch.empty(size=size, dtype=dtype, device=spec.device).random_(
                generator=generator
            )
        bits = torch.empty(size, dtype=torch.int64, device=spec.device)
        return bits.random_(_SIGN_BIT, None, generator=generator).to(dtype)


@plans(Bounded, BoundedContinuous, BoundedDiscrete)
def _plan_bounded(spec: Any) -> DrawPlan:
    """Look at the bounds once, and pick the cheapest method that is right for them."""
    low, high = stored_bounds(spec)
    dtype, device = spec.dtype, spec.device
    if dtype.is_complex:
        raise SpecError("Complex numbers have no order. Bound the real and imaginary parts apart.")
    if low.requires_grad or high.requires_grad or low.is_meta or not low.numel():
        return DrawPlan(spec)
    if dtype.is_floating_point:
        working = dtype if dtype in _FULL_SUPPORT else torch.float32
    else:
        working = torch.int64
    low, high = low.to(device, working), high.to(device, working)
    width = high - low
    narrowest, widest = torch.aminmax(width)
    least, most = narrowest.item(), widest.item()
    if dtype.is_floating_point:
        if not least >= 0:  # true of NaN too
            raise _empty_range()
        if most == math.inf:
            return OpenRangePlan(spec, low, high)
    elif least < 0 or most >= 2**53 or working == dtype or dtype == torch.uint64:
        # A width of 64-bit integers can wrap round, so its sign proves nothing.
        flip = _SIGN_BIT if dtype == torch.uint64 else 0
        if ((low ^ flip) > (high ^ flip) if flip else low > high).any():
            raise _empty_range()
        if least < 0 or most >= 2**53:
            return HugeIntegerPlan(spec, low, width)
    if least == most:
        lowest, highest = torch.aminmax(low)
        start = lowest.item()
        if start == highest.item():
            if _scales_exactly(start, most, dtype):
                return ExactRangePlan(spec, start, start + most)
            # Arithmetic with one number is vectorised; broadcasting a short row is not.
            low, width = lowest, widest
    return (UniformPlan if dtype.is_floating_point else IntegerPlan)(spec, low, width)


def _scales_exactly(low: float, width: float, dtype: torch.dtype) -> bool:
    """Whether ``low + u * width`` is free of rounding: [0, 1], [-1, 1], [-2, 2] and so on."""
    is_power_of_two = width >= 1 and math.frexp(width)[0] == 0.5
    return is_power_of_two and low in (0, -width / 2) and dtype in (torch.float32, torch.float64)


def _empty_range() -> SpecError:
    return SpecError("The bounds hold no value. Give the spec low <= high, and no NaN.")


class _BoundedPlan(DrawPlan):
    """What the plans for ``Bounded`` share: they notice when the spec changes."""

    regular = True

    def __init__(self, spec: Any) -> None:
        self.spec = spec
        self.layout = self.shape, self.dtype, self.device = spec.shape, spec.dtype, spec.device
        self.size = tuple(concrete(self.shape))
        self.bounds = low, high = stored_bounds(spec)
        self.edits = -1 if torch.compiler.is_compiling() else edit_count(low) + edit_count(high)

    def is_current(self) -> bool:
        spec = self.spec
        low, high = stored_bounds(spec)
        return (
            low is self.bounds[0]
            and high is self.bounds[1]
            and (spec.shape, spec.dtype, spec.device) == self.layout
            and (torch.compiler.is_compiling() or edit_count(low) + edit_count(high) == self.edits)
        )


class UniformPlan(_BoundedPlan):
    """``low + u * width`` with u uniform on [0, 1), computed in place.

    No clamp is needed. Since u < 1, the product rounds to at most the float just below ``width``,
    which makes up for any rounding in ``width = high - low`` itself.
    """

    def __init__(self, spec: Any, low: Tensor, width: Tensor) -> None:
        super().__init__(spec)
        self.low, self.width, self.working = low, width, width.dtype

    def draw(self, shape: Shape, generator: Generator) -> Tensor:
        size = shape + self.size
        u = uniform(size, self.working, self.device, generator)
        u.mul_(self.width).add_(self.low)
        return u if self.working is self.dtype else u.to(self.dtype)


class ExactRangePlan(_BoundedPlan):
    """``UniformPlan`` in one kernel, for ranges where that cannot change a bit of the result.

    The kernel may fuse the product and the sum, and so round once where TorchRL rounds twice.
    """

    def __init__(self, spec: Any, low: float, high: float) -> None:
        super().__init__(spec)
        self.low, self.high = low, high

    def draw(self, shape: Shape, generator: Generator) -> Tensor:
        value = torch.empty(size=shape + self.size, dtype=self.dtype, device=self.device)
        return value.uniform_(self.low, self.high, generator=generator)


class OpenRangePlan(_BoundedPlan):
    """Floats where some ``high - low`` is infinite. Each element bends one uniform u its own way.

    * two finite bounds: ``low + u * width``, at half scale where the width overflows;
    * one finite bound: that bound, moved inwards by the exponential ``-log(1 - u)``;
    * no finite bound: the standard normal ``sqrt(2) * erfinv(2u - 1)``.
    """

    def __init__(self, spec: Any, low: Tensor, high: Tensor) -> None:
        super().__init__(spec)
        self.working = torch.promote_types(low.dtype, torch.float32)
        self.largest = torch.finfo(self.dtype).max
        low, high = low.to(self.working), high.to(self.working)
        open_below, open_above = low.isinf(), high.isinf()
        start = torch.where(open_below, high, low).nan_to_num_(posinf=0.0)
        end = torch.where(open_above, start, high)
        width = end - start
        # Each term below is None where no element needs it.
        self.scale = None
        if width.max().item() == math.inf:
            self.scale = width.isinf().to(self.working) + 1
            start = start / self.scale
            width = end / self.scale - start
        self.start, self.width = start, width
        free, one_sided = open_below & open_above, open_below ^ open_above
        self.free = free.to(self.working) if free.any() else None
        self.outwards = None
        if one_sided.any():
            self.outwards = open_below.to(self.working) - open_above.to(self.working)
        # Half a step of u, after doubling: it keeps 2u - 1 off -1, where erfinv is infinite.
        self.centre = torch.finfo(self.working).eps / 2 - 1

    def draw(self, shape: Shape, generator: Generator) -> Tensor:
        size = shape + self.size
        u = uniform(size, self.working, self.device, generator)
        value = (u * self.width).add_(self.start)
        if self.scale is not None:
            value.mul_(self.scale)
        if self.free is not None:
            value.addcmul_((u + u).add_(self.centre).erfinv_(), self.free, value=math.sqrt(2))
        if self.outwards is not None:
            value.addcmul_(u.neg_().log1p_(), self.outwards).clamp_(-self.largest, self.largest)
        return value if self.working is self.dtype else value.to(self.dtype)


class IntegerPlan(_BoundedPlan):
    """``low + floor(u * (width + 1))``: both bounds are included."""

    def __init__(self, spec: Any, low: Tensor, width: Tensor) -> None:
        super().__init__(spec)
        self.working = torch.float64 if self.dtype.itemsize > 2 else torch.float32
        self.low, self.count = low, (width + 1).to(self.working) if low.is_cpu else width + 1

    def draw(self, shape: Shape, generator: Generator) -> Tensor:
        size = shape + self.size
        if not self.low.is_cpu:
            return below(self.count, size, generator).add_(self.low).to(self.dtype)
        u = uniform(size, self.working, self.device, generator)
        return u.mul_(self.count).long().add_(self.low).to(self.dtype)


class HugeIntegerPlan(_BoundedPlan):
    """Ranges with more integers than a float64 can tell apart: draw bits, and retry the misses.

    ``width`` and the offsets are unsigned numbers held in int64. Sums wrap round to the right
    answer, and flipping the sign bit makes comparisons right too.
    """

    def __init__(self, spec: Any, low: Tensor, width: Tensor) -> None:
        super().__init__(spec)
        self.low, self.limit, self.bits = low, width ^ _SIGN_BIT, width
        for shift in (1, 2, 4, 8, 16, 32):  # set every bit below the highest
            self.bits = self.bits | (self.bits >> shift)

    def draw(self, shape: Shape, generator: Generator) -> Tensor:
        offset = torch.zeros(shape + self.size, dtype=torch.int64, device=self.device)
        missed = torch.ones_like(offset, dtype=torch.bool)
        while missed.any():  # each round settles at least half, on average
            fresh = torch.empty_like(offset).random_(_SIGN_BIT, None, generator=generator)
            offset = torch.where(missed, fresh & self.bits, offset)
            missed = (offset ^ _SIGN_BIT) > self.limit
        return offset.add_(self.low).to(self.dtype)
