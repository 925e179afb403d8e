"""The private parts of TorchRL's specs that sampling reads."""

from typing import Any

from torch import Tensor

__all__ = [
    "choices_of",
    "dim_names_of",
    "members_of",
    "specs_of",
    "stored_bounds",
]


def stored_bounds(spec: Any) -> tuple[Tensor, Tensor]:
    """The tensors behind a ``Bounded``'s ``low`` and ``high``. They broadcast to its shape.

    Inside a batched ``Composite`` the public properties expand and copy them on every read.
    """
    space = spec.space
    return space._low, space._high


def specs_of(composite: Any) -> dict[str, Any]:
    """The live dict of a plain ``Composite``'s entries, those that are None included."""
    return composite._specs


def dim_names_of(composite: Any) -> list[str | None] | None:
    """A ``Composite``'s dimension names, or None where it has none."""
    return composite._td_dim_names


def members_of(stack: Any) -> list[Any]:
    """The live list of specs in a ``Stacked`` or a ``StackedComposite``."""
    return stack._specs


def choices_of(choice: Any) -> list[Any]:
    """The live list of specs, or of non-tensor values, in a ``Choice``."""
    return choice._choices
