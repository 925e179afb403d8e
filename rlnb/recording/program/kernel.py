"""One recorded kernel, in terms of views: what it reads, what it writes, and who called it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from types import CodeType
from typing import Any

import torch

from rlnb._internals.recording import kernel_name, parameters_of
from rlnb.recording.obstacles import Line
from rlnb.recording.program.slots import Ref, View, leaves, map_leaves

Callers = tuple[tuple[str, CodeType], ...]  # each one's module and code, outermost first

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_"}


@dataclass(eq=False, frozen=True)
class Kernel:
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    grad_enabled: bool = False
    line: Line | None = field(default=None, repr=False)
    callers: Callers = field(default=(), repr=False)
    stream: Ref | None = None  # the random stream that it draws from in place of the global one

    def mapped(self, function: Callable[[Any], Any]) -> "Kernel":
        """The same kernel, with `function` applied to each view and each Ref."""
        parts = self.args, self.kwargs, self.result, self.stream
        args, kwargs, result, stream = map_leaves((View, Ref), function, parts)
        fixed = self.grad_enabled, self.line, self.callers
        return Kernel(self.op, args, kwargs, result, *fixed, stream)

    def located(self, line: Line | None, callers: Callers) -> "Kernel":
        return replace(self, line=line, callers=callers)

    @property
    def name(self) -> str:
        return kernel_name(self.op)

    @cached_property
    def named(self) -> dict[str, Any]:
        """Its arguments, by the names of its parameters."""
        names = (parameter.name for parameter in parameters_of(self.op))
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    @cached_property
    def operands(self) -> list[View]:
        return leaves((self.args, self.kwargs), View)

    @cached_property
    def edited(self) -> list[View]:
        """The operands that it writes to."""
        return leaves([self.named.get(name) for name in _written_parameters(self.op)], View)

    @cached_property
    def made(self) -> list[View]:
        """The results that are in new memory."""
        given = {view.slot for view in self.operands}
        return [view for view in leaves(self.result, View) if view.slot not in given]

    @cached_property
    def reads(self) -> set[int]:
        reads_only_shapes = self.name.endswith("_like") or self.name.startswith("new_")
        return set() if reads_only_shapes else {view.slot for view in self.operands}

    @cached_property
    def writes(self) -> set[int]:
        return {view.slot for view in (*self.edited, *self.made)}

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.op.tags

    @property
    def reads_a_value(self) -> bool:
        """Whether it gave Python a number, on which the rest of the tape may depend."""
        return bool(leaves(self.result, (int, float, complex)))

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
        return bool(self.writes) or self.is_check or not leaves(self.result, View)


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
