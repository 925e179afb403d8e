"""Lesson 6: the memory that the explorer needs."""

from typing import Any


def memory(width: int = 64, batch: int = 16, steps: int = 64, critics: int = 2, **_: Any) -> float:
    """A generous estimate of the memory that `recurrent_sac` needs, for an explorer."""
    return 4.0 * width * (critics + 1) * (60 * batch * steps + 100 * width)
