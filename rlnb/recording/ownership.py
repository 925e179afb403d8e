"""Keeping a tape for only as long as its owner lives.

A tape's guards hold the agent's parts, and those may hold the agent. So a tape that a class's
method keeps would keep every agent alive. For the length of each full garbage collection, the
owner therefore holds the tape in place of its keeper. If nobody else holds the owner, both go.
"""

import gc
import weakref
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

_KEY = "_rlnb_tapes"
_owned: weakref.WeakSet["Kept[Any]"] = weakref.WeakSet()


class Kept(Generic[Value]):
    """Holds `value`, which becomes None once the object in its attribute `owner` is garbage."""

    def __init__(self, value: Value) -> None:
        self.value: Value | None = value
        self._weak = weakref.ref(value)

    def tie_to(self, owner: Any) -> None:
        if can_own(owner):
            self.value.owner = owner  # type: ignore[union-attr]
            _owned.add(self)
            if _around_a_collection not in gc.callbacks:
                gc.callbacks.append(_around_a_collection)

    def hand_to_owner(self) -> None:
        if (value := self.value) is not None:
            vars(value.owner).setdefault(_KEY, []).append(value)  # type: ignore[attr-defined]
            self.value = None

    def take_back(self) -> None:
        if (value := self._weak()) is not None:
            self.value = value
            vars(value.owner).pop(_KEY, None)  # type: ignore[attr-defined]


def can_own(value: Any) -> bool:
    return type(getattr(value, "__dict__", None)) is dict


def _around_a_collection(phase: str, info: dict[str, int]) -> None:
    for each in list(_owned) if info["generation"] == 2 else ():
        each.hand_to_owner() if phase == "start" else each.take_back()
