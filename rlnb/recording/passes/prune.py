"""Dropping the kernels that a replay can do without. Each pass leaves every bit as it was."""

from collections import Counter, defaultdict

from rlnb.recording.program.handover import Handover
from rlnb.recording.program.kernel import Step
from rlnb.recording.program.slots import Block, View

Program = list[Step | Handover]


def without_unused(program: Program) -> Program:
    """Drop each kernel whose result nothing reads."""
    needed: set[Block] = set()
    kept = []
    for step in reversed(program):
        is_optional = isinstance(step, Step) and step.is_pure
        if not is_optional or any(b in needed or not b.is_temporary for b in step.writes):
            kept.append(step)
            needed |= step.reads
    return kept[::-1]


def without_copies(program: Program) -> Program:
    """Read the original in place of a copy, if neither changes while the copy is in use."""
    written, read = defaultdict(list), defaultdict(list)
    for position, step in enumerate(program):
        for block in step.writes:
            written[block].append(position)
        for block in step.reads:
            read[block].append(position)
    handovers = [(n, step) for n, step in enumerate(program) if isinstance(step, Handover)]
    handed = {block for _, handover in handovers for block in handover.reads}
    kept = []
    for position, step in enumerate(program):
        if isinstance(step, Step) and step.name in ("clone", "_to_copy") and step.made:
            original, copy = step.operands[0], step.made[0]
            changes = written[original.block]
            if not original.block.is_temporary:  # a live call may write to it
                changes = changes + [n for n, _ in handovers]
            last_read = max(read[copy.block], default=position)
            if (
                _is_laid_out_alike(original, copy)
                and written[copy.block] == [position]
                and copy.block not in handed
                and not any(position < n <= last_read for n in changes)
            ):
                for view in list(copy.block.views.values()):
                    original.block.take(view, -original.start)
                continue
        kept.append(step)
    return kept


def _is_laid_out_alike(a: View, b: View) -> bool:
    steps = zip(a.shape, a.stride, b.stride, strict=True)
    return (
        a.block.device == b.block.device
        and all(view.dtype == a.dtype for view in b.block.views.values())
        and all(size == 1 or one == other for size, one, other in steps)
    )


def split_off_constants(program: Program) -> tuple[list[Step], Program]:
    """The kernels that give the same at every call, such as `ones_like`, and the rest."""
    writers = Counter(block for step in program for block in step.writes)
    constant: set[Block] = set()
    once, rest = [], []
    for step in program:
        if (
            isinstance(step, Step)
            and step.is_pure
            and all(block.is_temporary and writers[block] == 1 for block in step.writes)
            and all(block.is_constant or block in constant for block in step.reads - step.writes)
        ):
            once.append(step)
            constant |= step.writes
        else:
            rest.append(step)
    return once, rest
