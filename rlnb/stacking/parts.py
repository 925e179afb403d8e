"""`Each`: what a loop gets in place of a part. A call or an assignment reaches each member's."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial, wraps
from types import FunctionType, MethodType
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rlnb._internals.batching import hide_at_this_level as hide
from rlnb._internals.containers import entries_of, new_like
from rlnb._internals.recording import storage_id, under_transform
from rlnb._internals.stacking import is_hidden, unhidden
from rlnb._internals.tensors import edit_count
from rlnb.recording.capture import name_of
from rlnb.recording.guards.kinds import same
from rlnb.recording.program.slots import leaves
from rlnb.recording.signature import frame_of, is_plain
from rlnb.stacking.hiding import MembersDiffer
from rlnb.stacking.members import Members
from rlnb.stacking.reaching import reachable_from

# Each says which class serves a kind of part once for all members, or None for any other part.
KINDS: list[Callable[[Any], type["Each"] | None]] = []
_ENDED: Any = object()


class Each:
    """Stands for one value of each member."""

    __slots__ = ("__weakref__", "_members", "_values")
    _members: Members
    _values: Sequence[Any]

    def __init__(self, members: Members, values: Sequence[Any]) -> None:
        object.__setattr__(self, "_members", members)
        object.__setattr__(self, "_values", values)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        members, values = self._members, self._values
        if type(getattr(type(values[0]), name, None)) is not FunctionType:
            members.pay()
        return members.outside(lambda: stand_for(members, [getattr(each, name) for each in values]))

    def __setattr__(self, name: str, value: Any) -> None:
        in_turn(self._members, setattr, self, name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._members.outside(call_each, self._members, self._values, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        members = self._members
        is_data = isinstance(self._values[0], (dict, list, tuple, TensorDict, torch.nn.Module))
        return members.outside(
            call_each, members, [operator.getitem] * members.size, (self, key), {}, is_data
        )

    def __iter__(self) -> Iterator[Any]:
        return in_turn(self._members, iter, self)

    def __next__(self) -> Any:
        members = self._members
        members.outside(members.touch)
        items = members.outside(
            members.each, [partial(next, each, _ENDED) for each in self._values]
        )
        if any(item is _ENDED for item in items):
            if not all(item is _ENDED for item in items):
                raise MembersDiffer(
                    "Some members' iterators have ended, and others' have not.",
                    "Give all the same length.",
                )
            raise StopIteration
        members.in_turn[_name(self._values[0])] += 1
        return members.outside(gather, members, items, not isinstance(items[0], TensorDict))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return in_turn(leaves((args, kwargs), Each)[0]._members, func, *args, **(kwargs or {}))

    def __repr__(self) -> str:
        return f"<{_name(self._values[0])} of each of {len(self._values)} members>"

    __hash__ = object.__hash__


def _forwarded(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Each, *args: Any) -> Any:
        return in_turn(self._members, function, *((*args, self) if is_reflected else (self, *args)))

    return method


def _needing_one_value(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Each, *args: Any) -> Any:
        if isinstance(result := in_turn(self._members, function, self, *args), Each):
            raise MembersDiffer(
                f"`{function.__name__}` needs one value, but {self!r} differs among them."
            )
        return result

    return method


for _each in "add sub mul truediv floordiv mod pow matmul and or xor".split():  # noqa: SIM905
    setattr(Each, f"__{_each}__", _forwarded(getattr(operator, f"__{_each}__")))
    setattr(Each, f"__i{_each}__", _forwarded(getattr(operator, f"__i{_each}__")))
    setattr(Each, f"__r{_each}__", _forwarded(getattr(operator, f"__{_each}__"), is_reflected=True))
for _each in "neg abs invert lt le gt ge eq ne setitem delitem".split():  # noqa: SIM905
    setattr(Each, f"__{_each}__", _forwarded(getattr(operator, f"__{_each}__")))
for _each in ("__enter__", "__exit__"):
    setattr(Each, _each, _forwarded(lambda own, *args, name=_each: getattr(own, name)(*args)))
for _reader in (bool, int, float, len, format, operator.index, operator.contains):
    setattr(Each, f"__{_reader.__name__}__", _needing_one_value(_reader))


def _name(value: Any) -> str:
    if isinstance(value, MethodType):
        return f"{type(value.__self__).__name__}.{name_of(value)}"
    is_written_in_python = type(value) is FunctionType
    return value.__qualname__.rpartition("<locals>.")[2] if is_written_in_python else name_of(value)


def stand_for(members: Members, values: Sequence[Any]) -> Any:
    """One object that stands for all of `values`, and goes on doing so when they change."""
    first = values[0]
    is_common = all(same(first, value) for value in values) and not isinstance(first, MethodType)
    if is_common and is_plain(type(first)):
        return first
    kind = next(filter(None, (choose(first) for choose in KINDS)), None)
    if is_common and not (kind or callable(first)):
        found = reachable_from([first])  # the loop now holds it, and it may hold a member
        known = members.reachable
        members.reachable = None if found is None or known is None else known | found
        members.handed_out[id(first)] = first
        return first
    if is_common and isinstance(first, type):
        return first
    if kind is None or len(set(map(type, values))) > 1:
        return Each(members, values)
    if isinstance(first, MethodType):
        key: Any = tuple([(id(value.__self__), id(value.__func__)) for value in values])
    else:
        key = tuple(map(id, values))
    if key not in members.parts:
        members.parts[key] = kind(members, values)
    return members.parts[key]


def gather(members: Members, values: Sequence[Any], is_live: bool = False) -> Any:
    """The members' results as one. Tensors are copied into one, unless they are live state."""
    first, kind = values[0], type(values[0])
    if any(type(value) is not kind for value in values):
        return Each(members, values)
    if issubclass(kind, tuple) and len(set(map(len, values))) == 1:
        items = [gather(members, column, is_live) for column in zip(*values, strict=True)]
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if is_live:
        return stand_for(members, values)
    if kind is Tensor and _can_stack(values):
        return hide(torch.stack(list(values)))
    if kind is list and len(set(map(len, values))) == 1:
        return [gather(members, column) for column in zip(*values, strict=True)]
    if kind is dict and all(value.keys() == first.keys() for value in values):
        return {key: gather(members, [value[key] for value in values]) for key in first}
    if kind is TensorDict and all(frame_of(value) == frame_of(first) for value in values):
        entries = gather(members, list(map(entries_of, values)))
        if type(entries) is dict and not leaves(entries, Each):
            return new_like(first, entries)
    return stand_for(members, values)


