"""Writing the recipes by which a replay makes what the call returned, edited and stored."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
from tensordict import TensorDict
from torch import Tensor

from rlnb._internals.containers import new_tensordict
from rlnb._internals.recording import has_spent_graph
from rlnb.recording.guards.kinds import MISSING, Item, same
from rlnb.recording.obstacles import Obstacle
from rlnb.recording.program.handover import Constant, Given, Made, Recipe
from rlnb.recording.signature import Arguments, contents_of, frame_of, is_plain, is_record
from rlnb.recording.tracing.kernels import KernelLog


def needs_gradients(tensor: Tensor) -> bool:
    """One whose graph is spent passes as detached, as the `td_error` of TorchRL's SAC must."""
    return tensor.requires_grad and not has_spent_graph(tensor)


def tensor_attribute() -> Obstacle:
    cause = "It sets a Python attribute on a tensor that it is given, returns or stores."
    return Obstacle(cause, "Keep that beside the tensor, in a dict or a dataclass.")


def given_by(arguments: Arguments, tensors: int = 0, containers: int = 0) -> dict[int, Given]:
    """The recipe for each input, by its id, if so many others come before these."""
    given = {id(x): Given(False, n) for n, x in enumerate(arguments.containers, containers)}
    return given | {id(x): Given(True, n) for n, x in enumerate(arguments.tensors, tensors)}


def snapshot(container: Any) -> tuple[Any, Any]:
    """What one of the arguments' containers holds, and all else about it."""
    if type(container) is np.ndarray:
        return {}, container.tobytes()
    contents = contents_of(container)
    if isinstance(container, dict):
        return dict(contents), len(getattr(container, "__dict__", ()))
    return contents.copy(), frame_of(container) if type(container) is TensorDict else None


class RecipeWriter:
    """Collects the recipes of one handover. One object gets one, so it is one in a replay too."""

    def __init__(self, given: dict[int, Given], log: KernelLog, old: dict[int, Any]) -> None:
        self._given, self._log, self._old = given, log, old
        self.recipes: list[Recipe] = []
        self._written: dict[int, tuple[int, Any]] = {}
        self.is_result = False  # which must be detached even if its graph is spent

    def write(self, value: Any) -> int:
        """The position of the recipe for `value`."""
        if id(value) not in self._written:
            self._written[id(value)] = self._add(self._recipe(value)), value
        return self._written[id(value)][0]

    def _add(self, recipe: Recipe) -> int:
        self.recipes.append(recipe)
        return len(self.recipes) - 1

    def _recipe(self, value: Any) -> Recipe:
        kind: Any = type(value)
        if id(value) in self._given:
            return self._given[id(value)]
        if is_plain(kind) or value is MISSING:
            return Constant(value)
        if issubclass(kind, tuple) or (kind in (list, set) and id(value) not in self._old):
            return self._made(_sequence, kind, value)
        if id(value) in self._old or isinstance(value, type):
            return self._log.ref(value)
        if kind is Tensor:
            if value.requires_grad if self.is_result else needs_gradients(value):
                raise Obstacle(
                    "It returns or stores a tensor that still needs gradients, and a replay "
                    "builds no autograd graph.",
                    "Call backward inside the function, and detach what it returns or keeps.",
                )
            if vars(value):
                raise tensor_attribute()
            return self._log.view_of(value)
        if kind in (TensorDict, dict, OrderedDict) or is_record(kind):
            entries = contents_of(value)
            make, frame = (_tensordict, frame_of(value)) if kind is TensorDict else (_mapping, kind)
            return self._made(make, (frame, _plain_keys(entries)), entries.values())
        raise Obstacle(
            f"It returns or stores a new {kind.__name__}, which a replay cannot make.",
            "Return tensors, TensorDicts and plain values, and build the rest outside.",
        )

    def _made(self, make: Callable[..., Any], fixed: Any, parts: Iterable[Any]) -> Made:
        return Made(make, (self._add(Constant(fixed)), *map(self.write, parts)))

    def write_edit(self, container: Any, before: tuple[Any, Any]) -> None:
        """Add a recipe that does to one of the arguments' containers what the call has done."""
        (old, old_frame), (new, frame) = before, snapshot(container)
        if frame != old_frame:
            what = "the batch size, device, names, lock or attributes of an argument"
            what = "a NumPy array that it is given" if type(container) is np.ndarray else what
            raise Obstacle(f"It changes {what}.", "Do that before the call, or on a copy.")
        if isinstance(new, list):
            if not same(tuple(old), tuple(new)):
                self._add(self._made(_refill, None, [container, *new]))
            return
        stale = () if list(new)[: len(old)] == list(old) else _plain_keys(old)
        keys = [key for key in new if stale or not same(old.get(key, MISSING), new[key])]
        if keys or stale:
            self._add(
                self._made(_edit, (stale, _plain_keys(keys)), [container, *map(new.get, keys)])
            )


def _plain_keys(keys: Iterable[Any]) -> tuple[Any, ...]:
    for key in keys:
        if not all(is_plain(type(part)) for part in (key if type(key) is tuple else [key])):
            cause = f"It returns or edits a dict that has a {type(key).__name__} for a key."
            raise Obstacle(cause, "Use strings or numbers as keys.")
    return tuple(keys)


def _sequence(kind: Any, *items: Any) -> Any:
    return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)


def _tensordict(fixed: Any, *values: Any) -> TensorDict:
    (batch_size, device, names, is_locked), keys = fixed
    entries = dict(zip(keys, values, strict=True))
    data = new_tensordict(entries, batch_size, device, names and list(names))
    return data.lock_() if is_locked else data


def _mapping(fixed: Any, *values: Any) -> Any:
    kind, keys = fixed
    if issubclass(kind, dict):
        return kind(zip(keys, values, strict=True))
    record: Any = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
    vars(record).update(zip(keys, values, strict=True))
    return record


def _refill(fixed: None, container: list[Any], *items: Any) -> None:
    container[:] = items


def _edit(fixed: Any, container: Any, *values: Any) -> None:
    stale, keys = fixed
    is_direct = type(container) is TensorDict or isinstance(container, dict)
    entries = contents_of(container) if is_direct else vars(container)
    for key, value in (*((key, MISSING) for key in stale), *zip(keys, values, strict=True)):
        Item(entries, key).set(value)
