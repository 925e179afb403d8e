"""Errors that say where in a nested spec they arose."""

from typing import Any

__all__ = ["OutOfSpecError", "SpecError", "not_a_spec"]


class SpecError(ValueError):
    """A fault in one leaf. Each container that it passes through adds a key or a member's index."""

    path: tuple[str | int, ...] = ()

    def within(self, key: str | int) -> None:
        self.path = (key, *self.path)

    def __str__(self) -> str:
        if not self.path:
            return super().__str__()
        key = self.path[0] if len(self.path) == 1 else self.path
        return f"At {key!r}: {super().__str__()}"


class OutOfSpecError(SpecError, AssertionError):
    """A value outside its spec. Code written for TorchRL catches this as an AssertionError."""


def not_a_spec(thing: Any) -> TypeError:
    return TypeError(
        f"Expected a TorchRL spec, such as env.action_spec, but got {type(thing).__name__}."
    )
