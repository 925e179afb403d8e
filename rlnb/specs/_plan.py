"""What a plan is, and how a spec finds its own."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torchrl.data import TensorSpec

from rlnb._internals.methods import is_original
from rlnb.specs._errors import not_a_spec
from rlnb.versions import untried

__all__ = [
    "COMMON_DTYPES",
    "DrawPlan",
    "Generator",
    "Shape",
    "concrete",
    "is_stock",
    "plan_for",
    "plans",
]

Shape = tuple[int, ...]
Generator = torch.Generator | None

# The dtypes that every kernel takes. Values of the others are made in a wider dtype, and cast.
COMMON_DTYPES = frozenset(
    (
        *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    )
)


class DrawPlan:
    """How to draw from one spec, with everything that no draw changes worked out beforehand.

    This base class is the general path: it asks the spec itself.
    """

    # Whether every draw is a tensor or an unnamed TensorDict with the spec's own shape and
    # device, so that it can go into a TensorDict unchecked.
    regular = False

    def __init__(self, spec: Any) -> None:
        self.spec = spec

    def is_current(self) -> bool:
        """Whether the spec still says what it said when the plan was made."""
        return True

    def draw(self, shape: Shape, generator: Generator) -> Any:
        if generator is None:
            return self.spec.rand(torch.Size(shape))
        # `spec.rand` takes no generator, so ours seeds the global ones, which are then put back.
        seed = torch.randint(2**62, (), generator=generator, device=generator.device)
        with torch.random.fork_rng(devices=range(torch.accelerator.device_count())):
            torch.manual_seed(int(seed))
            return self.spec.rand(torch.Size(shape))


_Planner = TypeVar("_Planner", bound=Callable[[Any], DrawPlan])
_PLANNERS: dict[type, Callable[[Any], DrawPlan]] = {}


def plans(*spec_types: type) -> Callable[[_Planner], _Planner]:
    """Register the decorated class or function as the planner for exactly these types."""

    def register(planner: _Planner) -> _Planner:
        _PLANNERS.update(dict.fromkeys(spec_types, planner))
        return planner

    return register


def is_stock(spec: Any, method: str) -> bool:
    """Whether ``spec`` is of one of TorchRL's own classes, and ``method`` was not replaced."""
    kind = type(spec)
    return kind in _PLANNERS and method not in spec.__dict__ and is_original(kind, method)


def plan_for(spec: Any) -> DrawPlan:
    if is_stock(spec, "rand") and not untried():
        return _PLANNERS[type(spec)](spec)
    if isinstance(spec, TensorSpec):
        return DrawPlan(spec)
    raise not_a_spec(spec)


def concrete(shape: Sequence[int]) -> Sequence[int]:
    """A spec's shape with 1 for each dynamic dimension, which TorchRL writes as -1."""
    return tuple(abs(size) for size in shape) if -1 in shape else shape
