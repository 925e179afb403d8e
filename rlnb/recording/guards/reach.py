"""The objects that a call can reach, and how each looked before the call.

What is reached from the captured function through guarded places is *old*: it was there before the
call and will be there after it. Everything else is the call's own, and needs no guard.
"""

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache, partial
from gc import get_referents
from operator import itemgetter, methodcaller
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
from torch import Tensor

from rlnb._internals.recording import HOOK_ATTRIBUTES, bookkeeping_of
from rlnb._internals.tensors import edit_count
from rlnb.recording.guards.kinds import (
    MISSING,
    Attribute,
    Contents,
    Entry,
    Namespace,
    Origin,
    Probe,
    Weight,
)
from rlnb.recording.obstacles import Obstacle, is_library
from rlnb.recording.signature import cached_by_type, is_plain

CONTAINERS = (dict, list, set, deque, tuple, frozenset)
CACHE = type(cache(id))
BY_VALUE = (np.ndarray, bytearray, ContextVar)
# Written in C, so that only the garbage collector can list what they hold.
_WRAPPERS: tuple[type, ...] = (
    *(partial, MethodType, BuiltinFunctionType, MethodWrapperType, property, staticmethod),
    *(classmethod, MappingProxyType, type({}.keys()), type({}.values()), type({}.items())),
    *(CACHE, itemgetter, methodcaller, slice),
)
_MOST_ITEMS = 20_000
_IMMUTABLE_TYPE = 1 << 8


class Reach:
    """Collects guards. `user_code` and `library_code` tell it what each kind of code can read."""

    def __init__(self, volatile: tuple[type, ...] = ()) -> None:
        self.volatile = volatile  # classes whose objects change by themselves
        self.old: dict[int, tuple[Any, Origin]] = {}
        self.namespaces: dict[int, Namespace] = {}
        self.entries: dict[tuple[int, Any], Entry] = {}
        self.contents: dict[int, Contents] = {}
        self.weights: dict[int, Weight] = {}
        self.probes: dict[tuple[int, str], Probe] = {}
        self.edit_counts: dict[int, Probe] = {}
        self.random_sources: list[Probe] = []
        self.fixed: list[Any] = []  # old objects that are held where they cannot be replaced
        self.functions: dict[Any, list[FunctionType]] = defaultdict(list)  # by their code
        self.cells: dict[str, dict[int, Entry]] = defaultdict(dict)  # by their variable's name
        self.names: set[str] = set()  # of every attribute that any code asked for
        self.of_code: dict[int, Namespace] = {}  # of classes, and of the user's modules
        self.of_globals: set[int] = set()  # the ids of dicts in which much changes unread
        self.opened: set[int] = set()  # the ids of dicts in which the user's code can read any key
        self._classes: dict[type, list[Namespace]] = {}

    def origin_of(self, value: Any) -> Origin | None:
        return self.old[id(value)][1] if id(value) in self.old else None

    def mark(self, value: Any, origin: Origin) -> None:
        """Note that `value` is old, and so is whatever it holds for good."""
        kind = type(value)
        if id(value) in self.old or is_plain(kind) or value is MISSING:
            return
        origin = origin._replace(is_volatile=True) if issubclass(kind, self.volatile) else origin
        self.old[id(value)] = value, origin
        if issubclass(kind, Tensor):
            self._mark_tensor(value, origin)
        elif kind is FunctionType:
            self._mark_function(value, origin)
        elif issubclass(kind, (tuple, frozenset)):
            for position, item in self.items_of(value):
                self.mark(item, origin.at(position))
        elif kind.__module__ in ("numpy.random._generator", "numpy.random.mtrand", "random"):
            self.random_sources.append(Probe.of(value, origin))
        for part in held_by(value):
            self.fixed.append(part)
            self.mark(part, origin)

    def _mark_tensor(self, tensor: Tensor, origin: Origin) -> None:
        if Weight.suits(tensor):
            self.weights[id(tensor)] = Weight(tensor, origin)
            if tensor.requires_grad:  # a backward pass may write to it, out of sight
                self.note_gradient(tensor)
                for name in HOOK_ATTRIBUTES:
                    if (hooks := getattr(tensor, name)) is not None:
                        self.mark(hooks, origin.then(name))
                        self.items_of(hooks)

    def _mark_function(self, function: FunctionType, origin: Origin) -> None:
        self.functions[function.__code__].append(function)
        by_library = is_library(str(function.__globals__.get("__name__")))
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            place = Attribute(cell, "cell_contents")
            if by_library:
                self.fixed.append(place.get())
                self.mark(place.get(), origin)
            else:  # it is guarded when an instruction reads it
                self.cells[name].setdefault(id(cell), Entry(place, place.get(), Origin(name)))

    def note_gradient(self, tensor: Tensor) -> None:
        if id(tensor) in self.weights and (tensor.is_leaf or tensor.retains_grad):
            self.attribute(tensor, "grad")

    def note_edit_count(self, tensor: Tensor) -> None:
        """Code that asks how often a tensor was edited keeps something that it derived from it."""
        if (origin := self.origin_of(tensor)) and not tensor.is_inference():
            read = partial(edit_count, tensor)
            self.edit_counts.setdefault(id(tensor), Probe(read, read(), origin))

    def note_value(self, value: Any) -> None:
        """Guard an array, or the like, by its contents."""
        if (origin := self.origin_of(value)) and (id(value), "") not in self.probes:
            self.probes[id(value), ""] = Probe.of(value, origin)

    def attribute(self, owner: Any, name: str) -> Any:
        """Read an attribute that is stored outside `__dict__`, and guard it if `owner` is old."""
        place, origin, key = Attribute(owner, name), self.origin_of(owner), (id(owner), name)
        value = place.get()
        if origin and key not in self.entries and key not in self.probes:
            if value is place.get():
                self.entries[key] = Entry(place, value, origin.then(name))
                self.mark(value, origin.then(name))
            elif _is_plain_data(value):  # it is made anew at each look, as a shape is
                self.probes[key] = Probe(place.get, value, origin.then(name))
        return value

    def namespace(self, live: dict[Any, Any], origin: Origin, has_items: bool = False) -> Namespace:
        if id(live) not in self.namespaces:
            self.namespaces[id(live)] = Namespace(live, origin, has_items)
        return self.namespaces[id(live)]

    def read(self, space: Namespace, key: Any) -> Any:
        """What a namespace holds under `key` now. What it held before the call is old."""
        space.names.add(key)
        before = space.before.get(key, MISSING)
        if id(before) not in self.old and not is_plain(type(before)):
            self.mark(before, space.origin_of(key))
        return dict.get(space.live, key, MISSING)

    def globals_of(self, live: dict[str, Any], name: str = "") -> Namespace:
        self.of_globals.add(id(live))
        return self.namespace(live, Origin(name))

    def attributes_of(self, owner: Any) -> Namespace | None:
        """The namespace of an old object, if it has one."""
        live, origin = dict_of(owner), self.origin_of(owner)
        if live is None or origin is None:
            return None
        if id(live) not in self.namespaces:
            if origin.line and str(type(owner).__module__).startswith(("torch", "tensordict")):
                origin = origin._replace(line=origin.line._replace(callee=f"`{origin.name}`"))
            self.namespace(live, origin).skipped = bookkeeping_of(owner)
            self.attribute(owner, "__class__")
        return self.namespaces[id(live)]

    def classes_of(self, kind: type) -> list[Namespace]:
        """Guard a class with its bases, so that a method that is added or replaced is noticed."""
        if kind not in self._classes:
            self._classes[kind] = spaces = []
            if not is_library_class(kind):
                bases = Entry(Attribute(kind, "__mro__"), kind.__mro__, Origin(kind.__name__))
                self.entries[id(kind), "__mro__"] = bases
            for base in (each for each in kind.__mro__ if not each.__flags__ & _IMMUTABLE_TYPE):
                (live,) = get_referents(vars(base))
                if id(live) not in self.of_code:
                    self.of_code[id(live)] = space = self.namespace(live, Origin(base.__name__))
                    space.skipped, by_library = bookkeeping_of(base), is_library_class(base)
                    for name, value in live.items():
                        # Python calls special methods without anybody naming them.
                        if is_users_function(value) or not (by_library or name[:2] == "__"):
                            self.mark(value, space.origin_of(name))
                spaces.append(self.of_code[id(live)])
        return self._classes[kind]

    def items_of(self, container: Any) -> list[tuple[Any, Any]]:
        """Each key or position, with its item. An old container is guarded whole."""
        base: Any = next(each for each in CONTAINERS if isinstance(container, each))
        origin = self.origin_of(container)
        if origin and base.__len__(container) > _MOST_ITEMS:
            cause = (
                f"It reads `{origin.name}`, whose {len(container):,} items are too many to check."
            )
            raise Obstacle(cause, "Take what it needs outside the function, and pass that in.")
        if base is dict:
            if origin and not (space := self.namespace(container, origin, True)).is_whole:
                space.is_whole = True
                for key, item in space.before.items():
                    self.mark(key, origin)
                    if not is_plain(type(item)) and id(item) not in self.old:
                        self.mark(item, space.origin_of(key))
            return list(dict.items(container))
        if origin and base not in (tuple, frozenset) and id(container) not in self.contents:
            self.contents[id(container)] = contents = Contents(container, base, origin)
            for position, item in enumerate(contents.items):
                if not is_plain(type(item)) and id(item) not in self.old:
                    self.mark(item, origin.at(position))
        return list(enumerate(base.__iter__(container)))


