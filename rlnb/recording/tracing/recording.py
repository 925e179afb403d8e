"""From a watched call to a recording: a checked and trimmed program, with no memory yet."""

from typing import Any

import torch

from rlnb._internals.recording import generator_id, storage_id
from rlnb.recording.guards.kinds import Entry, Weight, same
from rlnb.recording.obstacles import Line, Unrecordable
from rlnb.recording.passes.prune import split_off_constants, without_copies, without_unused
from rlnb.recording.program.handover import Computed, Constant, Given, Handover, Made, Recipe
from rlnb.recording.program.kernel import Step
from rlnb.recording.program.slots import Block, View, leaves, map_leaves
from rlnb.recording.runtime.inputs import Inputs, separate
from rlnb.recording.signature import is_plain, layout_of
from rlnb.recording.tracing.tracer import Watcher


class Recording:
    """Raises `Unrecordable` if a replay could differ from the call that `watcher` saw."""

    def __init__(self, watcher: Watcher) -> None:
        if watcher.refusal:
            raise watcher.refusal
        self.facts, self.carried = watcher.facts, watcher.carried
        self.carried_layouts = [layout_of(entry.value) for entry in self.carried]
        self.kernels_seen = watcher.kernels_seen
        self.weights = [f.tensor for f in self.facts if type(f) is Weight and f.alias is not None]
        weights = set(map(storage_id, self.weights))

        views = watcher.argument_views + [watcher.memory.view_of(e.value) for e in self.carried]
        pinned = separate(views, watcher.memory, weights)
        self.program = watcher.program
        self._settle_handovers(len(watcher.argument_views))
        self.program = without_copies(without_unused(self.program))
        used = {view.block for step in self.program for view in step.operands}
        known = weights.union(map(storage_id, watcher.reach.cached_tensors()))
        self._check_origins(watcher, used - {watcher.memory.blocks.get(key) for key in known})
        self._check_undoable()
        self.inputs = Inputs(
            views,
            [n for n, view in enumerate(views) if view.block.is_input and view.block in used],
            {n: address for n, address in pinned.items() if views[n].block in used},
            weights,
            {b for step in self.steps for b in step.writes if b.is_input},
        )
        self.fingerprint = _fingerprint(self.program)
        self.constants, self.program = split_off_constants(self.program)

    @property
    def steps(self) -> list[Step]:
        return [step for step in self.program if isinstance(step, Step)]

    def _settle_handovers(self, arguments: int) -> None:
        """Keep only the stores that change something, and note what must be copied around them."""
        carried = {id(e.value): Given(True, arguments + n) for n, e in enumerate(self.carried)}
        rewritten: dict[int, Recipe] = {}

        def resolved(recipe: Recipe) -> Recipe:
            if isinstance(recipe, Made) and id(recipe) not in rewritten:
                rewritten[id(recipe)] = Made(recipe.make, tuple(map(resolved, recipe.parts)))
            is_constant = isinstance(recipe, Constant)
            return (
                carried.get(id(recipe[0]), recipe)
                if is_constant
                else rewritten.get(id(recipe), recipe)
            )

        held: dict[Entry, Recipe] = {}
        written: set[Block] = set()
        for position, step in enumerate(self.program):
            if isinstance(step, Step):
                written |= step.writes
                continue
            step.stores = {
                entry: resolved(recipe)
                for entry, recipe in step.stores.items()
                if not _is_unchanged(held.get(entry, Constant(entry.value)), recipe, written)
            }
            held |= step.stores
            step.recipes = list(map(resolved, step.recipes))
            step.written_inputs = {block for block in written if block.is_input}
            written = set()
            # A live call may write to what it can see, as some optimizers do to gradients.
            later = {
                b for s in self.program[position + 1 :] if isinstance(s, Step) for b in s.reads
            }
            step.lent = {
                e: r.view for e, r in held.items() if isinstance(r, Computed) and _is_in(r, later)
            }

    def _check_origins(self, watcher: Watcher, blocks: set[Block]) -> None:
        """No guard would notice if something that the walk did not find were replaced."""
        old = (value for value, _ in watcher.reach.old.values())
        known = [torch.default_generator, *(x for x in old if type(x) is torch.Generator)]
        for step in self.program:
            line = step.line if isinstance(step, Step) else None
            given = leaves((step.args, step.kwargs)) if isinstance(step, Step) else ()
            generators = {generator_id(x) for x in given if isinstance(x, torch.Generator)}
            strays = [
                view
                for view in step.operands
                if view.block in blocks and view.block.storage is not None
                if not view.block.is_constant and 0 not in view.shape
            ]
            if strays or not generators <= set(map(generator_id, known)):
                what = f"tensor of shape {list(strays[0].shape)}" if strays else "generator"
                raise Unrecordable(
                    f"It uses a {what} that rlnb cannot trace to an argument, a variable or an "
                    "attribute.",
                    "Pass it as an argument.",
                    line,
                )

    def _check_undoable(self) -> None:
        """A check that fails undoes the call so far, and a hook's work cannot be undone."""
        risky = None
        for step in self.program:
            if isinstance(step, Handover):
                risky = step.live if step.live and step.live.runs_user_code else risky
            elif step.is_check and risky:
                raise Unrecordable(
                    f"It reads a tensor's value after {risky}, which runs code of your own.",
                    "Read the value before that step, or return the tensor.",
                    step.line,
                )


def _is_in(recipe: Computed, blocks: set[Block]) -> bool:
    return recipe.view.block.is_temporary and recipe.view.block in blocks


def _is_unchanged(held: Recipe, recipe: Recipe, written: set[Block]) -> bool:
    if type(held) is not type(recipe):
        return False
    if isinstance(recipe, Computed):
        return held == recipe and not _is_in(recipe, written)
    return same(held[0], recipe[0]) if isinstance(recipe, Constant) else held == recipe


def _fingerprint(program: list[Step | Handover]) -> list[tuple[int, Any, Line | None]]:
    """For each step: a hash of what it does, the value that it gave Python, and its line."""
    numbers: dict[Block, int] = {}

    def place(view: View) -> Any:
        block = view.block
        if block.is_constant:
            assert block.storage is not None
            contents = torch.empty(0, dtype=torch.uint8).set_(block.storage.cpu())
            return contents.numpy().tobytes(), view.geometry
        return numbers.setdefault(block, len(numbers)), view.geometry

    def made(recipe: Recipe) -> Any:
        if isinstance(recipe, Made):
            return [made(part) for part in recipe.parts]
        if isinstance(recipe, Constant):
            return recipe.value if is_plain(type(recipe.value)) else id(recipe.value)
        return place(recipe.view) if isinstance(recipe, Computed) else recipe

    prints: list[tuple[int, Any, Line | None]] = []
    for step in program:
        if isinstance(step, Handover):
            work, read, line = [str(step.live), *map(made, step.recipes)], None, None
        else:
            given = map_leaves(torch.Generator, generator_id, (step.args, step.kwargs))
            work, line = [step.op, map_leaves(View, place, given)], step.line
            shapes = map_leaves(View, lambda view: view.shape, step.result)
            read = hash(repr((work, shapes))) if step.is_check else None
            work = [step.op] if step.is_check else work
        prints.append((hash(repr(work)), read, line))
    return prints


def first_difference(a: Recording, b: Recording) -> tuple[Line | None] | None:
    """Where two recordings part, unless a value that Python read explains why."""
    for (work, read, line), (other_work, other_read, _) in zip(
        a.fingerprint, b.fingerprint, strict=False
    ):
        if work != other_work:
            return (line,)
        if read != other_read:
            return None
    return None
