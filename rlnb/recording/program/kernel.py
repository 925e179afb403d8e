"""One recorded kernel, in terms of views: what it reads, what it writes, and who called it."""

from dataclasses import dataclass
from functools import cache, cached_property
from types import CodeType
from typing import Any

import torch

from rlnb._internals.recording import kernel_name, parameters_of
from rlnb.recording.obstacles import Line
from rlnb.recording.program.slots import Block, View, leaves, views_in

Stack = tuple[tuple[str, CodeType], ...]  # each caller's module and code, outermost first


@dataclass(eq=False)
class Step:
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    line: Line | None
    stack: Stack = ()
    grad_enabled: bool = False

    @cached_property
    def name(self) -> str:
        return kernel_name(self.op)

    @cached_property
    def operands(self) -> list[View]:
        return views_in((self.args, self.kwargs))

    @cached_property
    def edited(self) -> list[View]:
        """The operands that it writes to."""
        names = (parameter.name for parameter in parameters_of(self.op))
        given = dict(zip(names, self.args, strict=False)) | self.kwargs
        return views_in([given.get(name) for name in _written_parameters(self.op)])

    @cached_property
    def made(self) -> list[View]:
        """The results that are in new memory."""
        given = {view.block for view in self.operands}
        return [view for view in views_in(self.result) if view.block not in given]

    @property
    def reads(self) -> set[Block]:
        return set() if _reads_only_shapes(self.name) else {view.block for view in self.operands}

    @property
    def writes(self) -> set[Block]:
        return {view.block for view in (*self.edited, *self.made)}

    @cached_property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.op.tags

    @cached_property
    def reads_a_value(self) -> bool:
        """Whether it gave Python a number, on which the rest of the tape may depend."""
        return any(isinstance(leaf, (int, float, complex)) for leaf in leaves(self.result))

    @cached_property
    def is_check(self) -> bool:
        """Whether a replay must confirm that it gives the value, or the shape, that it gave."""
        if self.name == "index":  # only a mask makes its shape depend on the data
            return any(view.dtype in (torch.bool, torch.uint8) for view in self.operands[1:])
        return (
            self.reads_a_value
            or torch.Tag.dynamic_output_shape in self.op.tags
            or self.name == "_pack_padded_sequence"
            or self.op.namespace != "aten"
        )

    @property
    def is_pure(self) -> bool:
        """Whether writing to memory is all that it does. An assertion writes nothing."""
        return bool(self.writes) and not (self.is_random or self.is_check)

    @property
    def does_work(self) -> bool:
        """False for a view and for an empty tensor, which need memory and no kernel."""
        if torch.Tag.inplace_view in self.op.tags or self.name in _ALLOCATIONS:
            return False
        return bool(self.writes) or self.is_check or not views_in(self.result)


_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_"}


def _reads_only_shapes(name: str) -> bool:
    return name.endswith("_like") or name.startswith("new_")


@cache
def _written_parameters(op: Any) -> list[str]:
    # Batch norm updates its running statistics without declaring it.
    undeclared = "_norm" in kernel_name(op) and "backward" not in kernel_name(op)
    return [
        parameter.name
        for parameter in parameters_of(op)
        if (parameter.alias_info and parameter.alias_info.is_write)
        or (undeclared and parameter.name.startswith("running_"))
    ]
