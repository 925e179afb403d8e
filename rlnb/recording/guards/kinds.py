"""The kinds of guard. Each held when a tape was recorded, and must hold for it to be replayed."""

import pickle
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlnb._internals.recording import count_edits_of, dict_version, gradient_settings, is_ordinary
from rlnb.recording.obstacles import Line
from rlnb.recording.signature import is_plain

MISSING: Any = object()


class Origin(NamedTuple):
    """How the user would write an object, and the line of theirs that leads to it."""

    name: str
    line: Line | None = None
    is_volatile: bool = False  # whether it lies in something that changes by itself: a simulator

    def then(self, attribute: Any) -> "Origin":
        name = f"{self.name}.{attribute}" if self.name else str(attribute)
        return Origin(name, self.line, self.is_volatile)

    def at(self, key: Any) -> "Origin":
        if self.name.endswith(("._modules", "._parameters", "._buffers")):
            return self._replace(name=self.name.rpartition(".")[0]).then(key)
        shown = repr(key) if is_plain(type(key)) else "..."
        return Origin(f"{self.name}[{shown}]", self.line, self.is_volatile)


def same(a: Any, b: Any) -> bool:
    """Whether `b` serves as `a` did. Unlike `==`, it tells 1 from 1.0, and 0.0 from -0.0."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    is_float = isinstance(a, (float, np.floating))
    return is_plain(type(a)) and (repr(a) == repr(b) if is_float else bool(a == b))


def base_of(mapping: dict[Any, Any]) -> Any:
    """The class whose methods read and write a dict without running a subclass's code."""
    return OrderedDict if isinstance(mapping, OrderedDict) else dict


@dataclass(eq=False)
class Item:
    """A place in a dict, which may be an object's attributes or a module's globals."""

    owner: dict[Any, Any]
    key: Any

    def get(self) -> Any:
        return dict.get(self.owner, self.key, MISSING)

    def set(self, value: Any) -> None:
        if value is MISSING:
            base_of(self.owner).pop(self.owner, self.key, None)
        else:
            base_of(self.owner).__setitem__(self.owner, self.key, value)


@dataclass(eq=False)
class Attribute:
    """A place that is in no dict: a gradient, a closure's variable, a slot."""

    owner: Any
    key: str

    def get(self) -> Any:
        try:
            return object.__getattribute__(self.owner, self.key)
        except (AttributeError, ValueError):  # the second is an empty cell's
            return MISSING

    def set(self, value: Any) -> None:
        if value is MISSING:
            object.__delattr__(self.owner, self.key)
        else:
            object.__setattr__(self.owner, self.key, value)


@dataclass(eq=False)
class Entry:
    """`place` holds `value`."""

    place: Item | Attribute
    value: Any
    origin: Origin

    def holds(self) -> bool:
        return same(self.value, self.place.get())


class Namespace:
    """A dict holds what it did under each of `names`, or lacks it as it did.

    If it `is_whole`, that goes for every key that is not `skipped`, and for their order.
    """

    def __init__(self, live: dict[Any, Any], origin: Origin, has_items: bool = False) -> None:
        self.live, self.origin, self._has_items = live, origin, has_items
        self.before = live.copy() if type(live) is dict else dict(base_of(live).items(live))
        if None not in self.before and type(live) is dict:
            count_edits_of(live)
        self.version = dict_version(live)
        self.names: set[Any] = set()
        self.lines: dict[Any, Line | None] = {}  # where the user's code names each key
        self.skipped: Collection[Any] = ()
        self.is_whole = False

    def entry(self, key: Any) -> Entry:
        return Entry(Item(self.live, key), self.before.get(key, MISSING), self.origin_of(key))

    def origin_of(self, key: Any) -> Origin:
        origin = self.origin.at(key) if self._has_items else self.origin.then(key)
        return origin._replace(line=self.lines[key]) if key in self.lines else origin

    def settle(self, skipped: Collection[Any]) -> None:
        """Once the call is over, let go of the values that are not guarded."""
        self.skipped, self._had = {*self.skipped, *skipped}, set(self.before)
        self.before = {key: value for key, value in self.before.items() if self._guards(key)}

    def _guards(self, key: Any) -> bool:
        return (self.is_whole or key in self.names) and key not in self.skipped

    def changed(self) -> list[Any]:
        """The guarded keys at which it is no longer as it was."""
        live, before = self.live, self.before
        keys = list(filter(self._guards, dict.keys(live) - self._had))
        now = list(map(dict.get, repeat(live), before, repeat(MISSING)))
        if not all(map(is_, now, before.values())):
            pairs = zip(before.items(), now, strict=True)
            keys += [key for (key, old), new in pairs if not same(old, new)]
        if self.is_whole and not keys:
            order = (key for key in base_of(live).keys(live) if key not in self.skipped)
            keys = [old for old, new in zip(before, order, strict=False) if not same(old, new)]
        return keys

    def holds(self) -> bool:
        return not self.changed()


class Contents:
    """A list, a deque or a set holds these items in this order."""

    def __init__(self, container: Any, base: Any, origin: Origin) -> None:
        self.container, self.base, self.origin = container, base, origin
        self.items = tuple(base.__iter__(container))

    def holds(self) -> bool:
        return same(self.items, tuple(self.base.__iter__(self.container)))


@dataclass(eq=False)
class Probe:
    """`read()` gives `value`: for what is compared by its contents, such as an array."""

    read: Callable[[], Any]
    value: Any
    origin: Origin

    @classmethod
    def of(cls, thing: Any, origin: Origin) -> "Probe":
        read: Callable[[], Any] = partial(pickle.dumps, thing)
        if isinstance(thing, ContextVar):
            read = partial(thing.get, MISSING)
        elif isinstance(thing, weakref.ref):
            read = lambda: weakref.ref.__call__(thing) is None  # noqa: E731
        elif isinstance(thing, np.ndarray):
            read = partial(_contents_of_array, thing)
        return cls(read, read(), origin)

    def holds(self) -> bool:
        return same(self.value, self.read())


def _contents_of_array(array: np.ndarray) -> tuple[Any, ...]:
    # The bytes of an array of objects are addresses, which other objects could come to have.
    values = tuple(array.flat) if array.dtype.hasobject else array.tobytes()
    return array.shape, array.dtype.str, values


class Weight:
    """A tensor that outlives the call is in the same memory, and needs gradients as it did."""

    def __init__(self, tensor: Tensor, origin: Origin) -> None:
        self.tensor, self.origin = tensor, origin
        self.alias, self.settings = tensor.detach(), gradient_settings(tensor)

    @staticmethod
    def suits(tensor: Tensor) -> bool:
        """A lazy layer's weight has no memory yet, and no kernel can have used it."""
        return not torch.nn.parameter.is_lazy(tensor) and is_ordinary(tensor)

    def holds(self) -> bool:
        return (
            (self.tensor.device, self.tensor.dtype) == (self.alias.device, self.alias.dtype)
            and self.tensor.is_set_to(self.alias)
            and all(map(is_, gradient_settings(self.tensor), self.settings))
        )


Guard = Entry | Namespace | Contents | Probe | Weight
