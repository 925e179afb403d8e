"""What a call did to the old objects, and so which guards a replay can rely on."""

from collections.abc import Iterable
from functools import partial
from numbers import Number
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rlnb._internals.recording import dict_version, is_weights_tree, tree_of
from rlnb.recording.guards.kinds import (
    MISSING,
    Entry,
    Guard,
    Namespace,
    Origin,
    Probe,
    Weight,
    same,
)
from rlnb.recording.guards.reach import Reach, dict_of
from rlnb.recording.guards.user_code import draws_from
from rlnb.recording.obstacles import Obstacle, is_library
from rlnb.recording.signature import Arguments, is_plain, is_record
from rlnb.recording.tracing.eager_calls import EagerCall, state_of

Key = tuple[int, Any]  # of a place: its owner's id, and its key or name


def key_of(entry: Entry) -> Key:
    return id(entry.place.owner), entry.place.key


def changes_python_state(origin: Origin) -> Obstacle:
    return Obstacle(
        f"It changes `{origin.name}`, and a replay runs no Python.",
        "Move that line out of the function, or keep the value in a tensor and change it in place.",
        origin.line,
    )


class Changes:
    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._entries: dict[Key, Entry] = {}  # for the places in dicts
        self._owned: dict[int, EagerCall] = {}  # the dicts and lists of the eager calls
        self._stepped: dict[Entry, EagerCall] = {}  # what an eager call was seen to change
        self._rebuilt: list[Entry] = []
        self.obstacles: list[Obstacle] = []

    def now(self) -> dict[Entry, Any]:
        """Each place that the function's own code has changed so far, with its new value."""
        entries = list(self._reach.entries.values())
        for space in self._reach.namespaces.values():
            if dict_version(space.live) != space.version or not space.before:
                entries += [self._entry(space, key) for key in self._changed(space)]
        changed = {e: e.place.get() for e in entries if not e.holds() and e not in self._stepped}
        self._rebuilt = [entry for entry in changed if self._is_rebuilt(entry)]
        discarded = _inside(entry.value for entry in self._rebuilt)
        return {
            entry: value
            for entry, value in changed.items()
            if entry not in self._rebuilt
            and not (entry.value is MISSING and key_of(entry)[0] in discarded)
        }

    def _is_rebuilt(self, entry: Entry) -> bool:
        """Whether a library has put a like TensorDict of the very same tensors in its place.

        `to_module` does so when it lends weights to a module that keeps its own in a TensorDict.
        """
        space = self._reach.namespaces.get(key_of(entry)[0])
        if space is None or entry.place.key in space.lines or id(space.live) in self._reach.opened:
            return False  # the user's code could tell the two apart
        return is_weights_tree(entry.value) and same(tree_of(entry.value), _tree_in(entry.place))

    def _changed(self, space: Namespace) -> list[Any]:
        live, before, reach = space.live, space.before, self._reach
        keys = [*before, *(key for key in dict.keys(live) if key not in before)]
        keys = [k for k in keys if not same(before.get(k, MISSING), dict.get(live, k, MISSING))]
        if id(live) in reach.of_globals:
            keys = [key for key in keys if key in space.names]
        is_code = id(live) in reach.of_code or id(live) in reach.of_globals
        if is_code and is_library(str(live.get("__module__") or live.get("__name__"))):
            # The count by which torch numbers its hooks, for one.
            counters = [key for key in keys if type(before.get(key)) is int]
            space.skipped = {*space.skipped, *(set(counters) - space.lines.keys())}
        return [key for key in keys if key not in space.skipped]

    def _entry(self, space: Namespace, key: Any) -> Entry:
        if (id(space.live), key) not in self._entries:
            self._entries[id(space.live), key] = space.entry(key)
        return self._entries[id(space.live), key]

    def check_storable(self, entry: Entry, value: Any, is_final: bool) -> None:
        """A replay can store a tensor or set a flag. A count that has changed will do so again."""
        is_count = isinstance(value, Number) and not isinstance(value, bool) and is_final
        if is_count or id(entry.place.owner) in self._reach.of_code.keys() - self._reach.of_globals:
            raise changes_python_state(entry.origin)

    def after_eager_call(self, call: EagerCall, before: dict[Entry, Any]) -> None:
        for container in state_of(call.owner)[0]:
            if id(container) not in self._owned or not isinstance(call.owner, Optimizer):
                self._owned[id(container)] = call
        after = self.now()
        for entry in before.keys() | after.keys():
            if not same(before.get(entry, entry.value), after.get(entry, entry.value)):
                self._stepped[entry] = call

    def guards(self, stored: Iterable[Entry], varying: set[Key]) -> tuple[list[Guard], list[Entry]]:
        """The guards, and the *carried* places, whose tensors are inputs like the arguments'.

        `stored` are the places that the function writes to, and `varying` those in which earlier
        tapes found other tensors.
        """
        reach = self._reach
        entries = {key_of(entry): entry for entry in stored}
        for key, entry in reach.entries.items():
            if key in varying or (key[1] == "grad" and isinstance(entry.place.owner, Tensor)):
                entries[key] = entry
        for owner, name in varying:
            if owner in reach.namespaces and name in reach.namespaces[owner].names:
                entries[owner, name] = self._entry(reach.namespaces[owner], name)
        carried = [entry for entry in entries.values() if Arguments((entry.value,), {}).tensors]

        for entry in self._rebuilt:  # guarded by what it holds, and not by which object it is
            tree = Probe(partial(_tree_in, entry.place), tree_of(entry.value), entry.origin)
            reach.probes[key_of(entry)] = tree
            reach.fixed.append(tree.value)
            entries[key_of(entry)] = entry

        unguarded = [entry.value for entry in carried]
        for space in reach.namespaces.values():
            own = [entry for (owner, _), entry in entries.items() if owner == id(space.live)]
            space.names.update(entry.place.key for entry in own)
            skipped = [e.place.key for e in own if e in carried or e in self._rebuilt]
            skipped += self._irrelevant(space, own)
            unguarded += [space.before.get(key) for key in skipped]
            space.settle(skipped)
        guards: list[Any] = [*reach.namespaces.values(), *reach.contents.values()]
        guards += [entry for entry in reach.entries.values() if entry not in carried]
        guards += [*reach.weights.values(), *reach.probes.values()]
        loose = self._reached_only_through(unguarded, guards)
        self.obstacles += [changes_python_state(e.origin) for e in stored if key_of(e)[0] in loose]
        guards = [guard for guard in guards if subject_of(guard) not in loose]

        for guard in guards:
            if not isinstance(guard, (Namespace, Entry)) and not guard.holds():
                self.obstacles.append(_changed(guard))
        self.obstacles += [draws_from(p.origin) for p in reach.random_sources if not p.holds()]
        # What the call itself edits is derived anew each time, and that is on the tape.
        return guards + [probe for probe in reach.edit_counts.values() if probe.holds()], carried

    def _irrelevant(self, space: Namespace, stored: list[Entry]) -> list[Any]:
        """The keys of a namespace that are free to change."""
        reach, owner = self._reach, id(space.live)
        if owner in reach.of_code and owner not in reach.opened:
            # A class or a module is guarded whole, but for data that no code asked for.
            space.is_whole = True
            unnamed = space.before.keys() - reach.names - space.names
            return [key for key in unnamed if not (key[:2] == "__" or _is_code(space.before[key]))]
        call = self._owned.get(owner)
        if call and space.before and owner not in reach.opened:  # an empty one may be for hooks
            space.is_whole = False  # an eager call's own state matters only where it is named
        for key, value in space.before.items() if call or self._stepped else ():
            entry = self._entries.get((owner, key))
            first = value[0] if type(value) is list and value else value
            is_number = isinstance(first, Number) and not isinstance(first, bool)
            may_change = call and is_number and not isinstance(call.owner, Optimizer)
            stepper = self._stepped.get(entry) or (may_change and call)  # type: ignore[arg-type]
            if stepper and (space.is_whole or key in space.names) and entry not in stored:
                origin = space.origin_of(key)
                cause = f"It reads `{origin.name}`, which {stepper} changes."
                self.obstacles.append(Obstacle(cause, "Read it outside the function.", origin.line))
        return list(space.before.keys() - space.names) if call and not space.is_whole else []

    def _reached_only_through(self, unguarded: list[Any], guards: list[Any]) -> set[int]:
        """The ids of the tensors and containers that no guard leads to."""
        loose = _inside(unguarded)
        while True:
            held = list(self._reach.fixed)
            for guard in guards:
                if subject_of(guard) not in loose:
                    held += _values_of(guard)
            found = _inside(v for v in held if id(v) in loose or isinstance(v, tuple)) & loose
            if not found:
                return loose
            loose -= found


