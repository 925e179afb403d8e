"""The containers that carry tensors between a loop and its members, taken apart and rebuilt."""

from collections import OrderedDict, defaultdict, deque
from copy import copy
from typing import Any

from tensordict import TensorDict, TensorDictBase

from rlnb._internals.containers import entries_of, new_like
from rlnb.recording.signature import cached_by_type, is_record

_SEQUENCES, _MAPPINGS = (list, tuple, deque), (dict, OrderedDict, defaultdict)


@cached_by_type
def has_fields(kind: type) -> bool:
    """Whether this is a dataclass, a tensorclass or a SimpleNamespace."""
    return is_record(kind) and not issubclass(kind, TensorDictBase)


def entries_in(value: Any) -> dict[Any, Any] | None:
    """What `value` holds, by key, place or field. None if it is no container."""
    kind = type(value)
    if kind is TensorDict:
        return entries_of(value)
    if kind in _SEQUENCES or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return dict(enumerate(value))
    if kind in _MAPPINGS:
        return value
    return vars(value) if has_fields(kind) else None


def with_entries(template: Any, entries: dict[Any, Any]) -> Any:
    """A new container like `template`, which holds `entries`."""
    kind: Any = type(template)
    if kind is TensorDict:
        return new_like(template, entries)
    if issubclass(kind, tuple):
        return getattr(kind, "_make", kind)(entries.values())
    new = kind.__new__(kind) if has_fields(kind) else copy(template)
    refill(new, entries)
    return new


def refill(container: Any, entries: dict[Any, Any]) -> None:
    """Have a container, other than a tuple, hold `entries` and nothing else."""
    if type(container) in _SEQUENCES:
        container.clear()
        container.extend(entries.values())
    elif (own := entries_in(container)) is not None:
        own.clear()
        own.update(entries)
