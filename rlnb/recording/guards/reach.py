"""Finding the Python objects that a call can read, and how each looked before the call.

Whenever a function starts, its arguments and globals are followed along the names that stand in
its code. What is reached from the captured function's own closure and globals is *old*: it was
there before the call and will be there after it. Everything else is the call's own.
"""

import builtins
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from gc import get_referents
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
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
    Item,
    Origin,
    Probe,
    Weight,
)
from rlnb.recording.guards.names import ANYONE, EVERYONE, Reader, reader_of
from rlnb.recording.obstacles import Unrecordable, is_library
from rlnb.recording.signature import cached_by_type, is_plain

_CONTAINERS = (dict, list, set, deque, tuple, frozenset)
_CODE = (FunctionType, BuiltinFunctionType, type, ModuleType)
_CACHE = type(cache(id))
# Written in C, so that only the garbage collector can list what they hold.
_WRAPPERS: tuple[type, ...] = (
    *(partial, MethodType, BuiltinFunctionType, property, staticmethod, classmethod),
    *(MappingProxyType, type({}.keys()), type({}.values()), type({}.items()), _CACHE),
)
_MOST_ITEMS = 20_000


@dataclass(eq=False)
class Namespace:
    """The attributes of an object, or the globals of a module."""

    live: dict[str, Any]
    before: dict[str, Any]
    origin: Origin
    skipped: set[str]
    readers: list[Reader] = field(default_factory=list)


