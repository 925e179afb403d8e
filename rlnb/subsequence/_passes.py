"""The two passes. They follow values, not keys, because a key may be written many times."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from tensordict import NestedKey

from rlnb.subsequence._keys import KeyTable, groups_of, key_set, outer_keys
from rlnb.subsequence._steps import KeyedStep


@dataclass(eq=False, slots=True)
class Value:
    """What a key holds from one write until the next."""

    key: NestedKey
    writer: int | None  # None if it comes from the caller
    ready: bool  # whether it can be had from the given keys
    older: list["Value"] = field(default_factory=list)  # what stays if the writer is skipped


class Flow:
    """The forward pass: which value each step reads, and whether it can be computed."""

    def __init__(self, steps: list[KeyedStep], given: list[NestedKey] | None) -> None:
        inputs, _, _ = outer_keys((step.reads, step.writes) for step in steps)
        self.steps = steps
        self.inputs = key_set(inputs)
        self.given = self.inputs if given is None else key_set(given)
        self.stand_ins = key_set(key for key in given or () if not self.inputs.overlapping(key))
        self.reads: list[list[Value]] = []
        self.writes: list[list[Value]] = []
        self.replaced: dict[int, list[NestedKey]] = {}  # the stand-ins that displace each step
        self.ready: list[bool] = []
        self._latest: KeyTable[Value] = KeyTable()
        self._passed_in: dict[NestedKey, Value] = {}
        for index, step in enumerate(steps):
            self._visit(index, step)

    def _visit(self, index: int, step: KeyedStep) -> None:
        reads = [
            value
            for key in step.reads
            for value in self.values(key, index)
            if value.ready or value.writer is not None or key not in step.optional
        ]
        # A step that a given key stands in for must not run: it would overwrite that key.
        replaced = [given for key in step.writes for given in self._stand_ins_for(key)]
        ready = not replaced and all(value.ready for value in reads)
        writes = [Value(key, index, ready) for key in step.writes]
        if step.skipped_with is not None and not replaced:
            for value in writes:
                value.older = self._before(value.key, step.skipped_with)
        for value in (*writes, *(Value(key, None, ready=True) for key in replaced)):
            self._latest.put(value.key, value)
        self.reads.append(reads)
        self.writes.append(writes)
        self.ready.append(ready)
        if replaced:
            self.replaced[index] = replaced

    def values(self, key: NestedKey, reader: int | None = None) -> list[Value]:
        """What step ``reader``, or else the caller at the end, finds under ``key``."""
        found = self._latest.overlapping(key)
        if found:
            return [seen for value in found for seen in self._unless_skipped(value, reader)]
        if key not in self._passed_in:
            self._passed_in[key] = Value(key, None, bool(self.given.overlapping(key)))
        return [self._passed_in[key]]

    def _stand_ins_for(self, written: NestedKey) -> list[NestedKey]:
        """The given keys of which this is the first write."""
        givens = self.stand_ins.overlapping(written)
        shared = [given if written in groups_of(given) else written for given in givens]
        return [key for key in shared if not self._latest.overlapping(key)]

    def _unless_skipped(self, value: Value, reader: int | None) -> list[Value]:
        if value.ready or not value.older or value.writer is None:
            return [value]
        together = self.steps[value.writer].skipped_with or ()
        return [value] if reader is not None and reader in together else value.older

    def _before(self, key: NestedKey, together: range) -> list[Value]:
        """The values that ``key`` keeps if all these steps are skipped."""
        if not (self._latest.overlapping(key) or self.inputs.overlapping(key)):
            return []
        kept = []
        for value in self.values(key, len(self.reads)):
            kept += (
                value.older if value.writer is not None and value.writer in together else [value]
            )
        return [value for value in kept if value.ready]


def needed_steps(flow: Flow, wanted: Iterable[Value], always: Collection[int]) -> set[int]:
    """The backward pass: a step is needed if it writes a needed value. Then so are its reads."""
    needed, kept = set(wanted), set()
    for index in reversed(range(len(flow.steps))):
        useful = [value for value in flow.writes[index] if value in needed]
        if useful or index in always:
            kept.add(index)
            needed.update(flow.reads[index], *(value.older for value in useful))
    return kept
