"""Following a handover's recipes in a replay. No result shares memory with the tape."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor

from rlnb.recording.program.handover import Constant, Given, Handover, Made, Recipe
from rlnb.recording.program.slots import Ref, Role, View, leaves
from rlnb.recording.runtime.layout import Layout

Maker = Callable[[list[Any], list[Any]], Any]  # from the call's inputs and the objects so far


class Delivery:
    def __init__(self, handover: Handover, inputs: tuple[View | None, ...], layout: Layout) -> None:
        self._inputs, self._layout, self._result = inputs, layout, handover.result
        self._sharers = Counter(view.slot for view in leaves(handover.recipes, View))
        self._firsts: dict[int, int] = {}  # the first recipe for each slot
        self._makers = [self._maker(n, recipe) for n, recipe in enumerate(handover.recipes)]
        self._stores = [(layout(place).set, position) for place, position in handover.stores]

    def __call__(self, given: list[Any]) -> Any:
        """`given` holds the input tensors, and then the containers."""
        made: list[Any] = []
        for make in self._makers:
            made.append(make(given, made))
        for store, position in self._stores:
            store(made[position])
        return None if self._result is None else made[self._result]

    def _maker(self, position: int, recipe: Recipe) -> Maker:
        if isinstance(recipe, Given):
            number = recipe.number + (0 if recipe.is_tensor else len(self._inputs))
            return lambda given, made: given[number]
        if isinstance(recipe, (Constant, Ref)):
            value = recipe.value if isinstance(recipe, Constant) else self._layout(recipe)
            return lambda given, made: value
        if isinstance(recipe, Made):
            make, parts = recipe
            return lambda given, made: make(*[made[part] for part in parts])
        view, role = recipe, self._layout.slots[recipe.slot].role
        if role is Role.INPUT:
            homes = {n: v for n, v in enumerate(self._inputs) if v and v.slot == view.slot}
            number = min(homes, key=lambda n: (homes[n].start > view.start, -homes[n].start))
            whole = homes[number]
            return lambda given, made: _view_beside(given[number], view, whole.start)
        storage = self._layout.storage_of(view.slot)
        if role is Role.STATE:  # a view of a weight stays one
            return lambda given, made: view.on(storage)
        if self._sharers[view.slot] == 1 and view.is_dense:
            tensor = self._layout(view)
            return lambda given, made: tensor.clone()
        # Results that share memory in the function share one copy of it here.
        first = self._firsts.setdefault(view.slot, position)
        if first == position:
            return lambda given, made: view.on(storage.clone())
        return lambda given, made: view.on(made[first].untyped_storage())


def _view_beside(given: Tensor, view: View, start: int) -> Tensor:
    """`view` in the memory of `given`, which lies at byte `start` of the view's slot."""
    shift = int(given.storage_offset()) * given.element_size() - start
    return view.moved(view.slot, shift).on(given.untyped_storage())
