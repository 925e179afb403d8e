"""Why a function cannot be replayed, and the line of the user's at which that shows."""

import sys
from functools import cache
from inspect import unwrap
from linecache import getline
from typing import Any, NamedTuple

from rlnb.explaining import Reason

_LIBRARIES = {"torch", "tensordict", "torchrl", "rlnb", "numpy"}
_LIBRARIES |= {"typing_extensions", "pyvers", "hoptorch", "sympy"}  # which those call


@cache
def is_library(module: str) -> bool:
    """Whether a module's code is trusted to read only what it names. All other is the user's."""
    package = module.partition(".")[0]
    known = package in _LIBRARIES or package in sys.stdlib_module_names
    known |= module.startswith("namedtuple_")  # the module of a named tuple's constructor
    return known and not module.startswith(("rlnb.lessons", "rlnb.benchmarks"))


class Line(NamedTuple):
    file: str
    number: int
    callee: str = ""  # installed code that this line calls, if that is where the trouble lies

    def __str__(self) -> str:
        if "ipykernel_" in self.file or self.file.startswith("<ipython"):  # a cell has no name
            return f"line {self.number} of a cell, `{getline(self.file, self.number).strip()}`"
        return f"{self.file}:{self.number}"


def first_line(function: Any) -> Line:
    """Where a function, a partial or a module's `forward` is defined."""
    function = getattr(function, "func", function)
    code = getattr(unwrap(getattr(function, "forward", function)), "__code__", None)
    return Line(code.co_filename, code.co_firstlineno) if code else Line(type(function).__name__, 1)


class Obstacle(Exception):
    """A tape of this call would not do what the function does. It is never raised to the user."""

    def __init__(self, cause: str, cure: str, line: Line | None = None) -> None:
        super().__init__(cause, cure, line)
        self.cause, self.cure, self.line = cause, cure, line

    def reason(self, default: Line) -> Reason:
        line = self.line or default
        if not line.callee:
            return Reason(str(line), self.cause, self.cure)
        cure = "Call that before or after the captured function, and pass tensors between them."
        return Reason(str(line), f"{self.cause} That happens inside {line.callee}.", cure)