def _can_stack(tensors: Sequence[Tensor]) -> bool:
    """One that needs gradients stays with its member, whose `backward` may follow."""
    layouts = {(each.shape, each.dtype, each.device, each.requires_grad) for each in tensors}
    return len(layouts) == 1 and not tensors[0].requires_grad


class _OwnArguments:
    """A call's arguments for each member. What it writes into them goes back to the loop's."""

    def __init__(self, members: Members, arguments: Any) -> None:
        self._members, self._split = members, dict[int, tuple[Any, Sequence[Any], Any]]()
        self._shared: list[tuple[Tensor, float]] = []
        self.own = self._of(arguments)

    def _of(self, value: Any) -> Sequence[Any]:
        kind, size = type(value), self._members.size
        if isinstance(value, Each):
            return value._values
        if id(value) in self._split:
            return self._split[id(value)][1]
        own: Sequence[Any] = [value] * size
        columns: Any = None
        if isinstance(value, Tensor):
            own = unhidden(value).unbind() if is_hidden(value) else own
            self._shared += [] if is_hidden(value) else [(value, edit_count(value))]
        elif issubclass(kind, tuple) or kind is list:
            columns = dict(enumerate(map(self._of, value)))
            rows = [[column[n] for column in columns.values()] for n in range(size)]
            own = [kind(*row) if hasattr(kind, "_fields") else kind(row) for row in rows]
        elif kind in (dict, TensorDict):
            entries = value if kind is dict else entries_of(value)
            columns = {key: self._of(each) for key, each in entries.items()}
            own = [{key: column[n] for key, column in columns.items()} for n in range(size)]
            own = own if kind is dict else [new_like(value, each) for each in own]
        self._split[id(value)] = value, own, columns
        return own

    def original_of(self, values: Sequence[Any]) -> Any:
        for value, own, _ in self._split.values():
            if own[0] is values[0] and all(map(operator.is_, own, values)):
                return value
        return _ENDED

    def write_back(self) -> None:
        if any(edit_count(tensor) != count for tensor, count in self._shared):
            raise MembersDiffer(
                "Each member writes into a tensor that the loop made, and that all of them share.",
                "Return a new tensor instead, or make that one in build.",
            )
        for value, own, columns in self._split.values():
            if type(value) is list:
                now: list[Any] = [dict(enumerate(row)) for row in own]
                value[:] = self._merged(dict(enumerate(value)), now, columns).values()
            elif type(value) in (dict, TensorDict):
                entries = value if type(value) is dict else entries_of(value)
                now = list(own) if type(value) is dict else list(map(entries_of, own))
                merged = self._merged(entries, now, columns, type(value) is TensorDict)
                entries.clear()
                entries.update(merged)

    def _merged(
        self, before: dict[Any, Any], now: list[Any], columns: Any, detach: bool = False
    ) -> Any:
        if any(each.keys() != now[0].keys() for each in now):
            raise MembersDiffer(
                "The members write different entries into an argument.", "Write the same."
            )
        merged = {}
        for key in now[0]:
            values = [each[key] for each in now]
            if key in columns and all(map(operator.is_, values, columns[key])):
                merged[key] = before[key]
                continue
            merged[key] = gather(self._members, [v.detach() for v in values] if detach else values)
            if detach and isinstance(merged[key], Each):
                raise MembersDiffer(
                    f"The members' values for {key!r} do not fit into one tensor.",
                    "Give them one shape.",
                )
        return merged


