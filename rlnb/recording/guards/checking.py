"""Checking a tape's facts before each replay, in a few passes that run no Python."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from itertools import chain, repeat
from operator import attrgetter, is_, itemgetter
from typing import Any

import torch
from torch import Tensor

from rlnb._internals.recording import gradient_settings
from rlnb.recording.guards.kinds import MISSING, Absent, Contents, Entry, Fact, Item, Probe, Weight

_requires_grad = attrgetter("requires_grad")


class Guards:
    """The quick check asks whether everything looks as it did when the facts last held.

    If not, a number may just have been replaced by an equal one. So each fact is then asked.
    """

    def __init__(self, facts: list[Fact]) -> None:
        self.facts = facts
        self._last_broken: Fact | None = None
        by_owner, items, attributes, self._instances = defaultdict(list), [], [], []
        for entry in (fact for fact in facts if type(fact) is Entry):
            place = entry.place
            if _equality_tells(entry):
                by_owner[id(place.owner)].append(place)
            elif type(place) is Item:
                items.append(place)
            elif place.key == "__class__":
                self._instances.append(place.owner)
            else:
                attributes.append(place)
        self._getters = [itemgetter(*(p.key for p in each)) for each in by_owner.values()]
        self._owners = [each[0].owner for each in by_owner.values()]
        self._items = [place.owner for place in items], [place.key for place in items]
        self._attributes = [p.owner for p in attributes], [p.key for p in attributes]

        containers = [fact.container for fact in facts if type(fact) is Contents]
        self._empty = [each for each in containers if not len(each)]
        filled = [each for each in containers if len(each)]
        self._sized = filled + [fact.live for fact in facts if type(fact) is Absent]
        self._sequences = filled + [dict.values(each) for each in filled if isinstance(each, dict)]

        weights = [fact for fact in facts if type(fact) is Weight and fact.alias is not None]
        self._tensors = [weight.tensor for weight in weights]
        self._aliases: list[Any] = [weight.alias for weight in weights]
        self._trained = [tensor for tensor in self._tensors if tensor.requires_grad]
        self._frozen = [tensor for tensor in self._tensors if not tensor.requires_grad]
        self._probes = [fact for fact in facts if type(fact) is Probe]
        # Not how things look now: the recorded call may have changed them, as it does gradients.
        self._values: list[Any] | None = None
        self._objects: list[Any] = []

    def broken(self) -> Fact | None:
        """A fact that no longer holds, if there is one."""
        if self._last_broken is not None and not self._last_broken.holds():
            return self._last_broken
        self._last_broken = None
        if not self._look_the_same():
            self._last_broken = next((fact for fact in self.facts if not fact.holds()), None)
            if self._last_broken is None:
                self._values, self._objects = self._each_value(), list(self._each_object())
        return self._last_broken

    def _each_value(self) -> list[Any]:
        """What is compared with `==`, which is the quickest, since C tries identity first."""
        return [
            *map(itemgetter.__call__, self._getters, self._owners),
            *map(len, self._sized),
            *map(type, self._instances),
            *map(gradient_settings, self._trained),
        ]

    def _each_object(self) -> Iterator[Any]:
        """What is compared with `is`: 1 equals 1.0, and a tensor may equal another."""
        return chain(
            map(dict.get, *self._items, repeat(MISSING)),
            map(getattr, *self._attributes, repeat(MISSING)),
            *self._sequences,
        )

    def _look_the_same(self) -> bool:
        try:
            return (
                self._each_value() == self._values
                and not any(self._empty)
                and all(map(is_, self._each_object(), self._objects))
                and all(map(Tensor.is_set_to, self._tensors, self._aliases))
                and not any(map(_requires_grad, self._frozen))
                and all(map(Probe.holds, self._probes))
            )
        except (KeyError, RuntimeError, ValueError):  # what is there now cannot be compared
            return False


def _equality_tells(entry: Entry) -> bool:
    """Whether anything equal to the entry's value would serve as well."""
    place, kind = entry.place, type(entry.value)
    if type(place) is not Item or type(place.owner) is not dict or entry.value is MISSING:
        return False
    is_unhooked = kind is OrderedDict and not entry.value and str(place.key).endswith("_hooks")
    return is_unhooked or kind in (type(None), str, torch.Size) or kind.__eq__ is object.__eq__
