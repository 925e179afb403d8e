"""What a call did to the old objects, and so which facts a replay can rely on."""

from numbers import Number
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rlnb.recording.guards.kinds import MISSING, Absent, Entry, Fact, Item, Origin, same
from rlnb.recording.guards.names import ANYONE, Reader
from rlnb.recording.guards.reach import Reach
from rlnb.recording.obstacles import Unrecordable
from rlnb.recording.program.slots import leaves
from rlnb.recording.signature import is_plain
from rlnb.recording.tracing.eager_calls import LiveCall, state_of


def changes_python_state(origin: Origin) -> Unrecordable:
    return Unrecordable(
        f"It changes `{origin.name}`, and a replay runs no Python.",
        "Move that line out of the function, or keep the value in a tensor and change it in place.",
        origin.line,
    )


class Changes:
    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._owned: dict[int, LiveCall] = {}  # the dicts and lists of the live calls
        self._volatile: dict[Entry, LiveCall] = {}  # what a live call was seen to change

    def now(self) -> dict[Entry, Any]:
        """Each place that the function's own code has changed so far, with its new value."""
        reach = self._reach
        for space in reach.namespaces.values():
            self._compare(space.live, space.before, space.origin.then, space.skipped)
        for each in reach.contents.values():
            if isinstance(each.container, dict) and not each.holds():
                before = dict(zip(each.keys, each.items, strict=True))
                self._compare(each.container, before, each.origin.at)
        entries = reach.entries.values()
        return {e: e.place.get() for e in entries if not e.holds() and e not in self._volatile}

    def _compare(
        self, live: dict[Any, Any], before: dict[Any, Any], origin_of: Any, skipped: Any = ()
    ) -> None:
        """Add an entry for each place that has changed, though no name led to it."""
        for key in [*before, *(key for key in live if key not in before)]:
            old, where = before.get(key, MISSING), (id(live), key)
            is_known = where in self._reach.entries or key in skipped
            if not is_known and not same(old, dict.get(live, key, MISSING)):
                readers = self._readers(live)
                reader = next((r for r in readers if r.line_of(key)), ANYONE)
                self._reach.entries[where] = Entry(Item(live, key), old, origin_of(key, reader))

    def after_live_call(self, call: LiveCall, before: dict[Entry, Any]) -> None:
        for container in state_of(call.owner)[0]:
            if id(container) not in self._owned or not isinstance(call.owner, Optimizer):
                self._owned[id(container)] = call
        after = self.now()
        for entry in before.keys() | after.keys():
            if not same(before.get(entry, entry.value), after.get(entry, entry.value)):
                self._volatile[entry] = call

    def facts(self, stored: set[Entry]) -> tuple[list[Fact], list[Entry]]:
        """The facts to guard, and the places whose tensor is another one at each call.

        `stored` are the places that the function writes to.
        """
        reach, facts = self._reach, list[Fact]()
        entries = dict(reach.entries)
        opened = {id(entry.place.owner) for entry in stored} | self._owned.keys()
        for each in reach.contents.values():
            if isinstance(each.container, dict) and id(each.container) in opened and each.keys:
                # Some of its places may change, so each is a fact of its own.
                for key, item in zip(each.keys, each.items, strict=True):
                    entry = Entry(Item(each.container, key), item, each.origin.at(key, ANYONE))
                    entries.setdefault((id(each.container), key), entry)
                facts.append(Absent(each.container, None, set(each.keys), each.origin))
            elif not isinstance(each.container, (tuple, frozenset)):
                facts.append(each)
                if not isinstance(each.container, dict) and not each.holds():
                    raise changes_python_state(each.origin)
        for space in reach.namespaces.values():
            is_open = any(r.reads_any_attribute and not r.is_library for r in space.readers)
            names = None if is_open else set().union(*(r.names for r in space.readers))
            facts.append(Absent(space.live, names, {*space.before, *space.skipped}, space.origin))

        carried, unguarded = [], []
        for entry in entries.values():
            is_gradient = entry.place.key == "grad" and isinstance(entry.place.owner, Tensor)
            if isinstance(entry.value, Tensor) and (is_gradient or entry in stored):
                carried.append(entry)
            elif entry in stored or self._matters(entry):
                facts.append(entry)
            else:
                unguarded.append(entry)

        # A tensor is guarded unless it was reached only through places that are not.
        values = [f.value if type(f) is Entry else getattr(f, "items", ()) for f in facts]
        loose = _tensor_ids([entry.value for entry in carried + unguarded]) - _tensor_ids(values)
        lasting = [w for key, w in reach.weights.items() if key not in loose]
        unchanged: list[Fact] = [*lasting, *reach.probes.values(), *reach.random_sources]
        for fact in unchanged:
            if not fact.holds():
                raise _changed(fact, is_random=fact in reach.random_sources)
        # What the call itself edits is derived anew each time, and that is on the tape.
        unedited = [probe for probe in reach.edit_counts.values() if probe.holds()]
        return [*facts, *lasting, *reach.probes.values(), *unedited], carried

    def _matters(self, entry: Entry) -> bool:
        """False for a live call's own state, which the rest of the function does not name."""
        call = self._volatile.get(entry) or self._owned.get(id(entry.place.owner))
        if call is None:
            return True
        owner, key = entry.place.owner, entry.place.key
        is_named = id(owner) not in self._owned or any(
            key in reader.names or self._may_read_any(reader, owner)
            for reader in self._readers(owner)
        )
        first = entry.value[0] if type(entry.value) is list and entry.value else entry.value
        is_number = isinstance(first, Number) and not isinstance(first, bool)
        may_change = is_number and not isinstance(call.owner, Optimizer)
        if is_named and (entry in self._volatile or may_change):
            raise Unrecordable(
                f"It reads `{entry.origin.name}`, which {call} changes.",
                "Read it outside the function.",
                entry.origin.line,
            )
        return is_named

    def _may_read_any(self, reader: Reader, live: Any) -> bool:
        """Whether the user's code may pick from `live` by a key that does not stand in it."""
        if id(live) in self._reach.namespaces:
            return not reader.is_library and reader.reads_any_attribute
        return not reader.is_library and reader.names.isdisjoint(live)

    def _readers(self, live: Any) -> list[Reader]:
        space = self._reach.namespaces.get(id(live))
        return [*(space.readers if space else ()), *self._reach.readers_of.get(id(live), ())]