def _is_plain_data(value: Any) -> bool:
    items = value if type(value) is tuple else [value]
    return all(is_plain(type(item)) for item in items)


def dict_of(owner: Any) -> dict[str, Any] | None:
    if isinstance(owner, threading.local):
        return threading.local.__getattribute__(owner, "__dict__")
    return object.__getattribute__(owner, "__dict__") if type(owner).__dictoffset__ else None


@cached_by_type
def is_wrapper(kind: type) -> bool:
    is_captured = kind.__module__ == "rlnb.recording.capture"
    return is_captured or issubclass(kind, (*_WRAPPERS, weakref.ref))


def held_by(value: Any) -> Iterator[Any]:
    """What an object in C, such as a bound method or a partial, holds outside any dict."""
    kind = type(value)
    if kind is ContextVar:
        yield value.get(MISSING)
    elif issubclass(kind, np.ndarray) and value.dtype.hasobject:
        yield from value.flat
    elif not is_wrapper(kind):
        return
    elif isinstance(value, weakref.ref):
        yield weakref.ref.__call__(value)
    elif not isinstance(value, _WRAPPERS):
        yield value.function  # a captured function's tapes are not its state
    else:
        own = kind, getattr(value, "__dict__", None)
        for part in get_referents(value):
            if not isinstance(part, ModuleType) and not any(part is each for each in own):
                yield part


@cached_by_type
def is_library_class(kind: type) -> bool:
    # The type of Cython's functions can hold a descriptor here, which is meant for its instances.
    return isinstance(kind.__module__, str) and is_library(kind.__module__)


def is_users_function(value: Any) -> bool:
    if type(value) is FunctionType:
        return not is_library(str(value.__globals__.get("__name__")))
    return is_wrapper(type(value)) and any(map(is_users_function, held_by(value)))