def call_each(
    members: Members, functions: Sequence[Any], args: Any, kwargs: Any, is_live: bool = False
) -> Any:
    """Call each member's function on its own rows of the arguments, and give the results as one."""
    members.touch()
    arguments = _OwnArguments(members, (args, kwargs))
    pairs = zip(functions, arguments.own, strict=True)
    results = members.each([partial(function, *own[0], **own[1]) for function, own in pairs])
    arguments.write_back()
    if type(functions[0]) is not partial and _name(functions[0]) not in vars(operator):
        members.in_turn[_name(functions[0])] += 1
    if (original := arguments.original_of(results)) is not _ENDED:
        return original
    if isinstance(results[0], Tensor):  # a view of a member's tensor is as live as that is
        given = [
            getattr(functions[0], "__self__", None),
            *(each._values[0] for each in leaves(args, Each)),
        ]
        is_live = is_live or storage_id(results[0]) in map(storage_id, leaves(given, Tensor))
    return gather(members, results, is_live)


def in_turn(members: Members, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return members.outside(call_each, members, [function] * members.size, args, kwargs)


def for_each_member(function: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator. Given a stack's parts, `function` is called for each member, with its own."""

    @wraps(function)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        parts = leaves((args, kwargs), Each) if under_transform() else ()
        if not parts:
            return function(*args, **kwargs)
        for shared in leaves((args, kwargs), torch.nn.Module):
            raise MembersDiffer(
                f"{function.__name__} is given one {type(shared).__name__} for all members, "
                "so each would find it as another left it.",
                "Make it in build, and return it with the other parts.",
            )
        return in_turn(parts[0]._members, function, *args, **kwargs)

    return dispatch
