"""The pass that makes one program of the members' programs. `stack` has the idea."""

from collections.abc import Sequence
from itertools import groupby
from operator import getitem
from typing import Any

from torch import Tensor

from rlnb._internals.batching import hide_at_this_level
from rlnb.recording.obstacles import Obstacle
from rlnb.recording.passes.stack import for_one, stack_kernel
from rlnb.recording.passes.stack_rules import STEP_COUNTING, one_tensor_at_a_time
from rlnb.recording.passes.stack_slots import Rows
from rlnb.recording.program.handover import Constant, Given, Handover, Made, Recipe
from rlnb.recording.program.kernel import Kernel
from rlnb.recording.program.program import Program
from rlnb.recording.program.slots import Ref, Role, View, leaves

Counts = tuple[int, int]  # of containers, and of tensors: in the order of `Given.is_tensor`


def check_alike(programs: Sequence[Program]) -> None:
    """They may differ in numbers, such as a learning rate, and in nothing else."""

    def outline(step: Any) -> Any:
        if isinstance(step, Handover):
            return repr(step)
        return step.op, step.operands, leaves(step.result, View)

    first, *others = dict.fromkeys(programs)
    for other in others:
        pairs = zip((*first.setup, *first.steps), (*other.setup, *other.steps), strict=False)
        differing = next((ours for ours, theirs in pairs if outline(ours) != outline(theirs)), None)
        sizes = [[slot[:3] for slot in each.slots] for each in (first, other)]
        if differing or sizes[0] != sizes[1] or first.inputs != other.inputs:
            line = getattr(differing, "line", None)
            cause = "The members take different branches, or work on different shapes."
            raise Obstacle(cause, "Choose with torch.where.", line and line._replace(callee=""))


def stacked(
    programs: Sequence[Program], rows: Rows, given: Counts, carried: Counts, in_step: bool
) -> Program:
    """Its inputs are the arguments, with a row for each member, and then what each has `carried`.

    `in_step` says that the members' optimizers have all taken the same number of steps.
    """
    first, steps = programs[0], list[Any]()
    for position in range(len(first.setup) + len(first.steps)):
        own = [(*program.setup, *program.steps)[position] for program in programs]
        if position == len(first.setup):
            setup, steps = steps, []
        if isinstance(own[0], Handover):
            steps.append(_Recipes(own[0], first, rows, given, carried).handover())
            continue
        # Neighbours whose numbers agree, such as the seeds of one learning rate, go together.
        texts = [program.text[position] for program in programs]
        for _, group in groupby(range(len(programs)), texts.__getitem__):
            start, *rest = group
            steps += _stacked_kernel(own[start], rows, range(start, start + 1 + len(rest)), in_step)
    inputs = [view and rows.of_all(view) for view in first.inputs[: given[1]]]
    for member in range(rows.size):
        inputs += [view and rows.of_one(view, member) for view in first.inputs[given[1] :]]
    return Program((*rows.slots,), (*inputs,), (*steps,), (*setup,), first.catches_errors)


def _stacked_kernel(kernel: Kernel, rows: Rows, members: range, in_step: bool) -> list[Kernel]:
    if kernel.op in STEP_COUNTING and not in_step:
        return [for_one(kernel, rows, member) for member in members]
    parts = one_tensor_at_a_time(kernel)
    return [each for part in parts for each in stack_kernel(part, rows, members)]


class _Recipes:
    """A result is made once, with the members' dimension hidden. A store is made for each."""

    def __init__(
        self, own: Handover, program: Program, rows: Rows, given: Counts, carried: Counts
    ) -> None:
        self._own, self._program, self._rows = own, program, rows
        self._given, self._carried = given, carried
        self._recipes: list[Recipe] = []
        self._positions: dict[tuple[int, int | None], int] = {}

    def handover(self) -> Handover:
        own, of_one, members = self._own, self._rows.of_one, range(self._rows.size)
        stores = [(of_one(place, m), self._write(n, m)) for m in members for place, n in own.stores]
        parts = {part for each in own.recipes if type(each) is Made for part in each.parts}
        for edit in sorted(set(range(len(own.recipes))) - parts - {n for _, n in own.stores}):
            self._write(edit, None)
        result = None if own.result is None else self._write(own.result, None)
        calls = [of_one(call, m) for call in own.calls for m in members]
        lent = [(of_one(place, m), of_one(view, m)) for m in members for place, view in own.lent]
        return Handover((*self._recipes,), (*stores,), (*calls,), (*lent,), result)

    def _write(self, position: int, member: int | None) -> int:
        if (position, member) not in self._positions:
            self._positions[position, member] = self._add(self._recipe(position, member))
        return self._positions[position, member]

    def _add(self, recipe: Recipe) -> int:
        self._recipes.append(recipe)
        return len(self._recipes) - 1

    def _made(self, make: Any, *parts: Recipe) -> Made:
        return Made(make, tuple(map(self._add, parts)))

    def _recipe(self, position: int, member: int | None) -> Recipe:
        recipe, rows = self._own.recipes[position], self._rows
        if isinstance(recipe, Constant):
            return recipe
        if isinstance(recipe, Made):
            return Made(recipe.make, tuple(self._write(part, member) for part in recipe.parts))
        if isinstance(recipe, Given) and recipe.number >= self._given[recipe.is_tensor]:
            if member is not None:
                return recipe._replace(
                    number=recipe.number + member * self._carried[recipe.is_tensor]
                )
        elif isinstance(recipe, Given) and not recipe.is_tensor:
            if member is None:
                return recipe
        elif (block := self._block_of(recipe)) is not None:
            if member is None:
                return self._made(hide_at_this_level, block)
            if not isinstance(recipe, View) or isinstance(block, Made):
                return self._made(getitem, block, Constant(member))
        if member is not None and isinstance(recipe, (View, Ref)):
            return rows.of_one(recipe, member)
        cause = "It returns one of a member's own objects, or keeps one of its arguments."
        raise Obstacle(cause, "Return and keep tensors that it has computed, or clones.")

    def _block_of(self, recipe: Recipe) -> Recipe | None:
        """The recipe for all the members' rows of a tensor, if they are in one block."""
        if not isinstance(recipe, View):
            return recipe if isinstance(recipe, Given) else None
        if self._program.slots[recipe.slot].role is not Role.INPUT:
            return self._rows.of_all(recipe)
        for number, whole in enumerate(self._program.inputs[: self._given[1]]):
            if whole and (whole.slot, whole.dtype) == (recipe.slot, recipe.dtype):
                within = Constant(recipe._replace(offset=recipe.offset - whole.offset))
                return self._made(_rows_within, Given(True, number), within)
        return None


def _rows_within(given: Tensor, view: View) -> Tensor:
    shape, stride = (len(given), *view.shape), (given.stride(0), *view.stride)
    return given.as_strided(shape, stride, given.storage_offset() + view.offset)
