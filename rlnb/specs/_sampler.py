"""The two ways to draw: once with ``rand``, or many times with a ``sampler``."""

import operator
from typing import Any

import torch
from torchrl.data import TensorSpec

from rlnb.specs import _containers, _discrete, _ranges  # noqa: F401  (they register their plans)
from rlnb.specs._plan import Generator, Shape, plan_for

__all__ = ["Sampler", "rand", "sampler"]


def rand(spec: TensorSpec, shape: Any = (), *, generator: Generator = None) -> Any:
    """Draw a random value of shape ``(*shape, *spec.shape)`` from ``spec``.

    ``shape`` is a sequence of sizes or one size. With a ``generator``, the global random state is
    left alone. In a loop, ``sampler`` gives the same values and plans only once.
    """
    return plan_for(spec).draw(_checked(shape, generator), generator)


def sampler(spec: TensorSpec) -> "Sampler":
    """DrawPlan how to draw from ``spec``, and return ``draw(shape=(), *, generator=None)``.

    The sampler follows the spec: a new mask, new bounds or a new entry holds from the next draw.
    """
    return Sampler(spec)


class Sampler:
    """A callable that draws from one spec. It holds no random state, and no draw is reused."""

    def __init__(self, spec: TensorSpec) -> None:
        self._plan = plan_for(spec)

    @property
    def spec(self) -> TensorSpec:
        return self._plan.spec

    def __call__(self, shape: Any = (), *, generator: Generator = None) -> Any:
        plan = self._plan
        if not plan.is_current():
            plan = self._plan = plan_for(plan.spec)
        return plan.draw(_checked(shape, generator), generator)

    def __reduce__(self) -> tuple[type, tuple[TensorSpec]]:
        # A copy plans again from its own copy of the spec.
        return type(self), (self.spec,)

    def __repr__(self) -> str:
        return f"Sampler({type(self.spec).__name__}, shape={tuple(self.spec.shape)})"


def _checked(shape: Any, generator: Generator) -> Shape:
    """``shape`` as a tuple of sizes, once both arguments have passed."""
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(
            f"generator must be a torch.Generator, not {type(generator).__name__}. "
            "For a seed, pass torch.Generator().manual_seed(seed)."
        )
    if isinstance(shape, (tuple, list)):
        if not shape:
            return ()
    elif shape is None:
        return ()
    elif not getattr(shape, "ndim", 0):
        shape = (shape,)
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"shape must be an integer or integers, not {shape!r}.") from None
    if sizes and min(sizes) < 0:
        raise ValueError(f"shape must hold no negative size, but is {sizes}.")
    return sizes
