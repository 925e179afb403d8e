"""`Each`: what a loop gets in place of a part. A call or an assignment reaches each member's."""

import copy
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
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
from rlnb.recording.capture import name_of
from rlnb.recording.guards.kinds import same
from rlnb.recording.obstacles import is_library
from rlnb.recording.program.slots import leaves, map_leaves
from rlnb.recording.signature import frame_of, is_plain
from rlnb.stacking.containers import entries_in, refill, with_entries
from rlnb.stacking.hiding import MembersDiffer, StandIn
from rlnb.stacking.members import Members
from rlnb.stacking.reaching import reachable_from
from rlnb.stacking.sharing import is_common_record

# Each says which class serves a kind of part once for all members, or None for any other part.
KINDS: list[Callable[[Any], type["Each"] | None]] = []
_ENDED: Any = object()


class Each(StandIn):
    """Stands for one value of each member."""

    __slots__ = ("__weakref__", "_members", "_values")
    _members: Members
    _values: Sequence[Any]

    def __init__(self, members: Members, values: Sequence[Any]) -> None:
        object.__setattr__(self, "_members", members)
        object.__setattr__(self, "_values", values)
        for value in values:  # These are tested with `is`, which no object can forward.
            if (value is None or isinstance(value, Enum)) and any(v is not value for v in values):
                raise MembersDiffer(
                    f"A value is {value} for some members only, which `is` would not notice.",
                    "Use it only inside a function that build returns, or make a stack for each.",
                )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        members, values = self._members, self._values
        if members.turn is not None:
            return getattr(values[members.turn], name)
        declared = getattr(type(values[0]), name, None)
        if type(declared) is property and not is_library(
            getattr(declared.fget, "__module__", "") or ""
        ):
            # The user's code, which may draw or change anything.
            return _reach(members, [getattr] * members.size, (self, name), {}, True)
        if type(declared) is not FunctionType:
            members.pay()
        return members.outside(_attribute, members, values, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance` sees the members' class. A library is not misled in this way."""
        asker = sys._getframe(1)
        while asker.f_code.co_name == "__instancecheck__" and asker.f_back:
            asker = asker.f_back
        is_a_test = asker.f_code is torch.is_tensor.__code__
        if is_library(asker.f_globals.get("__name__", "")) and not is_a_test:
            return type(self)
        lineages = [type(value).__mro__ for value in self._values]
        kind = next(base for base in lineages[0] if all(base in each for each in lineages))
        if is_a_test or not any(base.__module__ in ("torch", "torch._C") for base in kind.__mro__):
            return kind
        # Torch's C++ asks in the same way, and would take this object's memory for a tensor's.
        names = set(asker.f_code.co_names)
        if "isinstance" in names and names & {"Tensor", "Parameter"}:
            cause = f"`isinstance` cannot tell that {self!r} is a tensor."
            raise self._members.noted(MembersDiffer(cause, "Use torch.is_tensor."))
        return type(self)

    def __setattr__(self, name: str, value: Any) -> None:
        in_turn(self._members, setattr, self, name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _reach(self._members, self._values, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        members = self._members
        is_live = isinstance(self._values[0], (dict, list, tuple, TensorDict, torch.nn.Module))
        is_live |= not leaves(key, (Tensor, Each))  # a slice of a buffer is a view of its storage
        return _reach(members, [operator.getitem] * members.size, (self, key), {}, is_live)

    def __iter__(self) -> Iterator[Any]:
        return in_turn(self._members, iter, self)

    def __next__(self) -> Any:
        if self._members.turn is not None:
            return next(self._values[self._members.turn])
        return self._members.outside(_next_items, self._members, self._values)

    def __copy__(self) -> Any:
        return _reach(self._members, [copy.copy] * self._members.size, (self,), {}, True)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        memos = memo.setdefault(self._members, [{} for _ in self._values])
        copiers = [partial(copy.deepcopy, memo=own) for own in memos]
        return _reach(self._members, copiers, (self,), {}, True)

    def __reduce_ex__(self, protocol: Any) -> Any:
        cause = f"One file cannot hold {self!r}."
        cure = "Save agents[i] between yields or runs, or in a function that build returns."
        raise self._members.noted(MembersDiffer(cause, cure))

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return in_turn(self._members, func, *args, **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return in_turn(self._members, getattr(ufunc, method), *args, **kwargs)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise self._members.noted(_differs("numpy.array", self))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return in_turn(leaves((args, kwargs), Each)[0]._members, func, *args, **(kwargs or {}))

    def __repr__(self) -> str:
        return f"<{_name(self._values[0])} of each of {len(self._values)} members>"

    def __hash__(self) -> int:
        if is_plain(type(self._values[0])):  # a set or a dict would look for it in vain
            raise self._members.noted(_differs("hash", self))
        return hash(tuple(map(id, self._values)))


def _differs(reader: str, value: Each) -> MembersDiffer:
    return MembersDiffer(f"`{reader}` needs one value, but {value!r} differs among them.")


def _attribute(members: Members, values: Sequence[Any], name: str) -> Any:
    try:
        found = [getattr(each, name) for each in values]
    except AttributeError:
        if any(hasattr(each, name) for each in values):
            cause = f"Only some members have the attribute {name!r}."
            raise MembersDiffer(cause, "Use it inside a function that build returns.") from None
        raise
    return stand_for(members, found)


def _next_items(members: Members, iterators: Sequence[Any]) -> Any:
    members.touch()
    items = members.each([partial(next, each, _ENDED) for each in iterators])
    if all(item is _ENDED for item in items):
        raise StopIteration
    if any(item is _ENDED for item in items):
        cause = "Some members' iterators have ended, and others' have not."
        raise MembersDiffer(cause, "Give all the same length.")
    members.in_turn[_name(iterators[0])] += 1
    return gather(members, items, not isinstance(items[0], TensorDict))


def _forwarded(function: Callable[..., Any], is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Each, *args: Any) -> Any:
        return in_turn(self._members, function, *((*args, self) if is_reflected else (self, *args)))

    return method


def _needing_one_value(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Each, *args: Any) -> Any:
        if isinstance(result := in_turn(self._members, function, self, *args), Each):
            error = _differs(function.__name__, self)
            # Torch tries `index` on its arguments, and goes on rightly if that fails.
            raise error if function is operator.index else self._members.noted(error)
        return result

    return method


for _each in "add sub mul truediv floordiv mod pow matmul and or xor".split():  # noqa: SIM905
    setattr(Each, f"__{_each}__", _forwarded(getattr(operator, f"__{_each}__")))
    setattr(Each, f"__i{_each}__", _forwarded(getattr(operator, f"__i{_each}__")))
    setattr(Each, f"__r{_each}__", _forwarded(getattr(operator, f"__{_each}__"), is_reflected=True))
for _each in "neg abs invert lt le gt ge eq ne setitem delitem".split():  # noqa: SIM905
    setattr(Each, f"__{_each}__", _forwarded(getattr(operator, f"__{_each}__")))
for _each in ("__enter__", "__exit__", "__round__"):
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


def _needs_gradients(values: Any) -> bool:
    return any(tensor.requires_grad for tensor in leaves(values, Tensor))


def _can_stack(tensors: Sequence[Tensor]) -> bool:
    """One that needs gradients stays with its member, whose `backward` may follow."""
    layouts = {(each.shape, each.dtype, each.device, each.requires_grad) for each in tensors}
    return len(layouts) == 1 and not tensors[0].requires_grad


class _OwnArguments:
    """A call's arguments for each member. What it writes into them goes back to the loop's."""

    def __init__(self, members: Members, arguments: Any) -> None:
        self._members, self._split = members, dict[int, tuple[Any, Sequence[Any], Any]]()
        self.lent: list[Any] = []  # the objects that all members get
        self.own = self._of(arguments)

    def _of(self, value: Any) -> Sequence[Any]:
        kind, size = type(value), self._members.size
        if isinstance(value, Each):
            return value._values
        if id(value) in self._split:
            return self._split[id(value)][1]
        own: Sequence[Any] = [value] * size
        columns: Any = None
        if isinstance(value, Tensor) and is_hidden(value):
            own = unhidden(value).unbind()
        elif (entries := entries_in(value)) is not None and not is_common_record(value):
            columns = {key: self._of(each) for key, each in entries.items()}
            rows = [{key: column[n] for key, column in columns.items()} for n in range(size)]
            own = [with_entries(value, row) for row in rows]
        elif not (is_plain(kind) or isinstance(value, type)):
            self.lent.append(value)
            self._members.mode.made.pop(id(value), None)
        self._split[id(value)] = value, own, columns
        return own

    def original_of(self, values: Sequence[Any]) -> Any:
        for value, own, _ in self._split.values():
            if own[0] is values[0] and all(map(operator.is_, own, values)):
                return value
        return _ENDED

    def write_back(self) -> None:
        for value, own, columns in self._split.values():
            if columns is not None and not isinstance(value, tuple):
                now, is_data = list(map(entries_in, own)), type(value) is TensorDict
                refill(value, self._merged(entries_in(value), now, columns, is_data))

    def _merged(self, before: Any, now: list[Any], columns: Any, detach: bool = False) -> Any:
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


def _attributes_of(owner: Any) -> list[Any]:
    buffers = owner.buffers(recurse=False) if isinstance(owner, torch.nn.Module) else ()
    return [*getattr(owner, "__dict__", {}).values(), *buffers]


def call_each(
    members: Members, functions: Sequence[Any], args: Any, kwargs: Any, is_live: bool = False
) -> Any:
    """Call each member's function on its own rows of the arguments, and give the results as one."""
    members.touch()
    arguments = _OwnArguments(members, (args, kwargs))
    pairs = zip(functions, arguments.own, strict=True)
    state = _attributes_of(getattr(functions[0], "__self__", None))
    calls: list[Any] = [partial(function, *own[0], **own[1]) for function, own in pairs]
    results = members.lender.watching(arguments.lent, calls, members.each)
    arguments.write_back()
    if _needs_gradients(arguments.lent) and _needs_gradients(results[0]):
        raise MembersDiffer(
            "All members compute with one tensor that needs gradients, so theirs would be summed.",
            "Make it in build, detach it, or use torch.no_grad.",
        )
    if type(functions[0]) is not partial and _name(functions[0]) not in vars(operator):
        members.in_turn[_name(functions[0])] += 1
    if (original := arguments.original_of(results)) is not _ENDED:
        return original
    is_live = is_live or any(results[0] is each for each in state)  # what a getter returns
    if isinstance(results[0], Tensor):  # a view of a member's tensor is as live as that is
        given = [
            getattr(functions[0], "__self__", None),
            *(each._values[0] for each in leaves(args, Each)),
        ]
        is_live = is_live or storage_id(results[0]) in map(storage_id, leaves(given, Tensor))
    return gather(members, results, is_live)


def _reach(
    members: Members, functions: Sequence[Any], args: Any, kwargs: Any, is_live: bool = False
) -> Any:
    """`call_each`, from the loop. In a callback that one member calls, a part is that member's."""
    if (turn := members.turn) is None:
        return members.outside(call_each, members, functions, args, kwargs, is_live)

    def own(value: Any) -> Any:
        has_parts = leaves(value, Each)
        return map_leaves(Each, lambda each: each._values[turn], value) if has_parts else value

    return functions[turn](*map(own, args), **{key: own(each) for key, each in kwargs.items()})


def in_turn(members: Members, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return _reach(members, [function] * members.size, args, kwargs)


def for_each_member(function: Callable[..., Any]) -> Callable[..., Any]:
    """A decorator. Given a stack's parts, `function` is called for each member, with its own."""

    @wraps(function)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        parts = leaves((args, kwargs), Each) if under_transform() else ()
        if not parts:
            return function(*args, **kwargs)
        for shared in leaves((args, kwargs), torch.nn.Module):
            error = MembersDiffer(
                f"{function.__name__} is given one {type(shared).__name__} for all members, "
                "so each would find it as another left it.",
                "Make it in build, and return it with the other parts.",
            )
            raise parts[0]._members.noted(error)
        return in_turn(parts[0]._members, function, *args, **kwargs)

    return dispatch
