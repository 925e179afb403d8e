"""What the code of torch, tensordict and TorchRL can read, judged from the names that stand in it.

That code is known, and there is too much of it to trace instruction by instruction. Whenever one
of its functions starts, its arguments and globals are followed along those names.
"""

import logging
import sys
import threading
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from gc import get_referents
from types import CodeType, FrameType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from torch import Tensor

from rlnb._internals.recording import PASSES_THROUGH
from rlnb.recording.guards.kinds import MISSING, Namespace, Origin
from rlnb.recording.guards.reach import (
    BY_VALUE,
    CACHE,
    CONTAINERS,
    Reach,
    dict_of,
    held_by,
    is_library_class,
    is_users_function,
    is_wrapper,
)
from rlnb.recording.signature import cached_by_type, is_plain

_BY_ANY_NAME = {"getattr", "setattr", "delattr", "vars", "__dict__", "attrgetter", "__getstate__"}
_FORWARDING = ("__getattr__", "__setattr__", "__delattr__")


@dataclass(eq=False, frozen=True)
class Names:
    names: frozenset[str]  # of attributes, and the strings that may be keys
    reads_any_attribute: bool = False


NO_NAME, EVERY_NAME = Names(frozenset()), Names(frozenset(), reads_any_attribute=True)


@lru_cache(maxsize=8192)
def names_in(code: CodeType, asked_for: str | None = None) -> Names:
    """`asked_for` is the attribute for which a `__getattr__` or the like was called."""
    constants = [c for each in code.co_consts for c in (each if type(each) is tuple else [each])]
    names = frozenset(c for c in (*code.co_names, *constants, asked_for) if type(c) is str)
    return Names(names, asked_for is None and not _BY_ANY_NAME.isdisjoint(code.co_names))


