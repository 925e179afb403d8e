"""Facts about Python objects, which held when a tape was recorded and must hold to replay it."""

import pickle
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlnb._internals.recording import gradient_settings, is_ordinary
from rlnb.recording.guards.names import Reader
from rlnb.recording.obstacles import Line
from rlnb.recording.signature import is_plain

MISSING: Any = object()


class Origin(NamedTuple):
    """How the user would write an object, and the line of theirs that leads to it."""

    name: str
    line: Line | None

    def then(self, attribute: str, reader: Reader) -> "Origin":
        return Origin(f"{self.name}.{attribute}", reader.line_of(attribute) or self.line)

    def at(self, key: Any, reader: Reader) -> "Origin":
        if self.name.endswith(("._modules", "._parameters", "._buffers")):
            return Origin(self.name.rpartition(".")[0], self.line).then(key, reader)
        shown = repr(key) if is_plain(type(key)) else "..."
        return Origin(f"{self.name}[{shown}]", reader.line_of(key) or self.line)


def same(a: Any, b: Any) -> bool:
    """Whether `b` serves as `a` did. Unlike `==`, it tells 1 from 1.0, and 0.0 from -0.0."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return is_plain(type(a)) and (repr(a) == repr(b) if isinstance(a, float) else bool(a == b))


@dataclass(eq=False)
class Item:
    """A place in a dict, which may be an object's attributes or a module's globals."""

    owner: dict[Any, Any]
    key: Any

    def get(self) -> Any:
        return dict.get(self.owner, self.key, MISSING)

    def set(self, value: Any) -> None:
        if value is MISSING:
            self.owner.pop(self.key, None)
        else:
            self.owner[self.key] = value


@dataclass(eq=False)
class Attribute:
    """A place that is in no dict: a gradient, a closure's variable, a slot."""

    owner: Any
    key: str

    def get(self) -> Any:
        return getattr(self.owner, self.key, MISSING)

    def set(self, value: Any) -> None:
        if value is MISSING:
            delattr(self.owner, self.key)
        else:
            setattr(self.owner, self.key, value)


@dataclass(eq=False)
class Entry:
    """`place` holds `value`."""

    place: Item | Attribute
    value: Any
    origin: Origin

    def holds(self) -> bool:
        return same(self.value, self.place.get())


class Contents:
    """A container holds these items in this order; a dict, under these keys."""

    def __init__(self, container: Any, origin: Origin) -> None:
        self.container, self.origin = container, origin
        is_dict = isinstance(container, dict)
        self.items = list(dict.values(container) if is_dict else container)
        self.keys = list(dict.keys(container) if is_dict else range(len(self.items)))

    def holds(self) -> bool:
        now = Contents(self.container, self.origin)
        return same((*self.keys, *self.items), (*now.keys, *now.items))


@dataclass(eq=False)
class Absent:
    """None of `names` has been added to a dict, as a method that is replaced on an object is."""

    live: dict[Any, Any]
    names: set[Any] | None  # None stands for every name but those that it `had`
    had: set[Any]
    origin: Origin

    def added(self) -> set[Any]:
        new = self.live.keys() - self.had
        return new if self.names is None else new & self.names

    def holds(self) -> bool:
        return not self.added()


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
        elif isinstance(thing, np.ndarray):
            read = lambda: (thing.shape, thing.dtype.str, thing.tobytes())  # noqa: E731
        return cls(read, read(), origin)

    @classmethod
    def of_state(cls, get_state: Callable[[], Any], origin: Origin) -> "Probe":
        return cls(lambda: pickle.dumps(get_state()), pickle.dumps(get_state()), origin)

    def holds(self) -> bool:
        return same(self.value, self.read())


class Weight:
    """A tensor that outlives the call is in the same memory, and needs gradients as it did."""

    def __init__(self, tensor: Tensor, origin: Origin) -> None:
        self.tensor, self.origin = tensor, origin
        # A lazy layer's weight has no memory yet, and no kernel can have used it.
        has_memory = not torch.nn.parameter.is_lazy(tensor) and is_ordinary(tensor)
        self.alias = tensor.detach() if has_memory else None
        self.settings = gradient_settings(tensor) if has_memory else None

    def holds(self) -> bool:
        if self.alias is None or self.settings is None:
            return True
        return (
            self.tensor.device == self.alias.device
            and self.tensor.is_set_to(self.alias)
            and all(map(is_, gradient_settings(self.tensor), self.settings))
        )


Fact = Entry | Contents | Absent | Probe | Weight
