"""Hearing of each Python call, and of each instruction in the user's code."""

import cProfile
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any
from unittest import mock

import torch

from rlnb.recording.obstacles import Line, is_library

# One thread traces at a time, since tracing changes things that belong to the whole process.
TRACING = threading.Lock()
_this_thread = threading.local()


def is_tracing() -> bool:
    return getattr(_this_thread, "is_tracing", False)


def would_disturb_a_profiler() -> bool:
    """A thread has one hook for profilers. Only cProfile can be put back after a loan of it."""
    return not isinstance(sys.getprofile(), (type(None), cProfile.Profile))


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def line_in(frames: list[FrameType]) -> Line | None:
    """The innermost of these lines that the user can edit, and what it calls."""
    users = [n for n, frame in enumerate(frames) if not is_library(module_of(frame))]
    own = [n for n in users if "-packages" not in frames[n].f_code.co_filename] or users
    if not own:
        return None
    frame, *inner = frames[own[-1] : own[-1] + 2]
    package = module_of(frames[-1]).partition(".")[0]
    is_inside = inner and module_of(inner[0]) != "torch._tensor"  # which has a tensor's methods
    return Line(frame.f_code.co_filename, frame.f_lineno, f"`{package}`" if is_inside else "")


@contextmanager
def listening(on_event: Callable[..., None], on_instruction: Callable[..., Any]) -> Iterator[None]:
    """Call `on_event` as a profiler is called, and `on_instruction` as a debugger is."""

    def on_start(frame: FrameType, event: str, value: Any) -> Any:
        if is_library(module_of(frame)):
            return None
        frame.f_trace, frame.f_trace_lines, frame.f_trace_opcodes = on_instruction, False, True
        return on_instruction

    profiler = sys.getprofile()
    with ExitStack() as stack:
        if gc.isenabled():  # a finalizer is no part of the function
            stack.callback(gc.enable)
            gc.disable()
        gc.collect(0)
        stack.enter_context(mock.patch.object(_this_thread, "is_tracing", True, create=True))
        # Or a function mode would turn attention layers away from the kernel that they use.
        stack.enter_context(mock.patch("torch.overrides.has_torch_function", lambda _: False))
        # On a device, the backward pass would run on a thread of its own, without these hooks.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        # Python 3.12 reports instructions only if some frame has asked before the hook is set.
        sys._getframe().f_trace_opcodes = True  # noqa: SLF001
        try:
            sys.settrace(on_start)
            sys.setprofile(on_event)
            yield
        finally:
            sys.setprofile(None)
            if sys.gettrace() is on_start:  # if not, a debugger has started
                sys.settrace(None)
            if isinstance(profiler, cProfile.Profile):
                profiler.enable()
