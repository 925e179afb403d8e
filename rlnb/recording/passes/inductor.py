"""Handing a program to Inductor, which fuses its small kernels into a few loops in C++."""

import sys
import time
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from rlnb._internals.recording import find_cpp_compiler, inductor_compile
from rlnb._internals.tensors import foreach_copy_
from rlnb.recording.passes.graphs import run_flat
from rlnb.recording.passes.grouping import Group, grouped
from rlnb.recording.program.program import Program
from rlnb.recording.program.slots import Slot

_compiled: WeakKeyDictionary[Program, Program] = WeakKeyDictionary()


def require_compiler() -> None:
    try:
        find_cpp_compiler()
    except RuntimeError:
        raise RuntimeError(
            "compile=True needs a C++ compiler, and Inductor finds none. Install one (g++, "
            "clang++ or MSVC) or set CXX to it; or leave compile out, which needs no compiler."
        ) from None


class Fused:
    """One step in place of a group of kernels. What is made and used within it needs no memory."""

    def __init__(self, group: Group, slots: tuple[Slot, ...]) -> None:
        self.kernels, self.callers = group.kernels, group.kernels[-1].callers
        self.operands = list(dict.fromkeys([*group.inputs, *group.outputs]))
        self.reads, self.writes = ({v.slot for v in x} for x in (group.inputs, group.outputs))
        self.edited = [view for view in group.outputs if view.slot in self.reads]
        self._edited = list(map(self.operands.index, self.edited))

        def function(*flat: Tensor) -> list[Tensor]:
            # Inductor may move a read of an argument behind a write to it. So no argument is both
            # read and written: the new values of such slots are returned.
            given = {view.slot: tensor for view, tensor in zip(self.operands, flat, strict=True)}
            memory = given | {view.slot: given[view.slot].clone() for view in self.edited}
            run_flat(group.kernels, memory, slots)
            for slot in sorted(self.writes - self.reads):
                given[slot].copy_(memory[slot])
            return [memory[view.slot] for view in self.edited]

        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            examples = [
                torch.empty(view.shape, dtype=view.dtype, device=slots[view.slot].device)
                for view in self.operands
            ]
            graph = make_fx(function, tracing_mode="fake")(*examples)
            # A program's tensors never change their shapes, so there is no need to ask.
            self._function = inductor_compile(graph, examples, {"size_asserts": False})

    def __call__(self, *tensors: Tensor) -> None:
        if values := self._function(*tensors):
            foreach_copy_([tensors[n] for n in self._edited], list(values))


def compiled(program: Program, name: str) -> Program:
    """The program with each group of kernels as one step. Its other owners get it for nothing."""
    if program not in _compiled:
        note = f"rlnb.capture is compiling {name}, which may take a minute..."
        print(note, end="", file=sys.stderr, flush=True)
        started = time.perf_counter()
        try:
            with torch.random.fork_rng(devices=[]):
                steps: list[Any] = grouped(program)
                steps = [Fused(s, program.slots) if isinstance(s, Group) else s for s in steps]
        finally:
            print(f" {time.perf_counter() - started:.0f} s", file=sys.stderr)
        _compiled[program] = replace(program, steps=tuple(steps))
    return _compiled[program]
