"""Gathering a program's kernels into groups, each of which a compiler can take as one function."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from rlnb.recording.passes.graphs import nesting
from rlnb.recording.program.handover import Handover
from rlnb.recording.program.kernel import Kernel
from rlnb.recording.program.program import Program
from rlnb.recording.program.slots import Role, View

_FEWEST = 4  # kernels that are worth a compiled call


@dataclass(eq=False, frozen=True)
class Group:
    kernels: list[Kernel]
    inputs: list[View]  # whole slots, flat, which hold values when it starts
    outputs: list[View]  # those whose values are needed after it


def grouped(program: Program) -> list[Any]:
    """The program's steps, with a Group for each run of kernels that can be compiled."""
    dtypes = defaultdict(set)
    for step in program.steps:
        for view in (*step.operands, *getattr(step, "made", ())):
            dtypes[view.slot].add(view.dtype)
    flat = {
        slot: View(slot, dtype, (program.slots[slot].nbytes // dtype.itemsize,), (1,), 0)
        for slot, (dtype, *others) in dtypes.items()
        if not others
    }
    needed = set(range(len(program.slots))) - program.having(Role.TEMPORARY)
    steps: list[Any] = []
    for run, can_compile in reversed(_reordered(program, flat)):
        if can_compile and len(run) >= _FEWEST:
            written = {slot for kernel in run for slot in kernel.writes}
            used = written.union(*(kernel.reads for kernel in run))
            given = used - {view.slot for kernel in run for view in kernel.made}
            inputs, outputs = ([flat[s] for s in sorted(x)] for x in (given, written & needed))
            steps.append(Group(run, inputs, outputs))
        else:
            steps += reversed(run)
        needed = needed.union(*(step.reads for step in run))
    return steps[::-1]


def _reordered(program: Program, flat: dict[int, View]) -> list[tuple[list[Any], bool]]:
    """Runs of kernels to compile, made as long as can be by moving the other steps aside.

    A random draw keeps its own kernel, so that a seed gives the same numbers, and moves ahead of
    the run. A check moves behind it: if it fails, the whole replay is undone anyway.
    """
    order: list[tuple[list[Any], bool]] = []
    run: list[Kernel] = []
    checks: list[Kernel] = []
    state = program.having(Role.STATE)

    def close() -> None:
        order.extend([(run.copy(), True), (checks.copy(), False)])
        run.clear()
        checks.clear()

    for step in program.steps:
        if isinstance(step, Handover) or _conflicts(step, checks):
            close()
        if isinstance(step, Handover):
            order.append(([step], False))
        elif _can_compile(step, flat, state):
            run.append(step)
        elif step.is_check and not step.writes and not step.is_random:
            checks.append(step)
        else:
            if _conflicts(step, run):
                close()
            order.append(([step], False))
    return order


def _conflicts(step: Kernel, earlier: list[Kernel]) -> bool:
    touched = step.reads | step.writes
    return any(each.writes & touched or each.reads & step.writes for each in earlier)


def _can_compile(kernel: Kernel, flat: dict[int, View], state: set[int]) -> bool:
    # An RNN is as quick as it can be. A write to a weight would only gain two copies.
    return (
        kernel.is_pure
        and not ("rnn" in kernel.name or kernel.writes & state)
        and not (kernel.edited and kernel.made)
        and all(
            view.slot in flat and nesting(view, flat[view.slot].shape[0]) is not None
            for view in (*kernel.operands, *kernel.made)
        )
        and all(v.is_dense and (v.start, v.end) == (0, flat[v.slot].end) for v in kernel.made)
    )
