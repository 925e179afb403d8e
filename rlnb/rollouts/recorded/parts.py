"""One part of a step, whose results stay in the same memory whichever branch it takes.

TorchRL's own modules have branches. Exploration noise, for one, is clipped only if it left the
bounds. A recording holds for one branch, so a part keeps a few.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torchrl.collectors import BaseCollector

from rlnb._internals.containers import entries_of, new_like
from rlnb.recording import Recorded, record
from rlnb.rollouts.recorded.memory import data_obstacles, is_like, leaves

MOST_BRANCHES = 3


class Unwatched:
    """Something of rlnb's that an env points at, and that no recorded code reads."""


def _record(function: Callable[[], Any]) -> Recorded:
    # Imported late: Gymnasium's import changes the warning filters and the environment.
    from gymnasium import Env

    # An env points at these. They change at every step, and no recorded part works on them.
    return record(function, opaque=(BaseCollector, Env, Unwatched))


class Part:
    """Calls and records ``function``, which reads ``inputs`` and returns a tuple of TensorDicts.

    Attributes:
        results: what it returned. ``replay`` overwrites the tensors that are not among ``inputs``.
        misfits: what it returned in the call for which ``replay`` said False.
        locks: held during a replay, since the code that would take them does not run.
    """

    def __init__(self, function: Callable[[], tuple[Any, ...]], *inputs: Any) -> None:
        self.function, recording = function, _record(function)
        self.given = {id(leaf) for each in inputs for leaf in leaves(each).values()}
        self.results: tuple[Any, ...] = recording.result
        self.misfits: tuple[Any, ...] = ()
        self.locks: list[Any] = []
        self.branches: list[tuple[Recorded, list[tuple[Any, Any]]]] = []
        self.reasons = [*recording.reasons, *(r for d in self.results for r in data_obstacles(d))]
        if not self.reasons:
            self.results = tuple(map(self._in_own_memory, self.results))
            self._add(recording)

    def _in_own_memory(self, data: Any) -> Any:
        if type(data) is Tensor:
            return data if id(data) in self.given else data.clone()
        return new_like(data, {k: self._in_own_memory(v) for k, v in entries_of(data).items()})

    def _add(self, recording: Recorded) -> bool:
        """Keep it as a branch and take its results, if they fit."""
        pairs = []
        for ours, theirs in zip(self.results, recording.result, strict=True):
            places, values = leaves(ours), leaves(theirs)
            if recording.reasons or places.keys() != values.keys():
                return False
            pairs += [(place, values[p]) for p, place in places.items() if place is not values[p]]
        if any(id(place) in self.given or not is_like(value, place) for place, value in pairs):
            return False
        copies = [(place.numpy(), value.numpy()) for place, value in pairs]
        for place, value in copies:
            place[...] = value
        self.branches.insert(0, (recording, copies))
        return True

    def is_current(self) -> bool:
        return all(recording.is_current() for recording, _ in self.branches)

    def replay(self) -> bool:
        """Do what the function does, once. False if its results could not go into ``results``."""
        for branch in self.branches:
            recording, copies = branch
            if _holding(self.locks, recording.replay) if self.locks else recording.replay():
                for place, value in copies:
                    place[...] = value
                if branch is not self.branches[0]:  # the next step will likely go the same way
                    self.branches.sort(key=lambda other: other is not branch)
                return True
        if len(self.branches) == MOST_BRANCHES:
            self.misfits = self.function()
        elif not self._add(recording := _record(self.function)):
            self.misfits = recording.result
        return not self.misfits


def _holding(locks: list[Any], function: Callable[[], bool]) -> bool:
    with locks[0]:
        return _holding(locks[1:], function) if locks[1:] else function()
