"""Lesson 1: a target of one weight, and the memory that the explorer needs."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn


def follow(path: Iterable[float], rule: Callable[..., Any], **options: Any) -> list[float]:
    """The values of a one-weight target, from 0, while its source moves along `path`."""
    source, target = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    source.weight.data.zero_()
    updater, values = rule(source=source, target=target, **options), []
    for value in path:
        source.weight.data.fill_(value)
        updater.step()
        values.append(target.weight.item())
    return values


def memory(width: int, depth: int = 2, **_: Any) -> int:
    """Bytes for about twenty float32 copies of the network: two each, and those of the check."""
    return 20 * 4 * (width + 8) * width * depth
