"""One part of a step, as a function that reads and writes the same memory at every call.

It has no arguments and no result, so a replay copies nothing in or out and makes no object.
"""

from collections.abc import Callable
from math import nan
from typing import Any

from torch import Tensor
from torchrl.collectors import BaseCollector

from rlnb._internals.containers import entries_of, new_like
from rlnb._internals.tensors import edit_count, foreach_copy_
from rlnb.recording.cache import Cache
from rlnb.rollouts.recorded.memory import data_obstacles, is_like, leaves

Function = Callable[..., tuple[Any, ...]]  # from TensorDicts to TensorDicts


class Unwatched:
    """Something of rlnb's that an env points at, and that no recorded code reads."""


class Part:
    """Calls `function` on `inputs` once. From then on, each call of `cache` does so again.

    Such a call gives None if it has refilled `results`, and else the results that did not fit.

    Attributes:
        results: Its tensors are either those of `inputs`, or overwritten at each call.
        reasons: Why `results` cannot be refilled, if they cannot.
    """

    def __init__(self, function: Function, inputs: tuple[Any, ...], payback: int) -> None:
        # Imported late: Gymnasium's import changes the warning filters and the environment.
        from gymnasium import Env

        self.first, originals = _call(function, inputs)
        self.edits_inputs = any(edit_count(copy) for copy, _ in originals.values())
        self.reasons = [reason for data in self.first for reason in data_obstacles(data)]
        if self.reasons:
            return
        self.results = tuple(
            _mapped(lambda tensor: _source_of(tensor, originals, tensor.clone()), data)
            for data in self.first
        )
        refill = _refilling(function, inputs, _flat(self.results), self.edits_inputs)
        self.cache = Cache(refill, function.__name__, payback=max(1, payback))
        self.cache.hints.volatile = (BaseCollector, Env, Unwatched)


def _refilling(function: Function, inputs: Any, places: Any, may_edit: bool) -> Callable[[], Any]:
    paths, tensors = places
    given = frozenset(map(id, _flat(inputs)[1]))

    def refill() -> Any:
        results, originals = _call(function, inputs)
        found, values = _flat(results)
        values = tuple(_source_of(value, originals, value) for value in values)
        is_edited = any(edit_count(copy) for copy, _ in originals.values())
        if found != paths or (is_edited and not may_edit):
            return results
        pairs = [pair for pair in zip(tensors, values, strict=True) if pair[0] is not pair[1]]
        if any(id(place) in given or not is_like(value, place) for place, value in pairs):
            return results
        if pairs:
            foreach_copy_([place for place, _ in pairs], [value for _, value in pairs])
        return None

    return refill


def _call(function: Function, inputs: Any) -> tuple[Any, dict[int, tuple[Tensor, Tensor]]]:
    """The function gets copies, which it may keep or change. If not, the tape drops them."""
    originals = {}

    def copy(tensor: Tensor) -> Tensor:
        made = tensor.clone()
        originals[id(made)] = made, tensor
        return made

    return function(*(_mapped(copy, data) for data in inputs)), originals


def _source_of(value: Any, originals: dict[int, tuple[Tensor, Tensor]], default: Any) -> Any:
    """The input of which `value` is an unchanged copy."""
    is_unchanged = id(value) in originals and edit_count(value, nan) == 0
    return originals[id(value)][1] if is_unchanged else default


def _mapped(function: Callable[[Tensor], Tensor], data: Any) -> Any:
    if type(data) is Tensor:
        return function(data)
    return new_like(data, {key: _mapped(function, v) for key, v in entries_of(data).items()})


def _flat(groups: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The paths of all leaves, in an order that does not depend on that of the keys, and those."""
    found = {
        (n, *path): leaf for n, data in enumerate(groups) for path, leaf in leaves(data).items()
    }
    return tuple(paths := sorted(found)), tuple(map(found.get, paths))
