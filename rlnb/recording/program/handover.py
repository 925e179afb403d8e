"""What a segment of kernels leaves for Python: results, writes into arguments, and stores.

Each object is noted as a recipe, so that every replay can make objects of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rlnb.recording.program.slots import Ref, View, leaves, map_leaves


class Given(NamedTuple):
    """A tensor or a container among the call's inputs."""

    is_tensor: bool
    number: int


class Constant(NamedTuple):
    value: Any


class Made(NamedTuple):
    """`make` applied to the objects of earlier recipes."""

    make: Callable[..., Any]
    parts: tuple[int, ...]


Recipe = Given | Constant | Made | Ref | View  # a view stands for a tensor that kernels computed


@dataclass(eq=False, frozen=True)
class Handover:
    """The end of a segment: before a call that runs in Python, and at the end of the program."""

    recipes: tuple[Recipe, ...] = ()
    stores: tuple[tuple[Ref, int], ...] = ()  # a place, and the recipe of what is put there
    calls: tuple[Ref, ...] = ()  # such as the step of an optimizer that is not fused
    lent: tuple[tuple[Ref, View], ...] = ()  # places whose tensors the calls may write to
    result: int | None = None

    def mapped(self, function: Callable[[Any], Any]) -> "Handover":
        """The same handover, with `function` applied to each view and each Ref."""
        parts = {name: getattr(self, name) for name in ("recipes", "stores", "calls", "lent")}
        return replace(self, **map_leaves((View, Ref), function, parts))

    @property
    def operands(self) -> list[View]:
        return leaves((self.recipes, self.lent), View)

    @property
    def reads(self) -> set[int]:
        return {view.slot for view in self.operands}

    @property
    def writes(self) -> set[int]:
        return {view.slot for _, view in self.lent}
