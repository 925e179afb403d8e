"""Following a handover's recipes in a replay. No result shares memory with the tape."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor

from rlnb.recording.program.handover import Computed, Constant, Given, Handover, Made, Recipe
from rlnb.recording.program.slots import Block, View
from rlnb.recording.runtime.layout import Layout


class Delivery:
    """Each maker adds one object to a list, which starts with the inputs and the containers."""

    def __init__(
        self, handover: Handover, inputs: list[View], containers: int, layout: Layout
    ) -> None:
        self._inputs, self._layout = inputs, layout
        self._first = len(inputs) + containers
        self._makers: list[Callable[[list[Any]], Any]] = []
        self._slots: dict[Any, int] = {}
        self._sharers = Counter(view.block for view in _distinct_views(handover))
        self._stores = [(entry.place.set, self._slot(r)) for entry, r in handover.stores.items()]
        self._result = [None, *map(self._slot, handover.recipes)][-1]

    def __call__(self, given: list[Any]) -> Any:
        made = given.copy()
        for make in self._makers:
            made.append(make(made))
        for store, slot in self._stores:
            store(made[slot])
        return None if self._result is None else made[self._result]

    def _slot(self, recipe: Recipe) -> int:
        if isinstance(recipe, Given):
            return recipe.number + (0 if recipe.is_tensor else len(self._inputs))
        if id(recipe) not in self._slots:
            self._slots[id(recipe)] = self._add(self._maker(recipe))
        return self._slots[id(recipe)]

    def _add(self, maker: Callable[[list[Any]], Any]) -> int:
        self._makers.append(maker)
        return self._first + len(self._makers) - 1

    def _maker(self, recipe: Constant | Made | Computed) -> Callable[[list[Any]], Any]:
        if isinstance(recipe, Constant):
            value = recipe.value
            return lambda made: value
        if isinstance(recipe, Made):
            make, slots = recipe.make, list(map(self._slot, recipe.parts))
            return lambda made: make(*[made[slot] for slot in slots])
        view, block = recipe.view, recipe.view.block
        if block.storage is not None:  # a view of a weight stays one
            storage = block.storage
            return lambda made: view.on(storage)
        if block.is_input:
            number = next(n for n, each in enumerate(self._inputs) if each.block is block)
            start = self._inputs[number].start
            return lambda made: _view_beside(made[number], view, start)
        if self._sharers[block] == 1 and view.is_dense:
            tensor = self._layout.tensor_of(view)
            return lambda made: tensor.clone()
        slot = self._copy_of(block)
        return lambda made: view.on(made[slot])

    def _copy_of(self, block: Block) -> int:
        """Results that share memory in the function share one copy of it here."""
        if block not in self._slots:
            storage = self._layout.storage_of(block)
            self._slots[block] = self._add(lambda made: storage.clone())
        return self._slots[block]


def _distinct_views(handover: Handover) -> list[View]:
    """One for each tensor object that the handover makes."""
    recipes, found = [*handover.stores.values(), *handover.recipes], {}
    while recipes:
        recipe = recipes.pop()
        if isinstance(recipe, Made):
            recipes += recipe.parts
        elif isinstance(recipe, Computed):
            found[id(recipe)] = recipe.view
    return list(found.values())


def _view_beside(given: Tensor, view: View, start: int) -> Tensor:
    """`view` in the memory of `given`, which lies at byte `start` of the view's block."""
    shift = int(given.storage_offset()) * given.element_size() - start
    offset = view.offset + shift // view.dtype.itemsize
    return given.detach().view(view.dtype).as_strided(view.shape, view.stride, offset)
