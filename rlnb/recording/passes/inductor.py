"""Handing a tape to Inductor, which fuses its small kernels into a few loops in C++."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from rlnb._internals.recording import find_cpp_compiler, inductor_compile
from rlnb.recording.passes.graphs import as_function, flat_view
from rlnb.recording.passes.grouping import Group, grouped
from rlnb.recording.runtime.layout import Layout
from rlnb.recording.tracing.recording import Recording


def require_compiler() -> None:
    try:
        find_cpp_compiler()
    except RuntimeError:
        raise RuntimeError(
            "compile=True needs a C++ compiler, and Inductor finds none. Install one (g++, "
            "clang++ or MSVC) or set CXX to it; or leave compile out, which needs no compiler."
        ) from None


class Compiled:
    """Stands in a tape for a group of kernels. What is made and used within it needs no block."""

    def __init__(self, group: Group) -> None:
        blocks = list(dict.fromkeys([*group.inputs, *group.outputs]))
        self.operands = list(map(flat_view, blocks))
        self.reads, self.writes = set(group.inputs), set(group.outputs)
        self.edited = [view for step in group.steps for view in step.edited]
        self.stack = group.steps[-1].stack
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            examples = [
                torch.empty(view.shape, dtype=view.dtype, device=view.block.device)
                for view in self.operands
            ]
            function = as_function(group.steps, blocks, group.outputs)
            graph = make_fx(function, tracing_mode="fake")(*examples)
            # The tape's tensors never change their shapes, so there is no need to ask.
            self._function = inductor_compile(graph, examples, {"size_asserts": False})

    def bind(self, layout: Layout) -> Callable[[], Any]:
        return partial(self._function, *map(layout.tensor_of, self.operands))


def compiled(recording: Recording, name: str) -> list[Any]:
    """The recording's program, with each group of kernels as one step."""
    print(f"rlnb.capture is compiling {name}, which may take a minute...", end="", file=sys.stderr)
    sys.stderr.flush()
    started = time.perf_counter()
    try:
        with torch.random.fork_rng(devices=[]):
            return [Compiled(x) if isinstance(x, Group) else x for x in grouped(recording.program)]
    finally:
        print(f" {time.perf_counter() - started:.0f} s", file=sys.stderr)
