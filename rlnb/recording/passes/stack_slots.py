"""The slots of a stacked program: a block for each of one member's, with a row for each member."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlnb._internals.batching import without_vmap_fallback
from rlnb.recording.program.kernel import Kernel
from rlnb.recording.program.program import Program
from rlnb.recording.program.slots import Ref, Role, Slot, View, leaves, without_repeats
from rlnb.recording.tape import KernelTracer
from rlnb.recording.tracing.kernels import KernelLog

# Runs a kernel on the blocks of its operands, for so many members, and returns its results.
Rule = Callable[[Kernel, dict[View, Tensor], int], Any]


class Rows:
    """The stacked program's Refs are each member's own, then its stream, then each slot's block."""

    def __init__(self, programs: Sequence[Program], refs: int, shared: set[int]) -> None:
        """Each program has so many `refs`. The states in `shared` are one tensor for all."""
        self.size, self._refs, first = len(programs), refs, programs[0]
        widest = [1] * len(first.slots)
        for step in (*first.setup, *first.steps):
            for view in (*step.operands, *getattr(step, "made", ())):
                widest[view.slot] = max(widest[view.slot], view.dtype.itemsize)
        self.slots: list[Slot] = []
        self._pitches: list[int] = []  # the bytes from one member's row to the next
        for number, slot in enumerate(first.slots):
            own = [program.slots[number].source for program in programs]
            is_shared = number in shared or (slot.role is Role.CONSTANT and len(set(own)) == 1)
            pitch = 0 if is_shared else -(-slot.nbytes // widest[number]) * widest[number]
            if slot.role is Role.STATE:
                slot = slot._replace(source=Ref((refs + 1) * self.size + number))
            elif slot.role is Role.CONSTANT and pitch:
                slot = slot._replace(source=b"".join(own))
            self.slots.append(slot._replace(nbytes=pitch * self.size or slot.nbytes))
            self._pitches.append(pitch)

    def stream_of(self, member: int) -> Ref:
        return Ref(self._refs * self.size + member)

    def of_one(self, leaf: Any, member: int) -> Any:
        """One member's view or Ref, in the stacked program."""
        if type(leaf) is Ref:
            return Ref(self._refs * member + leaf.number)
        return leaf.moved(leaf.slot, self._pitches[leaf.slot] * member)

    def of_all(self, view: View, members: range | None = None) -> View:
        members = members or range(self.size)
        step = self._pitches[view.slot] // view.dtype.itemsize
        first = self.of_one(view, members.start)
        return first._replace(shape=(len(members), *view.shape), stride=(step, *view.stride))

    def record(self, kernel: Kernel, members: range, rule: Rule) -> list[Kernel]:
        """The kernels that `rule` calls. Only shapes matter, so it runs on ones and zeros."""
        log, blocks, storages = KernelLog(), {}, {}
        log.slots = list(self.slots)
        for view in kernel.operands:
            slot = self.slots[view.slot]
            if view.slot not in storages:
                memory = torch.zeros(slot.nbytes, dtype=torch.uint8, device=slot.device)
                storages[view.slot] = memory.untyped_storage()
                log.place(memory, view.slot)
            has_rows = self._pitches[view.slot] or not slot.nbytes
            blocks[view] = (self.of_all(view, members) if has_rows else view).on(
                storages[view.slot]
            )
            if view.dtype.is_floating_point:
                without_repeats(blocks[view]).fill_(1)

        called: list[Kernel | None] = []
        tracer = KernelTracer(lambda *call: called.append(log.kernel(*call)))
        mode = torch.set_grad_enabled(kernel.grad_enabled)
        with mode, torch.random.fork_rng(devices=[]), without_vmap_fallback(), tracer:
            results = leaves(rule(kernel, blocks, len(members)), Tensor)
        steps = [each.located(kernel.line, kernel.callers) for each in called if each]
        draws = [n for n, step in enumerate(steps) if step.is_random]
        if log.objects or any(step.is_check for step in steps):
            raise RuntimeError("The rule depends on more than the shapes.")
        for n, member in zip(draws, members, strict=bool(draws)):  # a rule draws for each in turn
            steps[n] = replace(steps[n], stream=self.stream_of(member))
        for view, result in zip(leaves(kernel.result, View), results, strict=bool(kernel.made)):
            if view in kernel.made:
                steps = self._put(steps, log.view_of(result), self.of_all(view, members), kernel)
        self.slots = log.slots
        return steps

    def _put(self, steps: list[Kernel], result: View, place: View, kernel: Kernel) -> list[Kernel]:
        """Have `steps` leave their `result` in `place`: directly if it lies alike, or by a copy."""
        if result.shape != place.shape:
            raise RuntimeError("The rule gives another shape.")
        made = [view for step in steps for view in step.made if view.slot == result.slot]
        is_whole = [(view.start, view.end) for view in made] == [(0, result.end)]
        is_alike = result.dtype == place.dtype and result.lies_like(place) and not result.start
        if not (is_whole and is_alike and result.is_dense and result.slot >= len(self.slots)):
            copy = Kernel(torch.ops.aten._to_copy.default, (result,), {"dtype": place.dtype}, place)  # noqa: SLF001
            return [*steps, copy.located(kernel.line, kernel.callers)]

        def move(leaf: Any) -> Any:
            is_result = type(leaf) is View and leaf.slot == result.slot
            return leaf.moved(place.slot, place.start) if is_result else leaf

        return [step.mapped(move) for step in steps]
