"""Keys that overlap by prefix: ``"p"`` is a group that holds ``("p", "loc")``."""

from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from tensordict import NestedKey
from tensordict.utils import unravel_key_list

Item = TypeVar("Item")

DISCARD = "_"


def real_keys(keys: list[NestedKey]) -> list[NestedKey]:
    """The keys in tensordict's normal form, without the discard key."""
    return [key for key in unravel_key_list(keys) if key != DISCARD]


def groups_of(key: NestedKey) -> list[NestedKey]:
    """The groups that hold ``key``, the innermost first."""
    if type(key) is str:
        return []
    return [*(key[:length] for length in range(len(key) - 1, 1, -1)), key[0]]


class KeyTable(Generic[Item]):
    """Holds items as a TensorDict holds entries: to put a group replaces all that it held."""

    def __init__(self) -> None:
        self._items: dict[NestedKey, Item] = {}
        self._inside: dict[NestedKey, dict[NestedKey, None]] = {}

    def put(self, key: NestedKey, item: Item) -> None:
        if key in self._inside:
            for replaced in list(self._inside[key]):
                del self._items[replaced]
                for group in groups_of(replaced):
                    del self._inside[group][replaced]
        self._items[key] = item
        if type(key) is not str:
            for group in groups_of(key):
                self._inside.setdefault(group, {})[key] = None

    def overlapping(self, key: NestedKey) -> list[Item]:
        """What a reader of ``key`` meets: the item at it or around it, and those inside it."""
        if type(key) is str and key not in self._inside:
            return [self._items[key]] if key in self._items else []
        found = [self._items[inner] for inner in self._inside.get(key, ())]
        for holder in (key, *groups_of(key)):
            if holder in self._items:
                return [self._items[holder], *found]
        return found


def key_set(keys: Iterable[NestedKey]) -> KeyTable[NestedKey]:
    table: KeyTable[NestedKey] = KeyTable()
    for key in keys:
        table.put(key, key)
    return table


def outer_keys(
    declared: Iterable[tuple[list[NestedKey], list[NestedKey]]],
) -> tuple[list[NestedKey], list[NestedKey], list[NestedKey]]:
    """The inputs, partly written groups and outputs of a list of (reads, writes)."""
    inputs: dict[NestedKey, None] = {}
    groups: dict[NestedKey, None] = {}
    outputs: dict[NestedKey, None] = {}
    written = key_set([])
    for reads, writes in declared:
        for key in reads:
            found = written.overlapping(key)
            if not found:
                inputs[key] = None
            elif key in groups_of(found[0]):
                groups[key] = None
        for key in writes:
            written.put(key, key)
            outputs.pop(key, None)  # tensordict lists a key where it is last written
            outputs[key] = None
    return list(inputs), list(groups), list(outputs)


def parse_keys(keys: Any, argument: str) -> list[NestedKey] | None:
    """Check a caller's list of keys."""
    if keys is None:
        return None
    if isinstance(keys, str) or not isinstance(keys, Iterable):
        raise TypeError(f"{argument} must be a list of keys, such as ['action'], not {keys!r}.")
    keys = list(keys)
    for key in keys:
        if not _is_key(key):
            raise TypeError(f"{argument} holds {key!r}. A key is a string or a tuple of strings.")
    if keys and not real_keys(keys):
        raise ValueError(f"{argument} holds only '_', which marks a discarded output.")
    return real_keys(keys)


def _is_key(key: Any) -> bool:
    if isinstance(key, tuple):
        return bool(key) and all(map(_is_key, key))
    return isinstance(key, str)