class Reach:
    """Collects facts about the old objects that the call's code can read."""

    def __init__(self, only_function: type) -> None:
        self._only_function = only_function  # a captured function's tapes are not its state
        self.opaque: tuple[type, ...] = ()  # only the user's code is taken to look into these
        self.old: dict[int, tuple[Any, Origin]] = {}
        self.entries: dict[tuple[int, Any], Entry] = {}
        self.contents: dict[int, Contents] = {}
        self.namespaces: dict[int, Namespace] = {}
        self.probes: dict[tuple[int, str], Probe] = {}
        self.weights: dict[int, Weight] = {}
        self.readers_of: dict[int, list[Reader]] = {}  # for each old dict
        self.edit_counts: dict[int, Probe] = {}
        self.random_sources: list[Probe] = []
        self._followed: set[tuple[int, Reader]] = set()
        self._caches: list[Any] = []
        self._opened: set[int] = set()  # functions
        self._classes: set[tuple[type, Reader]] = set()

    def follow(self, value: Any, reader: Reader, origin: Origin | None = None) -> None:
        """Note what `reader` can reach from `value`. An `origin` says that `value` is old."""
        self._walk([(value, origin)], reader)

    def follow_all(self, values: Iterable[Any], reader: Reader) -> None:
        self._walk([(value, None) for value in values], reader)

    def _walk(self, waiting: list[tuple[Any, Origin | None]], reader: Reader) -> None:
        passed = set()
        while waiting:
            value, origin = waiting.pop()
            kind = type(value)
            if is_plain(kind) or value is MISSING:
                continue
            if id(value) in self.old:
                known = self.old[id(value)][1]
                origin = known if origin is None or reader.is_library else origin
            elif origin:
                self.old[id(value)] = value, origin
            if origin:
                if (id(value), reader) in self._followed:
                    continue
                self._followed.add((id(value), reader))
            elif issubclass(kind, Tensor) or id(value) in passed:
                continue
            if reader.is_library and issubclass(kind, self.opaque):
                continue
            passed.add(id(value))
            waiting.extend(self._parts(value, reader, origin))

    def follow_globals(self, names: dict[str, Any], reader: Reader) -> None:
        if (id(names), reader) in self._followed:
            return
        self._followed.add((id(names), reader))
        for name in reader.global_names:
            value = names.get(name, MISSING)
            origin = Origin(name, reader.line_of(name))
            if not reader.is_library or _is_a_setting(name, value):
                if value is not MISSING or not hasattr(builtins, name):
                    self.follow(self._entry(Item(names, name), origin), reader, origin)
            elif type(value) is _CACHE:
                self._caches.append(value)
            elif isinstance(value, type) and is_library(_module_of(value)):
                self.follow(value, reader, origin)
        for name in reader.imports:
            self.follow(sys.modules.get(name), reader, Origin(name, reader.line_of(name)))

    def note_edit_count(self, tensor: Tensor) -> None:
        """Code that asks how often a tensor was edited keeps something that it derived from it."""
        if id(tensor) in self.old and not tensor.is_inference():
            origin, read = self.old[id(tensor)][1], partial(edit_count, tensor)
            self.edit_counts.setdefault(id(tensor), Probe(read, read(), origin))

    def cached_tensors(self) -> list[Tensor]:
        """What the libraries' `lru_cache`s hold. The same arguments give the same tensor again."""
        waiting = [part for each in self._caches for part in get_referents(each)]
        tensors, seen = [], set()
        while waiting:
            value = waiting.pop()
            if isinstance(value, Tensor):
                tensors.append(value)
            elif id(value) not in seen and not callable(value) and not isinstance(value, _CODE):
                seen.add(id(value))
                waiting += get_referents(value)
        return tensors

    def _entry(self, place: Item | Attribute, origin: Origin, before: Any = ...) -> Any:
        """What `place` held when it was first seen."""
        key = id(place.owner), place.key
        if key not in self.entries:
            self.entries[key] = Entry(place, place.get() if before is ... else before, origin)
        return self.entries[key].value

    def _parts(self, value: Any, reader: Reader, origin: Origin | None) -> Iterator[Any]:
        kind = type(value)
        if kind is self._only_function:
            yield value.function, origin
        elif issubclass(kind, Tensor):
            assert origin
            yield from self._of_tensor(value, reader, origin)
        elif issubclass(kind, _CONTAINERS):
            yield from self._of_container(value, reader, origin)
            if not is_library(_module_of(kind)):
                yield from self._of_object(value, reader, origin)
        elif issubclass(kind, type):
            yield from self._of_class(value, reader)
        elif issubclass(kind, ModuleType):
            yield from self._of_module(value, reader)
        elif kind is FunctionType:
            yield from self._of_function(value, reader, origin)
        elif issubclass(kind, weakref.ref):
            yield value(), origin
        elif issubclass(kind, _WRAPPERS):
            yield from ((part, origin) for part in get_referents(value) if not _is_own(part, value))
        elif origin and issubclass(kind, (np.ndarray, bytearray, ContextVar)):
            self.probes.setdefault((id(value), ""), Probe.of(value, origin))
        elif origin and _module_of(kind).startswith(("numpy.random", "random")):
            self.random_sources.append(Probe.of(value, origin))
        elif origin and issubclass(kind, Iterator) and not reader.is_library:
            raise Unrecordable(
                f"It can advance the iterator `{origin.name}`.",
                "Take the next item outside the function, and pass it in.",
                origin.line,
            )
        else:
            yield from self._of_object(value, reader, origin)

    def _of_tensor(self, tensor: Tensor, reader: Reader, origin: Origin) -> Iterator[Any]:
        if id(tensor) not in self.weights:
            self.weights[id(tensor)] = Weight(tensor, origin)
            if tensor.is_leaf and (tensor.requires_grad or tensor.grad is not None):
                self._entry(Attribute(tensor, "grad"), origin.then("grad", reader))
            for name in HOOK_ATTRIBUTES:
                yield getattr(tensor, name), origin.then(name, reader)
        if not reader.is_library and vars(tensor):
            yield from self._of_namespace(tensor, vars(tensor), reader, origin)

    def _of_container(self, container: Any, reader: Reader, origin: Origin | None) -> Iterator[Any]:
        if len(container) > _MOST_ITEMS and origin:
            raise Unrecordable(
                f"It reads `{origin.name}`, whose {len(container):,} items are too many to check "
                "at each call.",
                "Take what it needs outside the function, and pass that in.",
                origin.line,
            )
        is_dict = isinstance(container, dict)
        if origin is None:
            yield from ((item, None) for item in (dict.values(container) if is_dict else container))
            return
        if id(container) not in self.contents:
            self.contents[id(container)] = Contents(container, origin)
        contents = self.contents[id(container)]
        if is_dict:
            self.readers_of.setdefault(id(container), []).append(reader)
            yield from ((key, origin) for key in contents.keys if type(key) is not str)
        for key, item in zip(contents.keys, contents.items, strict=True):
            if not is_plain(type(item)):
                yield item, origin.at(key, reader)

    def _of_class(self, kind: type, reader: Reader) -> Iterator[Any]:
        if (kind, reader) in self._classes:
            return
        self._classes.add((kind, reader))
        for name in _settings_of(kind).keys() & reader.names:
            base = _settings_of(kind)[name]
            self._entry(Attribute(base, name), Origin(f"{base.__name__}.{name}", None))
        for base in _users_classes(kind):
            for name, value in vars(base).items():
                is_special = name.startswith("__") and type(value) is FunctionType
                if name in reader.names or is_special or _is_open(reader, name):
                    origin = Origin(kind.__name__, None).then(name, reader)
                    if getattr(kind, name, None) is value:
                        self._entry(Attribute(kind, name), origin)
                    yield value, origin

    def _of_module(self, module: ModuleType, reader: Reader) -> Iterator[Any]:
        if reader.is_library:
            return
        names, origin = vars(module), Origin(module.__name__, None)
        for name in names.keys() & reader.names:
            if not is_library(module.__name__):
                self._entry(Item(names, name), origin.then(name, reader))
            yield names[name], origin.then(name, reader)

    def _of_function(self, function: FunctionType, reader: Reader, origin: Any) -> Iterator[Any]:
        if origin is None or id(function) in self._opened:
            return  # when it runs, its frame shows what it holds
        self._opened.add(id(function))
        code, module = function.__code__, str(function.__globals__.get("__name__"))
        own = ANYONE if is_library(module) else reader_of(code, module)
        places = [Attribute(cell, "cell_contents") for cell in function.__closure__ or ()]
        for name, place in zip(code.co_freevars, places, strict=True):
            found = Origin(name, own.line_of(name) or origin.line)
            if not own.is_library:
                self._entry(place, found)
            # Its own code will decide what is read of them. For now they are only marked as old.
            self.follow(place.get(), ANYONE, found)
        if not own.is_library:
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                found = origin.then(name, reader)
                self.follow(self._entry(Attribute(function, name), found), ANYONE, found)
            if vars(function):
                yield vars(function), origin

    def _of_object(self, value: Any, reader: Reader, origin: Origin | None) -> Iterator[Any]:
        kind = type(value)
        yield from self._of_class(kind, reader)
        if callable(value) and _module_of(kind).startswith("_cython"):
            yield getattr(value, "__self__", None), origin
        for name in _slots_of(kind) & reader.names:
            item = getattr(value, name, MISSING)
            if origin and is_plain(type(item)):  # it may be made anew at each look
                found = origin.then(name, reader)
                read = partial(getattr, value, name, MISSING)
                self.probes.setdefault((id(value), name), Probe(read, item, found))
            elif origin and item is getattr(value, name, MISSING):
                found = origin.then(name, reader)
                yield self._entry(Attribute(value, name), found), found
            else:
                yield item, None
        if kind.__dictoffset__ or issubclass(kind, threading.local):
            names = threading.local.__getattribute__ if issubclass(kind, threading.local) else None
            live = (names or object.__getattribute__)(value, "__dict__")
            yield from self._of_namespace(value, live, reader, origin)

    def _of_namespace(self, owner: Any, live: Any, reader: Reader, origin: Any) -> Iterator[Any]:
        if origin is None:
            names = live if reader.reads_any_attribute else live.keys() & reader.names
            yield from ((live[name], None) for name in names if name != "_last_op")
            return
        if id(live) not in self.namespaces:
            self.namespaces[id(live)] = Namespace(live, dict(live), origin, bookkeeping_of(owner))
            self._entry(Attribute(owner, "__class__"), origin.then("__class__", reader))
        space = self.namespaces[id(live)]
        space.readers.append(reader)
        before = space.before
        if reader.reads_any_attribute and reader.is_library and reader is not EVERYONE:
            self.follow(owner, EVERYONE)  # once, for all such functions
        is_open = reader.reads_any_attribute and (reader is EVERYONE or not reader.is_library)
        for name in before if is_open else before.keys() & reader.names:
            if name not in space.skipped:
                found = origin.then(name, reader)
                yield self._entry(Item(live, name), found, before[name]), found


