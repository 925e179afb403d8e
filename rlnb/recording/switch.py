"""What decides from outside whether a tape may be trusted: the user, a debugger, a notebook."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

_eager_blocks: list[None] = []
_cells = [0]
_MONITORING = getattr(sys, "monitoring", None)  # through which debuggers work since Python 3.12


@contextmanager
def eager() -> Iterator[None]:
    """Turn all replay off within a block, in every thread. `RLNB_EAGER=1` does so for a process."""
    _eager_blocks.append(None)
    try:
        yield
    finally:
        _eager_blocks.pop()


def why_replay_is_off() -> str | None:
    if _eager_blocks or os.environ.get("RLNB_EAGER", "0") not in ("", "0"):
        return "rlnb.eager() or RLNB_EAGER has turned replay off."
    if sys.gettrace() or (_MONITORING and _MONITORING.get_tool(_MONITORING.DEBUGGER_ID)):
        return "A debugger or a coverage tool is watching, and must see each line run."
    return None


def cells_run() -> int:
    """A number that grows when IPython has run a cell, which may have redefined anything."""
    return _cells[0]


def count_cells() -> None:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell and _after_a_cell not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _after_a_cell)


def let_autoreload_find(function: Any) -> None:
    """%autoreload updates the functions among a module's globals, where a decorator hid this."""
    is_global = type(function) is FunctionType and function.__qualname__.isidentifier()
    if is_global and "IPython" in sys.modules and function.__module__ != "__main__":
        function.__globals__[f"_uncaptured_{function.__name__}"] = function


def _after_a_cell(result: Any) -> None:
    _cells[0] += 1
