"""A program: steps on numbered slots. It holds no live object, so many owners can share it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from rlnb.recording.program.kernel import Kernel
from rlnb.recording.program.slots import Ref, Role, Slot, View

_in_use: WeakValueDictionary[Any, "Program"] = WeakValueDictionary()


@dataclass(eq=False, frozen=True)
class Program:
    slots: tuple[Slot, ...]
    inputs: tuple[View | None, ...]  # where each input is copied to, if anything uses it
    steps: tuple[Any, ...]  # kernels, in segments that each end in a handover
    setup: tuple[Kernel, ...] = ()  # kernels that give the same at every call, and run once
    catches_errors: bool = False  # whether the function might go on after a kernel's error

    def mapped(self, function: Callable[[Any], Any]) -> "Program":
        """The same program, with `function` applied to each view and each Ref of its steps."""
        setup, steps = ([s.mapped(function) for s in each] for each in (self.setup, self.steps))
        return replace(self, setup=tuple(setup), steps=tuple(steps))

    def having(self, role: Role) -> set[int]:
        return {number for number, slot in enumerate(self.slots) if slot.role is role}

    def renumbered(self) -> tuple["Program", list[int]]:
        """Number slots and Refs in the order of first use, so that equal work is an equal program.

        Also returns the former number of each Ref.
        """
        numbers: dict[int, int] = {}
        refs: dict[int, int] = {}
        slots: list[Slot] = []

        def renumber(leaf: Any) -> Any:
            if type(leaf) is Ref:
                return Ref(refs.setdefault(leaf.number, len(refs)))
            number = numbers.setdefault(leaf.slot, len(numbers))
            if number == len(slots):
                slot = self.slots[leaf.slot]
                is_state = slot.role is Role.STATE
                slots.append(slot._replace(source=renumber(slot.source)) if is_state else slot)
            if leaf.end > slots[number].nbytes:
                slots[number] = slots[number]._replace(nbytes=leaf.end)
            return leaf.moved(number)

        program = self.mapped(renumber)
        inputs = [renumber(v) if v and v.slot in numbers else None for v in self.inputs]
        return replace(program, slots=tuple(slots), inputs=tuple(inputs)), list(refs)

    @cached_property
    def text(self) -> tuple[str, ...]:
        """Each step in full. Unlike `==` on its parts, text tells 1 from 1.0 and 0.0 from -0.0."""
        return tuple(map(repr, (*self.setup, *self.steps)))

    def shared(self) -> "Program":
        """An equal program that is in use already, with whatever was compiled for it, or this."""
        lines = tuple(getattr(step, "line", None) for step in self.steps)
        key = self.slots, self.inputs, self.text, lines, self.catches_errors
        return _in_use.setdefault(key, self)
