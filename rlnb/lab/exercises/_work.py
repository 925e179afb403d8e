"""Watching what an answer does while it runs."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType
from typing import Any

from rlnb.lab._counting import KernelCounter


@dataclass
class Work:
    """What one call of an answer did. Operations are counted as by `lab.count`, views included."""

    arguments: dict[str, Any]  # the case, by parameter name
    operations: Counter[str] = field(default_factory=Counter)
    allocations: int = 0
    bytes: int = 0
    random_numbers: int = 0
    calls: Counter[CodeType] = field(default_factory=Counter)  # of functions written in Python
    lines: Counter[tuple[str, int]] = field(default_factory=Counter)  # of the reader's own code
    exits: set[str] = field(default_factory=set)  # from torch, after which nothing is counted


def namespace_of(function: Callable[..., Any]) -> dict[str, Any] | None:
    """The globals that a function shares with the rest of its author's code."""
    if isinstance(function, partial):
        return namespace_of(function.func)
    if inspect.isclass(function):
        return vars(sys.modules[function.__module__])
    return getattr(inspect.unwrap(function), "__globals__", None)


@contextmanager
def counting_operations(work: Work, answer: Callable[..., Any]) -> Iterator[None]:
    with KernelCounter() as counter:
        yield
    work.operations, work.random_numbers = counter.operations, counter.random_numbers
    work.allocations, work.bytes = len(counter.sizes), sum(counter.sizes)


@contextmanager
def counting_python(work: Work, answer: Callable[..., Any]) -> Iterator[None]:
    own = namespace_of(answer)
    called: list[CodeType] = []

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        called.append(frame.f_code)
        return on_line if frame.f_globals is own else None

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            work.lines[frame.f_code.co_filename, frame.f_lineno] += 1
        return on_line

    def on_builtin(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function.__name__ in ("numpy", "tolist"):
            work.exits.add(function.__name__)

    before, profiler = sys.gettrace(), sys.getprofile()
    sys.setprofile(on_builtin)
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)
        sys.setprofile(profiler)
    work.calls.update(called[:-2])  # the last two calls are those that leave this `with` block
