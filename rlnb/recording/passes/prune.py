"""Dropping the kernels that a replay can do without. Each pass leaves every bit as it was."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

from rlnb.recording.program.handover import Handover
from rlnb.recording.program.kernel import Kernel
from rlnb.recording.program.program import Program
from rlnb.recording.program.slots import Role, View


def pruned(program: Program) -> Program:
    return with_constants_set_up(without_copies(without_unused(program)))


def without_unused(program: Program) -> Program:
    """Drop each kernel whose result nothing reads."""
    unread, kept = program.having(Role.TEMPORARY), []
    for step in reversed(program.steps):
        if not (isinstance(step, Kernel) and step.is_pure and step.writes <= unread):
            kept.append(step)
            unread -= step.reads
    return replace(program, steps=tuple(reversed(kept)))


def without_copies(program: Program) -> Program:
    """Read the original in place of a copy, if neither changes while the copy is in use."""
    written, last_read, dtypes = defaultdict(list), dict[int, int](), defaultdict(set)
    for position, step in enumerate(program.steps):
        last_read |= dict.fromkeys(step.reads, position)
        for slot in step.writes:
            written[slot].append(position)
        for view in step.operands:
            dtypes[view.slot].add(view.dtype)
    handovers = {n: step for n, step in enumerate(program.steps) if isinstance(step, Handover)}
    handed = {slot for handover in handovers.values() for slot in handover.reads}
    originals: dict[int, View] = {}

    def redirect(leaf: Any) -> Any:
        original = originals.get(leaf.slot) if type(leaf) is View else None
        return leaf if original is None else leaf.moved(original.slot, original.start)

    kept = []
    for position, step in enumerate(program.steps):
        if any(view.slot in originals for view in step.operands):
            step = step.mapped(redirect)
        if isinstance(step, Kernel) and step.name in ("clone", "_to_copy") and step.made:
            original, copy = step.operands[0], step.made[0]
            source, changes = program.slots[original.slot], written[original.slot]
            if source.role is not Role.TEMPORARY:  # a call that runs in Python may write to it
                changes = [*changes, *handovers]
            if (
                source.device == program.slots[copy.slot].device
                and dtypes[copy.slot] | {copy.dtype} == {original.dtype}
                and original.lies_like(copy)
                and written[copy.slot] == [position]
                and copy.slot not in handed
                and not any(position < n <= last_read.get(copy.slot, 0) for n in changes)
            ):
                originals[copy.slot] = original
                continue
        kept.append(step)
    return replace(program, steps=tuple(kept))


def with_constants_set_up(program: Program) -> Program:
    """Move the kernels that give the same at every call, such as `ones_like`, to the setup."""
    writers = Counter(slot for step in program.steps for slot in step.writes)
    written_once = {slot for slot in program.having(Role.TEMPORARY) if writers[slot] == 1}
    constant, once, rest = program.having(Role.CONSTANT), [], []
    for step in program.steps:
        is_pure = isinstance(step, Kernel) and step.is_pure
        if is_pure and step.writes <= written_once and step.reads - step.writes <= constant:
            once.append(step)
            constant |= step.writes
        else:
            rest.append(step)
    return replace(program, setup=(*program.setup, *once), steps=tuple(rest))
