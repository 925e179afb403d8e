"""Stacking: one kernel for all the members, in place of one for each.

Every slot becomes a block with a row for each member, so every view gains a first dimension. The
stacked form of a kernel is whatever `torch.vmap` calls for it. That is recorded in its turn, so
vmap's own cost is paid once.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlnb.recording.passes.stack_rules import RULES
from rlnb.recording.passes.stack_slots import Rows
from rlnb.recording.program.kernel import Kernel
from rlnb.recording.program.slots import View, leaves, map_leaves


def stack_kernel(kernel: Kernel, rows: Rows, members: range) -> list[Kernel]:
    """Kernels that do for each of `members` what `kernel` does for one."""
    if kernel.op in RULES or not (kernel.is_random or kernel.is_check):
        try:
            return rows.record(kernel, members, RULES.get(kernel.op, by_vmap))
        except (RuntimeError, TypeError, ValueError):  # vmap has no rule for it
            pass
    return [for_one(kernel, rows, member) for member in members]


def by_vmap(kernel: Kernel, blocks: dict[View, Tensor], size: int) -> Any:
    """Run `kernel` on the rows of `blocks`. A tensor that all members share has no rows."""

    def call(tensors: dict[View, Tensor], _: Tensor) -> list[Tensor]:
        args, kwargs = map_leaves(View, tensors.get, (kernel.args, kernel.kwargs))
        return leaves(kernel.op(*args, **kwargs), Tensor)

    dims = {view: 0 if block.ndim > len(view.shape) else None for view, block in blocks.items()}
    return torch.vmap(call, in_dims=(dims, 0))(blocks, torch.empty(size))


def for_one(kernel: Kernel, rows: Rows, member: int) -> Kernel:
    """The way that is always right: the member's own kernel, on its own rows.

    It draws from the member's own random stream, and so draws what it would draw alone.
    """
    own = kernel.mapped(lambda leaf: rows.of_one(leaf, member))
    return replace(own, stream=rows.stream_of(member)) if kernel.is_random else own
