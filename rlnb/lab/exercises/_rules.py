"""The rules that an exercise can state. A rule returns what is wrong with a call, or None."""

import inspect
import linecache
from collections.abc import Callable
from typing import Any

from rlnb.lab.exercises._work import Work

Rule = Callable[[Work], str | None]
Limit = float | Callable[..., float]

# A statement that spans lines returns to its first line, and a helper may be called a few times.
_REPEATS_OF_A_LOOP = 16


def at_most(
    *,
    operations: Limit | None = None,
    allocations: Limit | None = None,
    bytes: Limit | None = None,
    random_numbers: Limit | None = None,
    python_calls: Limit | None = None,
) -> Rule:
    """A budget for one call. Each limit is a number, or a function of the case's arguments."""

    def rule(work: Work) -> str | None:
        frequent = ", ".join(f"{name} ×{n}" for name, n in work.operations.most_common(4))
        for limit, used, what in [
            (operations, work.operations.total(), f"tensor operations ({frequent})"),
            (allocations, work.allocations, "new tensors"),
            (bytes, work.bytes, "bytes of new tensors"),
            (random_numbers, work.random_numbers, "random numbers"),
            (python_calls, work.calls.total(), "calls of Python functions"),
        ]:
            allowed = limit(*work.arguments.values()) if callable(limit) else limit
            if allowed is not None and used > allowed:
                return f"It takes {used:,} {what}, and the budget is {int(allowed):,}."
        return None

    return rule


def without(*operations: str) -> Rule:
    """Forbid tensor operations, by the names that `lab.count` shows. "div" covers "div_" too.

    "numpy" and "tolist" forbid those methods, which take the work to where no budget sees it.
    """

    def rule(work: Work) -> str | None:
        names = [*work.operations, *sorted(work.exits)]
        used = [name for name in names if name.removesuffix("_") in operations]
        return f"It uses `{used[0]}`, which this exercise does without." if used else None

    return rule


def calls(target: str | Callable[..., Any], at_most: int) -> Rule:
    """Limit the calls of a Python function, or of the function or module in a named parameter."""

    def rule(work: Work) -> str | None:
        called = work.arguments[target] if isinstance(target, str) else target
        function = inspect.unwrap(getattr(called, "forward", called))
        times = work.calls[getattr(function, "__code__", None) or function.__call__.__code__]
        name = target if isinstance(target, str) else function.__qualname__
        if times <= at_most:
            return None
        if at_most == 0:
            return f"It calls `{name}`, which this exercise does without."
        return f"It calls `{name}` {times:,} times, and the budget is {at_most:,}."

    return rule


def no_loop(work: Work) -> str | None:
    """Forbid a Python loop over the data. It shows only on a case of more than 16 turns."""
    for (file, number), times in work.lines.most_common(1):
        if times > _REPEATS_OF_A_LOOP:
            line = linecache.getline(file, number).strip() or f"line {number}"
            return f"It has a loop: `{line}` ran {times:,} times."
    return None
