"""What the user's code reads, judged from the instructions that run.

A chain such as `self.config["gamma"]` is guarded link by link, so the rest of `self` and of
`config` may change. The value at its end *escapes*: it lies on Python's stack, where the tracer
cannot follow it. So all that it holds is guarded, and it must be of a kind on the allow list.
"""

import gc
import sys
import weakref
from abc import ABCMeta, get_cache_token
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from types import (
    CodeType,
    FrameType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
from torch import Tensor

from rlnb.recording.guards import allow_list
from rlnb.recording.guards.kinds import MISSING, Namespace, Origin, Probe
from rlnb.recording.guards.reach import (
    BY_VALUE,
    CONTAINERS,
    Reach,
    dict_of,
    held_by,
    is_library_class,
)
from rlnb.recording.obstacles import Line, Obstacle, is_library
from rlnb.recording.signature import is_plain
from rlnb.recording.tracing.arrays import Arrays
from rlnb.recording.tracing.bytecode import Chain, Link, Use, Variable, may_change, reads_by_offset

UNKNOWN: Any = object()  # a value that only running code could give
_FIELD: Any = type(Variable.name)  # of a named tuple
_SHAPE = ("shape", "dtype", "ndim", "size")  # which tell nothing of an array's values


@dataclass
class _Stack:
    """What has been on the stack of one function, and the attributes asked of unknown values."""

    escaped: dict[int, Any] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    asks_any_name: bool = False


class UserCode:
    def __init__(self, reach: Reach, line: Callable[[], Line | None], arrays: Arrays) -> None:
        self._reach, self._line, self._arrays = reach, line, arrays
        self._stacks: dict[CodeType, _Stack] = defaultdict(_Stack)
        self._stack = _Stack()
        self._own_cells: set[str] = set()  # the variables of closures that this call makes
        self._iterated: list[tuple[Any, Use]] = []  # items that loops have put on the stack
        self._untraced: dict[int, tuple[Any, Line | None]] = {}
        self._assigned: dict[str, str] = {}  # names that an eager call may have changed, and which
        self._edited: dict[str, str] = {}

    def runs_unseen(self, code: CodeType, call: str) -> None:
        """`code` runs in an eager call, and so after a replay has checked its guards."""
        assigned, edited = may_change(code)
        self._assigned |= dict.fromkeys(assigned, call)
        self._edited |= dict.fromkeys(edited, call)

    def _steady(self, name: Any, value: Any) -> Any:
        """`value`, unless an eager call may have changed it since the guards were checked."""
        call = None if callable(value) else self._assigned.get(name)
        if isinstance(value, (dict, list, deque, np.ndarray)):
            call = call or self._edited.get(name)
        if call:
            cause = f"It reads `{name}`, which your code in {call} may change."
            raise Obstacle(cause, "Read it outside the function.")
        return value

    def enter(self, frame: FrameType) -> None:
        reach, code = self._reach, frame.f_code
        self._own_cells.update(code.co_cellvars)
        for function in reach.functions.get(code, ()):
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                if type(defaults := reach.attribute(function, name)) is dict:
                    reach.items_of(defaults)
        if "__class__" in code.co_freevars and code.co_argcount:  # `super()` takes `self` unseen
            self.receive(frame, frame.f_locals.get(code.co_varnames[0]))

    def receive(self, frame: FrameType, value: Any) -> None:
        """A call has put `value` on the stack of `frame`."""
        self._stack = self._stacks[frame.f_code]
        self._escape(value)

    def run_instruction(self, frame: FrameType) -> None:
        self._stack = self._stacks[frame.f_code]
        for kind, value, _ in reads_by_offset(frame.f_code)[frame.f_lasti]:
            if kind == "chain":
                self._follow(frame, value)
            elif kind == "unpack an item":  # `value` says that it is within another, such as a pair
                for item, use in list(self._iterated):
                    if value or use is not Use.PAIRED:
                        self._escape(item, is_whole=False)
            elif kind == "match":
                self._ask_any_name()
            elif kind == "import":
                within = f"{frame.f_globals.get('__package__')}.{value}".rstrip(".")
                for name in {value, value.partition(".")[0], within} & sys.modules.keys():
                    self._escape(sys.modules[name])
            else:
                cause = "It defines a class, or runs code that is not in a function."
                raise Obstacle(cause, "Move that out of the function.")

    def _follow(self, frame: FrameType, chain: Chain) -> None:
        value = self._variable(frame, chain.root) if chain.root else UNKNOWN
        for position, link in enumerate(chain.links, 1):
            is_view = chain.use in (Use.VALUES, Use.PAIRED) and position == len(chain.links)
            if is_view and type(value) in (dict, OrderedDict):
                return self._look_into(value, chain.use)
            if link.given is not ... and type(value) is dict:
                link = Link(link.given, is_item=True)
            key = self._variable(frame, link.key) if type(link.key) is Variable else link.key
            if link.is_item or type(key) is not str:
                self._escape(key)
                value = self._item(value, key)
            elif value is UNKNOWN:
                self._ask(key)
            else:
                value = self._attribute(value, key)
        if chain.use in (Use.ITERATED, Use.MEASURED):
            self._look_into(value, chain.use)
        elif chain.use is not Use.NONE:
            self._escape(value)

    def _variable(self, frame: FrameType, variable: Variable) -> Any:
        reach, name = self._reach, variable.name
        if variable.is_global:
            value = self._read(reach.globals_of(frame.f_globals), name)
            if value is MISSING:
                value = self._read(reach.globals_of(frame.f_builtins), name)
            return value
        value = frame.f_locals.get(name, MISSING)
        if name in frame.f_code.co_freevars:
            cells = [each for each in reach.cells[name].values() if each.place.get() is value]
            for cell in cells:
                entry = replace(cell, origin=Origin(name, self._line()))
                reach.entries.setdefault((id(cell.place.owner), cell.place.key), entry)
                reach.mark(entry.value, entry.origin)
            if not cells and name not in self._own_cells:
                raise untraced(f"the variable `{name}` of a function")
            if cells:
                self._steady(name, value)
        return value

    def _read(self, space: Namespace, key: Any) -> Any:
        space.lines[key] = self._line()
        return self._steady(key, self._reach.read(space, key))

    def _item(self, container: Any, key: Any) -> Any:
        kind = type(container)
        if kind is dict and type(key) in (str, int):
            if origin := self._origin_of(container):
                return self._read(self._reach.namespace(container, origin, True), key)
            return container.get(key, MISSING)
        if kind in (list, tuple) and type(key) is int:
            self._origin_of(container)
            self._reach.items_of(container)
            return container[key] if -len(container) <= key < len(container) else MISSING
        self._escape(container, is_whole=False)
        return UNKNOWN

    def _attribute(self, owner: Any, name: str) -> Any:
        """`owner.name`, found as Python finds it, but without running any code."""
        reach, kind = self._reach, type(owner)
        reach.names.add(name)
        if owner is MISSING:
            return UNKNOWN
        self._check(owner)
        in_class = self._in_class(kind, name)
        if isinstance(in_class, (MemberDescriptorType, GetSetDescriptorType)):
            if isinstance(owner, np.ndarray) and name not in _SHAPE:
                self._escape(owner)
            if isinstance(owner, Tensor):  # the function mode sees what is read
                return kind if name == "__class__" else UNKNOWN
            if isinstance(owner, type):
                reach.mark(owner, Origin(owner.__name__))
                if name == "__dict__":
                    self._ask_any_name()
                    self._escape(owner)
            return reach.attribute(owner, name)
        if isinstance(owner, type):
            own, value = self._in_class(owner, name), MISSING
            in_class = in_class if own is MISSING else own  # which goes before its metaclass's
        elif space := self._attributes_of(owner):
            value = self._read(space, name)
        else:
            value = (dict_of(owner) or {}).get(name, MISSING)
        is_intercepted = type(self._in_class(kind, "__getattribute__")) is FunctionType
        if value is not MISSING and not (is_intercepted or hasattr(type(in_class), "__set__")):
            return value
        fallback = self._in_class(kind, "__getattr__") if in_class is MISSING else MISSING
        if fallback is not MISSING and type(fallback) is not FunctionType:  # as `dict.__getitem__`
            self._escape(fallback)
            self._escape(owner, is_whole=False)
        if type(in_class) is FunctionType or not hasattr(type(in_class), "__get__"):
            return UNKNOWN if is_intercepted or in_class is MISSING else in_class
        if type(in_class) is _FIELD:
            return in_class if isinstance(owner, type) else in_class.__get__(owner)
        self._escape(in_class)
        if _hands_its_owner_to_c(in_class):
            self._escape(owner, is_whole=False)
        return UNKNOWN

    def _in_class(self, kind: type, name: str) -> Any:
        for space in self._reach.classes_of(kind):
            if name in space.before:
                self._read(space, name)
        return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)

    def _attributes_of(self, owner: Any) -> Namespace | None:
        reach = self._reach
        if isinstance(owner, ModuleType):
            space = reach.globals_of(vars(owner), owner.__name__)
            if not is_library(owner.__name__):
                reach.of_code[id(space.live)] = space
            return space
        if isinstance(owner, Enum):
            reach.old[id(owner)] = owner, Origin(str(owner))
        if found := reach.attributes_of(owner):
            reach.attribute(owner, "__dict__")
        return found

    def _origin_of(self, value: Any) -> Origin | None:
        """None for an object that the call made, or that `check_origins` will find it did not."""
        origin = self._reach.origin_of(value)
        if origin is None and id(value) not in self._untraced:
            self._untraced[id(value)] = value, self._line()
        return origin

    def _check(self, value: Any) -> None:
        kind: Any = type(value)
        if is_plain(kind) or issubclass(kind, (Tensor, type, ModuleType, *allow_list.C_FUNCTIONS)):
            return
        origin = self._origin_of(value)
        if origin is None or allow_list.is_understood(kind):
            return
        if kind.__module__.startswith(("numpy.random", "random")):
            raise draws_from(origin._replace(line=None))
        if issubclass(kind, Iterator):
            cause = f"It can advance the iterator `{origin.name}`."
            raise Obstacle(cause, "Take the next item outside the function, and pass it in.")
        cause = f"It uses `{origin.name}`, and no guard can see a change in this {kind.__name__}."
        raise Obstacle(cause, "Use it outside the function, and pass tensors or numbers in.")

    def _look_into(self, value: Any, use: Use) -> None:
        """Guard which items a container has. What is read of each shows when that happens."""
        if type(value) in (list, tuple, dict, OrderedDict):
            self._origin_of(value)
            self._reach.opened.add(id(value))
            for key, item in self._reach.items_of(value):
                is_keyed = use is Use.ITERATED and isinstance(value, dict)
                self._iterated += [] if use is Use.MEASURED else [(key if is_keyed else item, use)]
        elif use is Use.ITERATED or self._reach.origin_of(value):
            self._escape(value, is_whole=False)

    def _escape(self, value: Any, is_whole: bool = True) -> None:
        """`is_whole` says that the value itself is on the stack, and not one of its methods."""
        reach, stack, waiting = self._reach, self._stack, [value]
        seen = {id(MISSING), id(UNKNOWN)}
        while waiting:
            value = waiting.pop()
            kind: Any = type(value)
            if id(value) in seen or (is_plain(kind) and not isinstance(value, Enum)):
                continue
            seen.add(id(value))
            is_old = id(value) in reach.old
            if issubclass(kind, np.ndarray):
                self._arrays.escapes(value, is_whole, self._line())
            if issubclass(kind, Tensor) and not is_old:
                continue
            self._check(value)
            if isinstance(value, allow_list.C_FUNCTIONS):
                allow_list.check_c_function(value, by_library=False)
            elif isinstance(value, type):
                allow_list.check_class(value)
                if isinstance(value, ABCMeta):  # `isinstance` asks which classes are registered
                    token = Probe(get_cache_token, get_cache_token(), Origin("abc"))
                    reach.probes.setdefault((id(ABCMeta), ""), token)
            elif issubclass(kind, (*BY_VALUE, weakref.ref)):
                reach.note_value(value)
            reach.classes_of(value if isinstance(value, type) else kind)
            if issubclass(kind, CONTAINERS):
                reach.opened.add(id(value))
                waiting += [part for pair in reach.items_of(value) for part in pair]
            if hasattr(kind, "default_factory") and issubclass(kind, dict):
                waiting.append(reach.attribute(value, "default_factory"))
            waiting += held_by(value) if is_library_class(kind) else [*held_by(value), kind]
            if allow_list.reads_any_attribute(value):
                self._ask_any_name()
            if id(value) not in stack.escaped or not is_old:
                stack.escaped[id(value)] = value
                is_open = stack.asks_any_name or kind is SimpleNamespace  # which `==` reads whole
                waiting += self._named(value, self._every_name(value) if is_open else stack.names)

    def _named(self, owner: Any, names: Any) -> list[Any]:
        """The attributes that `owner` has of `names`, short of the methods that it gets from C."""
        found = []
        for name in list(names):
            in_class = self._in_class(type(owner), name)
            if not isinstance(in_class, allow_list.C_FUNCTIONS):
                if isinstance(owner, (np.ndarray, Tensor)) and in_class is not MISSING:
                    continue
                found.append(self._attribute(owner, name))
            elif name in self._stack.names:
                found.append(in_class)
        return found

    def _every_name(self, owner: Any) -> set[str]:
        names = set(self._stack.names)
        if isinstance(owner, ModuleType) and is_library(owner.__name__):
            cause = f"It can read any attribute of the module `{owner.__name__}`."
            raise Obstacle(cause, "Look the attribute up outside the function.")
        kind = owner if isinstance(owner, type) else type(owner)
        if not isinstance(owner, type) and (space := self._attributes_of(owner)):
            space.is_whole = True
            self._reach.opened.add(id(space.live))
        for base in (*kind.__mro__, *type(owner).__mro__):  # a class has its metaclass's too
            is_users = not is_library(str(base.__module__))
            names |= {
                k for k, v in vars(base).items() if is_users or type(v) is MemberDescriptorType
            }
        names |= set() if isinstance(owner, type) else set(dict_of(owner) or ())
        return {name for name in names if name[:2] != "__"}

    def _ask(self, name: str) -> None:
        """An unknown value is asked for an attribute. It may be any that has escaped."""
        self._reach.names.add(name)
        if name in ("format", "format_map", "__getattribute__", "__setattr__"):
            self._ask_any_name()
        if name not in self._stack.names:
            self._stack.names.add(name)
            for owner in list(self._stack.escaped.values()):
                for value in self._named(owner, [name]):
                    self._escape(value)

    def _ask_any_name(self) -> None:
        if not self._stack.asks_any_name:
            self._stack.asks_any_name = True
            for owner in list(self._stack.escaped.values()):
                for value in self._named(owner, self._every_name(owner)):
                    self._escape(value)

    def check_origins(self, own: set[int]) -> None:
        """Refuse an object that is older than the call, though no guarded place led to it.

        The collector's youngest generation was emptied before the call, so it holds what is new.
        """
        own = own | set(map(id, gc.get_objects(0))) | self._reach.old.keys()
        for key, (value, line) in self._untraced.items():
            can_change = not isinstance(value, (tuple, frozenset, slice)) and not callable(value)
            if key not in own and can_change and gc.is_tracked(value):
                raise untraced(f"a {type(value).__name__}", line)


def _hands_its_owner_to_c(descriptor: Any) -> bool:
    """Python code runs in a frame of its own, which is traced. Code in C can read anything."""
    if isinstance(descriptor, (staticmethod, classmethod)):
        return False
    getter = descriptor.fget if isinstance(descriptor, property) else type(descriptor).__get__
    return type(getter) is not FunctionType


def untraced(what: str, line: Line | None = None) -> Obstacle:
    cause = f"It uses {what} that rlnb cannot trace to an argument, a variable or an attribute."
    return Obstacle(cause, "Pass it as an argument.", line)


def draws_from(origin: Origin) -> Obstacle:
    return Obstacle(
        f"It draws from `{origin.name}`, and a replay would repeat the numbers.",
        "Draw with torch, or draw outside the function and pass a tensor in.",
        origin.line,
    )