def _is_open(reader: Reader, name: str) -> bool:
    return reader.reads_any_attribute and not name.startswith(("__", "_abc_"))


def _is_own(part: Any, wrapper: Any) -> bool:
    """A wrapper's type and its attributes are no part of what it wraps."""
    return part is type(wrapper) or part is getattr(wrapper, "__dict__", None)


def _is_a_setting(name: str, value: Any) -> bool:
    """Whether a library's global is one that users change: a flag, a mode, or a table of hooks."""
    if isinstance(value, _CONTAINERS):
        return "hook" in name
    if value is None or isinstance(value, (bool, ContextVar, threading.local)):
        return True
    is_theirs = _module_of(type(value)).startswith(("torchrl", "tensordict", "rlnb"))
    return is_theirs and not isinstance(value, _CODE)


def _module_of(kind: type) -> str:
    # The type of Cython's functions can hold a descriptor here, which is meant for its instances.
    module = kind.__module__
    return module if isinstance(module, str) else "_cython"


@cached_by_type
def _users_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not is_library(_module_of(base))]


@cached_by_type
def _settings_of(kind: type) -> dict[str, type]:
    """The flags that its library bases define, such as a distribution's `_validate_args`."""
    return {
        name: base
        for base in reversed(kind.__mro__)
        for name, value in vars(base).items()
        if type(value) is bool and is_library(_module_of(base))
    }


@cached_by_type
def _slots_of(kind: type) -> frozenset[str]:
    """The attributes that are stored outside `__dict__`."""
    return frozenset(
        name
        for base in kind.__mro__
        for name, value in vars(base).items()
        if isinstance(value, (MemberDescriptorType, GetSetDescriptorType)) and name[:2] != "__"
    )