class LibraryCode:
    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._followed: set[Any] = set()  # ids of objects, each with the names asked of it
        self._caches: dict[int, Any] = {}

    @staticmethod
    def names_of(frame: FrameType) -> Names:
        code = frame.f_code
        asked_for = frame.f_locals.get(code.co_varnames[1]) if _forwards(code) else None
        return names_in(code, asked_for if type(asked_for) is str else None)

    def enter(self, frame: FrameType, module: str) -> None:
        names = self.names_of(frame)
        if (id(frame.f_globals), names) not in self._followed:
            self._reach.names |= names.names
            if module == "logging" or module.partition(".")[0] not in sys.stdlib_module_names:
                self._follow_globals(frame.f_globals, names)
            self._followed.add((id(frame.f_globals), names))
        self.follow(frame.f_locals.values(), names)

    def _follow_globals(self, live: dict[str, Any], names: Names) -> None:
        """Guard the functions and classes that the code names, and what users may set."""
        module = str(live.get("__name__"))
        if (id(live), names) in self._followed or module.startswith(PASSES_THROUGH):
            return
        self._followed.add((id(live), names))
        space = self._reach.globals_of(live, module)
        for name in live.keys() & names.names:
            value = live[name]
            if _is_a_setting(name, value) or is_users_function(value):
                self.follow([self._reach.read(space, name)], names)
            elif isinstance(value, ModuleType):
                if value.__name__.startswith(("torch", "tensordict", "rlnb")):
                    self._follow_globals(vars(value), names)
            elif callable(value) or is_plain(type(value)):
                space.names.add(name)
                if isinstance(value, type) and _has_any(value, names.names):
                    self._reach.classes_of(value)
                elif type(value) is CACHE:
                    self._caches[id(value)] = value

    def follow(self, values: Iterable[Any], names: Names) -> None:
        """Guard all that code with these `names` can reach from `values`."""
        old, followed, passed = self._reach.old, self._followed, set[Any]()
        waiting = list(values)
        if names.reads_any_attribute and names is not EVERY_NAME:
            for value in (each for each in waiting if issubclass(type(each), self._reach.volatile)):
                if space := self._reach.attributes_of(value):
                    self.follow(self._of_namespace(value, space, EVERY_NAME), EVERY_NAME)
        while waiting:
            value = waiting.pop()
            if is_plain(type(value)) or value is MISSING:
                continue
            seen, key = (followed, (id(value), names)) if id(value) in old else (passed, id(value))
            if key not in seen:
                seen.add(key)
                waiting += self._parts(value, names)

    def _parts(self, value: Any, names: Names) -> Iterable[Any]:
        reach, kind = self._reach, type(value)
        if issubclass(kind, (Tensor, ModuleType)):
            return ()
        if is_wrapper(kind):
            return held_by(value)
        if issubclass(kind, BY_VALUE):
            reach.note_value(value)
            return ()
        if issubclass(kind, type):
            return self._of_class(value, names)
        if names is EVERY_NAME and issubclass(kind, reach.volatile):
            return ()  # code that does look into it names it, or has it in a variable
        parts = []
        if issubclass(kind, CONTAINERS):
            parts = [part for pair in reach.items_of(value) for part in pair]
            if id(value) in reach.namespaces:
                reach.namespaces[id(value)].names |= names.names
            if is_library_class(kind):
                return parts
        parts += self._of_class(kind, names)
        parts += [reach.attribute(value, name) for name in _slots_of(kind) & names.names]
        if callable(value) and not isinstance(kind.__module__, str):  # a method from Cython
            parts.append(getattr(value, "__self__", None))
        if space := reach.attributes_of(value):
            parts += self._of_namespace(value, space, names)
        elif live := dict_of(value):
            keys = live if names.reads_any_attribute else live.keys() & names.names
            parts += [live[key] for key in keys if key != "_last_op"]
        return parts

    def _of_class(self, kind: type, names: Names) -> list[Any]:
        spaces = self._reach.classes_of(kind)
        if (id(kind), names) in self._followed or _is_all_librarys(kind):
            return []
        self._followed.add((id(kind), names))
        old = self._reach.old
        chosen = (
            v
            for space in spaces
            for k, v in space.before.items()
            if id(v) in old and (names.reads_any_attribute or k in names.names)
        )
        return list(chosen)

    def _of_namespace(self, owner: Any, space: Namespace, names: Names) -> list[Any]:
        space.names |= names.names
        if names.reads_any_attribute and names is not EVERY_NAME:
            self.follow([owner], EVERY_NAME)  # once, for all such functions
        keys = space.before.keys() if names is EVERY_NAME else space.before.keys() & names.names
        return [self._reach.read(space, key) for key in keys if key not in space.skipped]

    def cached_tensors(self) -> list[Tensor]:
        """What the libraries' `lru_cache`s hold. The same arguments give the same tensor again."""
        waiting = [part for each in self._caches.values() for part in get_referents(each)]
        tensors, seen = [], set()
        while waiting:
            value = waiting.pop()
            if isinstance(value, Tensor):
                tensors.append(value)
            elif id(value) not in seen and not (callable(value) or isinstance(value, ModuleType)):
                seen.add(id(value))
                waiting += get_referents(value)
        return tensors

    def start_from(self, value: Any, origin: Origin) -> None:
        """`value` is the captured function, or an argument that counts by its identity."""
        self._reach.fixed.append(value)
        self._reach.mark(value, origin)
        self.follow(held_by(value), NO_NAME)


def _has_any(kind: type, names: frozenset[str]) -> bool:
    """If not, the class is only compared or called, and its methods will show it when they run."""
    return any(not names.isdisjoint(vars(base)) for base in kind.__mro__[:-1])


def _forwards(code: CodeType) -> bool:
    return code.co_name in _FORWARDING and code.co_argcount > 1


def _is_a_setting(name: str, value: Any) -> bool:
    """Whether a library's global is one that users change: a flag, a mode, or a table of hooks."""
    kind = type(value)
    if issubclass(kind, CONTAINERS):
        return "hook" in name
    if value is None or issubclass(kind, (bool, ContextVar, threading.local, logging.RootLogger)):
        return True
    is_theirs = str(kind.__module__).startswith(("torchrl", "tensordict", "rlnb"))
    return is_theirs and not issubclass(kind, (type, ModuleType))


@cached_by_type
def _is_all_librarys(kind: type) -> bool:
    return all(map(is_library_class, kind.__mro__))


@cached_by_type
def _slots_of(kind: type) -> frozenset[str]:
    """The attributes that are stored outside `__dict__`."""
    return frozenset(
        name
        for base in kind.__mro__
        for name, value in vars(base).items()
        if isinstance(value, (MemberDescriptorType, GetSetDescriptorType)) and name[:2] != "__"
    )