def check_storable(entry: Entry, value: Any, is_final: bool) -> None:
    """A replay can store a tensor or set a flag. A number that has changed will change again."""
    for each in (entry.value, value):
        is_flag = isinstance(each, (bool, str)) or not isinstance(each, Number) or not is_final
        if not (each is MISSING or type(each) is Tensor or (is_plain(type(each)) and is_flag)):
            raise changes_python_state(entry.origin)


def _tensor_ids(values: list[Any]) -> set[int]:
    flat = (item for value in values for item in (value if type(value) is list else [value]))
    nested = (leaves(item) if type(item) is tuple else [item] for item in flat)
    return {id(leaf) for each in nested for leaf in each if isinstance(leaf, Tensor)}


def _changed(fact: Any, is_random: bool) -> Unrecordable:
    if is_random:
        return Unrecordable(
            f"It draws from `{fact.origin.name}`, and a replay would repeat the numbers.",
            "Draw with torch, or draw outside the function and pass a tensor in.",
            fact.origin.line,
        )
    if hasattr(fact, "tensor"):
        return Unrecordable(
            f"It gives `{fact.origin.name}` other memory, another shape, a hook or another "
            "`requires_grad`.",
            "Write into the tensor, with `copy_`, and do the rest outside the function.",
            fact.origin.line,
        )
    return changes_python_state(fact.origin)
