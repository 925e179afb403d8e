"""What a call leaves for Python: its result, its writes into arguments, and what it stores.

Each is noted as a recipe, so that every replay can make objects of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from tensordict import TensorDict
from torch import Tensor

from rlnb._internals.containers import entries_of, new_tensordict
from rlnb._internals.recording import has_spent_graph
from rlnb.recording.guards.kinds import MISSING, Entry, same
from rlnb.recording.obstacles import Unrecordable
from rlnb.recording.program.slots import Block, Memory, View
from rlnb.recording.signature import Arguments, fields_of, frame_of, is_plain, is_record
from rlnb.recording.tracing.eager_calls import LiveCall


class Given(NamedTuple):
    """A tensor or a container among the arguments."""

    is_tensor: bool
    number: int


class Constant(NamedTuple):
    value: Any


class Made(NamedTuple):
    """`make(*parts)`."""

    make: Callable[..., Any]
    parts: tuple["Recipe", ...]


class Computed(NamedTuple):
    view: View


Recipe = Given | Constant | Made | Computed


@dataclass(eq=False)
class Handover:
    """A point at which Python must see the call's work: before a live call, and at the end."""

    stores: dict[Entry, Recipe]
    live: LiveCall | None = None
    recipes: list[Recipe] = field(default_factory=list)  # edits of arguments, and last the result
    written_inputs: set[Block] = field(default_factory=set)  # to be copied to the real tensors
    lent: dict[Entry, View] = field(default_factory=dict)  # to be copied back after the live call

    @property
    def operands(self) -> list[View]:
        recipes = [*self.stores.values(), *self.recipes]
        views = [view for recipe in recipes for view in computed_in(recipe)]
        return [*views, *self.lent.values()]

    @property
    def writes(self) -> set[Block]:
        return {view.block for view in self.lent.values()}

    @property
    def reads(self) -> set[Block]:
        return {view.block for view in self.operands}


def needs_gradients(tensor: Tensor) -> bool:
    """One whose graph is spent passes as detached, as the `td_error` of TorchRL's SAC must."""
    return tensor.requires_grad and not has_spent_graph(tensor)


def computed_in(recipe: Recipe) -> list[View]:
    if isinstance(recipe, Made):
        return [view for part in recipe.parts for view in computed_in(part)]
    return [recipe.view] if isinstance(recipe, Computed) else []


class RecipeWriter:
    """Make it before the call, so that it can tell what the call did to the arguments."""

    def __init__(self, arguments: Arguments, memory: Memory, old: dict[int, Any]) -> None:
        self._arguments, self._memory, self._old = arguments, memory, old
        self._before = [(_contents(each).copy(), _frame(each)) for each in arguments.containers]
        self._given = {id(each): Given(False, n) for n, each in enumerate(arguments.containers)}
        self._given |= {id(each): Given(True, n) for n, each in enumerate(arguments.tensors)}
        self._written: dict[int, tuple[Recipe, Any]] = {}
        self._is_result = False

    def recipe(self, value: Any) -> Recipe:
        """One object gets one recipe, so that it is one object in a replay too."""
        if id(value) in self._given:
            return self._given[id(value)]
        if is_plain(type(value)) or value is MISSING or id(value) in self._old:
            return Constant(value)
        if id(value) not in self._written:
            self._written[id(value)] = self._new(value), value
        return self._written[id(value)][0]

    def result(self, value: Any) -> Recipe:
        """A result must be detached even if its graph is spent, since the user can see to it."""
        self._is_result = True
        return self.recipe(value)

    def tensors(self) -> list[Tensor]:
        return [value for _, value in self._written.values() if type(value) is Tensor]

    def forget(self) -> None:
        """The objects written so far may change before the next handover."""
        self._written.clear()

    def _new(self, value: Any) -> Recipe:
        kind = type(value)
        if kind is Tensor:
            if value.requires_grad if self._is_result else needs_gradients(value):
                raise Unrecordable(
                    "It returns or stores a tensor that still needs gradients, and a replay "
                    "builds no autograd graph.",
                    "Call backward inside the function, and detach what it returns or keeps.",
                )
            return Computed(self._memory.view_of(value))
        if kind in (list, tuple, set):
            return self._made(lambda *items: kind(items), value)
        if issubclass(kind, tuple):
            is_named = hasattr(kind, "_fields")
            return self._made(kind if is_named else lambda *items: kind(items), value)
        if kind is TensorDict or kind is dict or is_record(kind):
            entries = _contents(value)
            make = _tensordict if kind is TensorDict else _dict if kind is dict else _record
            frame: Any = frame_of(value) if kind is TensorDict else kind
            return self._made(partial(make, frame, tuple(entries)), entries.values())
        raise Unrecordable(
            f"It returns or stores a new {kind.__name__}, which a replay cannot make.",
            "Return tensors, TensorDicts and plain values, and build the rest outside.",
        )

    def _made(self, make: Callable[..., Any], parts: Any) -> Made:
        return Made(make, tuple(map(self.recipe, parts)))

    def edits(self) -> list[Recipe]:
        """Recipes that do to the arguments' containers what the call has done."""
        edits: list[Recipe] = []
        for container, (before, frame) in zip(
            self._arguments.containers, self._before, strict=True
        ):
            now = _contents(container)
            if _frame(container) != frame:
                raise Unrecordable(
                    "It changes the batch size, device, names or lock of an argument.",
                    "Do that before the call, or on a copy.",
                )
            if isinstance(now, list):
                if not same(tuple(before), tuple(now)):
                    edits.append(self._made(_refill, [container, *now]))
                continue
            keeps_order = list(now)[: len(before)] == list(before)
            stale = () if keeps_order else tuple(before)
            keys = [k for k in now if stale or not same(before.get(k, MISSING), now[k])]
            if keys or stale:
                parts = [container, *(now[key] for key in keys)]
                edits.append(self._made(partial(_edit, stale, keys), parts))
        return edits


def _contents(container: Any) -> Any:
    if type(container) is TensorDict:
        return entries_of(container)
    return container if isinstance(container, (list, dict)) else fields_of(container)


def _frame(container: Any) -> Any:
    return frame_of(container) if type(container) is TensorDict else None


def _tensordict(frame: Any, keys: Any, *values: Any) -> TensorDict:
    batch_size, device, names, is_locked = frame
    entries = dict(zip(keys, values, strict=True))
    data = new_tensordict(entries, batch_size, device, names and list(names))
    return data.lock_() if is_locked else data


def _dict(kind: type, keys: Any, *values: Any) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


def _record(kind: type, keys: Any, *values: Any) -> Any:
    record: Any = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
    vars(record).update(zip(keys, values, strict=True))
    return record


def _refill(container: list[Any], *items: Any) -> None:
    container[:] = items


def _edit(stale: Any, keys: Any, container: Any, *values: Any) -> None:
    is_direct = type(container) is TensorDict or isinstance(container, dict)
    entries = _contents(container) if is_direct else vars(container)
    for key in stale:
        del entries[key]
    entries.update(zip(keys, values, strict=True))
