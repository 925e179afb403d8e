"""`Agents`: the members of a stack, and the running of one loop for all of them."""

import inspect
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.optim import Optimizer

from rlnb._internals.recording import under_transform
from rlnb.explaining import Explanation, Reason, explain
from rlnb.recording import Captured
from rlnb.recording.runtime.layout import free_bytes
from rlnb.seeding import seeded
from rlnb.stacking import buffers, collectors, functions, sharing
from rlnb.stacking.containers import entries_in, with_entries
from rlnb.stacking.hiding import HiddenMembers, MembersDiffer, shown_data
from rlnb.stacking.members import Members, blamed_for
from rlnb.stacking.parts import Each, gather, in_turn, stand_for
from rlnb.stacking.reaching import held_by_member, reachable_from
from rlnb.stacking.streams import Stream

_COPIES_OF_A_WEIGHT = 4  # itself, its gradient, and an optimizer's two averages
_NAMES_A_PART = re.compile(r"\bEach\b(?! member)|Stacked[BCF]\w+|of each of \d+ members")


@dataclass
class Member:
    """What `build` returned for `settings`, and the random state in which it left off."""

    settings: dict[str, Any]
    parts: Any
    stream: Stream
    shapes: tuple[Any, ...]  # which must agree among the members of a stack
    nbytes: dict[torch.device, int]  # an estimate, for when it has been training for a while
    weights: int  # how many numbers it trains
    has_captured: bool
    held: list[Any]  # its tensors, collectors, buffers, optimizers and captured functions
    places: list[sharing.Place]  # outside it, where its settings lay when it had been built

    @classmethod
    def built_by(cls, build: Callable[..., Any], settings: dict[str, Any]) -> "Member":
        with seeded(settings["seed"]):
            parts = build(**settings)
            held = held_by_member(parts)
            tensors = [each for each in held if isinstance(each, Tensor) and not each.is_meta]
            tensors = [each for each in tensors if not nn.parameter.is_lazy(each)]
            stream = Stream({each.device for each in tensors if not each.is_cpu}).detached()
        weights = [each for each in tensors if isinstance(each, nn.Parameter)]
        shapes: list[Any] = [(tuple(each.shape), each.dtype, each.device) for each in weights]
        nbytes = dict.fromkeys([torch.device("cpu"), *stream.devices], 0)
        for tensor in tensors:
            copies = _COPIES_OF_A_WEIGHT if tensor.requires_grad else 1
            nbytes[tensor.device] += copies * tensor.nbytes
        steps = [each._layout for each in held if getattr(each, "_layout", None) is not None]
        row = max((each.bytes() // each.numel() for each in steps), default=0)
        for each in (each for each in held if not isinstance(each, (Tensor, Captured, Optimizer))):
            shapes.append(
                (getattr(each, "frames_per_batch", None), getattr(each, "_batch_size", None))
            )
            storage = getattr(each, "_storage", None)
            if type(storage).__name__ == "LazyTensorStorage" and not storage.initialized:  # type: ignore[union-attr]
                nbytes[torch.device("cpu")] += row * storage.max_size  # type: ignore[union-attr]
        trained = sum(each.numel() for each in weights if each.requires_grad)
        return cls(
            settings,
            parts,
            stream,
            (*sorted(shapes, key=repr),),
            nbytes,
            trained,
            any(type(each) is Captured for each in held),
            held,
            sharing.places_of(build, settings),
        )

    def check_alike(self, other: "Member") -> None:
        if other.shapes != self.shapes:
            names = [
                k
                for k, v in other.settings.items()
                if repr(v) != repr(self.settings[k]) and k != "seed"
            ]
            values = ", ".join(
                f"{k}={self.settings[k]!r} or {other.settings[k]!r}" for k in names or ["seed"]
            )
            raise ValueError(
                f"The members of a stack must have the same shapes, and they differ with {values}. "
                "Make a stack for each value, or use rlnb.experiment, which does so."
            )

    def most_that_fit(self) -> int:
        """How many like it fit into the free memory, itself included."""
        return min(1 + free_bytes(device) // max(1, size) for device, size in self.nbytes.items())


class Agents(Sequence[Any]):
    """A stack of agents. `agents[i]` is what `build` returned for member `i`, up to date.

    Attributes:
        settings: For each member, its seed and its values from the grid.
    """

    def __init__(self, members: Sequence[Member]) -> None:
        held = [member.held for member in members]
        sharing.check_apart(held)
        sharing.check_not_overwritten([place for member in members for place in member.places])
        self.settings = [member.settings for member in members]
        self._parts = [member.parts for member in members]
        self._members = own = Members(self.settings, [member.stream for member in members])
        own.mode = HiddenMembers(own.size, partial(in_turn, own), own.outside)
        own.datasets = sharing.buffers_in_common(held)

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, member: Any) -> Any:
        self._members.touch()
        return self._parts[member]

    def __repr__(self) -> str:
        return f"<a stack of {len(self)} agents>"

    @contextmanager
    def alone(self, member: int) -> Iterator[Any]:
        """Gives `agents[member]`, with that member's own random state in use within the block."""
        stream = self._members.streams[member]
        outer = Stream(stream.devices)
        stream.restore()
        try:
            yield self[member]
        finally:
            stream.save()
            outer.restore()

    def run(self, loop: Callable[..., Any]) -> Any:
        """Call `loop` once with the parts, as it would be called for one agent.

        Each tensor of the result has a first dimension of members. A generator gives an iterator.
        """
        if not callable(loop):
            raise TypeError("Pass the loop itself, as in agents.run(loop), without calling it.")
        result = self._resume(loop, lambda: loop(*self._arguments()))
        return self._items(loop, result) if inspect.isgenerator(result) else self._shown(result)

    def _arguments(self) -> list[Any]:
        members, first = self._members, self._parts[0]

        def of(values: Sequence[Any]) -> Any:
            if type(values[0]) is dict:
                return {key: of([value[key] for value in values]) for key in values[0]}
            return stand_for(members, values)

        columns = (
            zip(*self._parts, strict=True) if isinstance(first, tuple | list) else [self._parts]
        )
        arguments = [members.outside(of, column) for column in columns]
        updates = [
            each for each in members.parts.values() if isinstance(each, functions.StackedFunction)
        ]
        for part in members.parts.values():  # whoever waits for Inductor once wants it for all
            if isinstance(part, collectors.StackedCollector):
                part.collecting.compile = any(each.cache.compile for each in updates)
        return arguments

    def _resume(self, loop: Callable[..., Any], function: Callable[[], Any]) -> Any:
        members = self._members
        if under_transform() or members.is_running:
            raise RuntimeError("A stack cannot run inside vmap, or inside another stack's loop.")
        members.reachable = reachable_from([loop, *members.handed_out.values()])
        try:
            return members.while_hiding(function)
        except Exception as error:
            _name_member(error, members)
            is_unexplained = not (isinstance(error, MembersDiffer) or blamed_for(error))
            if is_unexplained and _NAMES_A_PART.search(str(error)):
                raise MembersDiffer(
                    "The loop passes a part of all members to code that needs one member's own "
                    f"({type(error).__name__}: {str(error).splitlines()[0]}).",
                    "Make schedulers, optimizers and modules in build, and move other such lines "
                    "into a function that build returns.",
                ) from error
            raise

    def _items(self, loop: Any, generator: Any) -> Iterator[Any]:
        try:
            while True:
                has_ended, item = self._resume(loop, partial(_advance, generator))
                if has_ended:
                    return self._shown(item)
                yield self._shown(item)
        finally:
            if not under_transform():  # as when it is garbage, collected during another's run
                self._resume(loop, generator.close)

    def _shown(self, value: Any) -> Any:
        """A result of the loop, with the members' dimension in sight."""
        kind = type(value)
        if isinstance(value, Each):
            values = [each.detach() if hasattr(each, "detach") else each for each in value._values]
            values = [each.item() if isinstance(each, np.generic) else each for each in values]
            if all(type(each) in (bool, int, float) for each in values):
                return torch.tensor(
                    values, dtype=torch.float64 if float in map(type, values) else None
                )
            together = gather(
                self._members, [each.data if isinstance(each, Tensor) else each for each in values]
            )
            return values if isinstance(together, Each) else self._shown(together)
        if isinstance(value, Tensor) or kind is TensorDict:
            return shown_data(value, len(self))
        entries = value if isinstance(value, dict) else entries_in(value)
        if entries is not None and not sharing.is_common_record(value):
            shown = {key: self._shown(each) for key, each in entries.items()}
            return shown if entries_in(value) is None else with_entries(value, shown)
        if sharing.holds_hidden(value):
            cause = f"The loop's {kind.__name__} holds a tensor that differs among the members."
            raise MembersDiffer(cause, sharing.CARRIERS)
        return value


def _advance(generator: Generator[Any, None, Any]) -> tuple[bool, Any]:
    try:
        return False, next(generator)
    except StopIteration as stop:
        return True, stop.value


def _name_member(error: Exception, members: Members) -> None:
    """The error keeps its type, and gains the member in its text."""
    if blamed := blamed_for(error):
        note = f"In the stack's {members.name(blamed[0])}"
        if error.args and isinstance(error.args[0], str):
            error.args = (f"{note}: {error.args[0]}", *error.args[1:])
        else:
            error.args = (*error.args, note)


@explain.register(Agents)
def _explain(agents: Agents, *example: Any) -> Explanation:
    members, reasons = agents._members, list[Reason]()
    facts: dict[str, Any] = {"members": len(agents)}
    kinds = functions.StackedFunction, collectors.StackedCollector, buffers.StackedBuffer
    for part in (each for each in members.parts.values() if isinstance(each, kinds)):
        own = part.explanation()
        is_stacked = own.fast and own.facts["replayed"]
        facts[own.subject] = "once for all" if is_stacked else "each member in turn"
        reasons += [Reason(f"{own.subject}, {r.where}", r.cause, r.cure) for r in own.reasons]
    facts |= dict.fromkeys(members.in_turn.keys() - facts.keys(), "each member in turn")
    if len(facts) == 1:
        reasons.append(Reason("the stack", "It has not run yet.", "Call agents.run(loop)."))
    but = (
        "some calls are made for each member in turn"
        if "each member in turn" in facts.values()
        else ""
    )
    return Explanation(
        "The stack", not reasons and "once for all" in facts.values(), tuple(reasons), facts, but
    )