def _tree_in(place: Any) -> Any:
    return tree_of(place.get())


def _is_code(value: Any) -> bool:
    return callable(value) or hasattr(type(value), "__get__")


def subject_of(guard: Any) -> int:
    """The id of the object that a guard is about."""
    if isinstance(guard, Entry):
        return id(guard.place.owner)
    return id(
        getattr(guard, {Namespace: "live", Weight: "tensor"}.get(type(guard), "container"), guard)
    )


def _values_of(guard: Any) -> Iterable[Any]:
    if isinstance(guard, Namespace):
        return guard.before.values()
    return [guard.value] if isinstance(guard, Entry) else getattr(guard, "items", ())


def _inside(values: Iterable[Any]) -> set[int]:
    """The ids of these tensors and containers, and of those that they hold."""
    waiting, found = list(values), set()
    while waiting:
        value = waiting.pop()
        kind = type(value)
        if id(value) in found or is_plain(kind):
            continue
        if issubclass(kind, (dict, list, tuple)):
            waiting += dict.values(value) if issubclass(kind, dict) else value
        elif is_weights_tree(value) or is_record(kind):
            waiting.append(dict_of(value))
        elif kind is not Tensor:
            continue
        found.add(id(value))
    return found


def _changed(guard: Any) -> Obstacle:
    if not isinstance(guard, Weight):
        return changes_python_state(guard.origin)
    return Obstacle(
        f"It gives `{guard.origin.name}` other memory, another shape, a hook or another "
        "`requires_grad`.",
        "Write into the tensor, with `copy_`, and do the rest outside the function.",
        guard.origin.line,
    )
