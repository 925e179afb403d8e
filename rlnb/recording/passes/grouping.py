"""Gathering a tape's kernels into groups, each of which a compiler can take as one function."""

from dataclasses import dataclass
from typing import Any

from rlnb.recording.passes.graphs import can_trace
from rlnb.recording.program.handover import Handover
from rlnb.recording.program.kernel import Step
from rlnb.recording.program.slots import Block

_FEWEST = 4  # kernels that are worth a compiled call


@dataclass(eq=False)
class Group:
    steps: list[Step]
    inputs: list[Block]  # which hold values when it starts
    outputs: list[Block]  # whose values are needed after it


def grouped(program: list[Step | Handover]) -> list[Any]:
    order = _reordered(program)
    result: list[Any] = []
    for position, item in enumerate(order):
        if not isinstance(item, list) or len(item) < _FEWEST:
            result += item if isinstance(item, list) else [item]
            continue
        later = {block for step in _flat(order[position + 1 :]) for block in step.reads}
        written = {block for step in item for block in step.writes}
        made = {view.block for step in item for view in step.made}
        # In the order of first use, so that Inductor's cache knows the function next time.
        blocks = dict.fromkeys(v.block for step in item for v in (*step.operands, *step.made))
        used = written.union(*(step.reads for step in item))
        inputs = [block for block in blocks if block in used and block not in made]
        outputs = [b for b in blocks if b in written and (b in later or not b.is_temporary)]
        result.append(Group(item, inputs, outputs))
    return result


def _flat(order: list[Any]) -> list[Any]:
    return [step for item in order for step in (item if isinstance(item, list) else [item])]


def _reordered(program: list[Step | Handover]) -> list[Any]:
    """Lists of kernels to compile, made as long as can be by moving the other steps aside.

    A random draw keeps its own kernel, so that a seed gives the same numbers, and moves ahead of
    the group. A check moves behind it: if it fails, the whole replay is undone anyway.
    """
    order: list[Any] = []
    group: list[Step] = []
    checks: list[Step] = []

    def close() -> None:
        order.extend([group.copy(), *checks])
        group.clear()
        checks.clear()

    for step in program:
        if isinstance(step, Handover) or _conflicts(step, checks):
            close()
        if isinstance(step, Handover):
            order.append(step)
        elif can_trace(step):
            group.append(step)
        elif step.is_check and not step.writes and not step.is_random:
            checks.append(step)
        else:
            if _conflicts(step, group):
                close()
            order.append(step)
    return order


def _conflicts(step: Step, earlier: list[Step]) -> bool:
    reads, writes = step.reads, step.writes
    return any(each.writes & (reads | writes) or each.reads & writes for each in earlier)
