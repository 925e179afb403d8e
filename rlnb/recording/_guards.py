"""Checking a tape's facts before each replay, in a few passes that run no Python."""

from itertools import chain, repeat
from operator import attrgetter, is_

from torch import Tensor

from rlnb._internals.recording import gradient_settings
from rlnb.recording._facts import MISSING, Absent, Contents, Entry, Fact, Item, Probe, Weight

_requires_grad = attrgetter("requires_grad")


class Guards:
    """The quick check asks whether each object is the very one that it was.

    If one is not, it may be an equal number. So the facts are then asked one by one.
    """

    def __init__(self, facts: list[Fact]) -> None:
        self.facts = facts
        self._last_broken: Fact | None = None
        places = [fact.place for fact in facts if type(fact) is Entry]
        items = [place for place in places if type(place) is Item]
        attributes = [place for place in places if type(place) is not Item]
        self._items = [place.owner for place in items], [place.key for place in items]
        self._attributes = [p.owner for p in attributes], [p.key for p in attributes]

        containers = [fact.container for fact in facts if type(fact) is Contents]
        self._sized = containers + [fact.live for fact in facts if type(fact) is Absent]
        self._sequences = [
            sequence
            for each in containers
            if len(each)  # the sizes show that the others are still empty
            for sequence in ((each, dict.values(each)) if isinstance(each, dict) else [each])
        ]
        weights = [fact for fact in facts if type(fact) is Weight and fact.alias is not None]
        self._tensors = [weight.tensor for weight in weights]
        self._aliases: list = [weight.alias for weight in weights]
        self._trained = [tensor for tensor in self._tensors if tensor.requires_grad]
        self._frozen = [tensor for tensor in self._tensors if not tensor.requires_grad]
        self._settings = list(map(gradient_settings, self._trained))
        self._probes = [fact for fact in facts if type(fact) is Probe]
        self._remember()

    def broken(self) -> Fact | None:
        """A fact that no longer holds, if there is one."""
        if self._last_broken is not None and not self._last_broken.holds():
            return self._last_broken
        self._last_broken = None
        if not self._look_the_same():
            self._last_broken = next((fact for fact in self.facts if not fact.holds()), None)
            if self._last_broken is None:
                self._remember()
        return self._last_broken

    def _remember(self) -> None:
        self._sizes, self._objects = list(map(len, self._sized)), list(self._each_object())

    def _each_object(self) -> chain:
        return chain(
            map(dict.get, *self._items, repeat(MISSING)),
            map(getattr, *self._attributes, repeat(MISSING)),
            *self._sequences,
        )

    def _look_the_same(self) -> bool:
        try:
            return (
                list(map(len, self._sized)) == self._sizes
                and all(map(is_, self._each_object(), self._objects))
                and all(map(Tensor.is_set_to, self._tensors, self._aliases))
                and list(map(gradient_settings, self._trained)) == self._settings
                and not any(map(_requires_grad, self._frozen))
                and all(map(Probe.holds, self._probes))
            )
        except RuntimeError:  # a tensor is on another device now
            return False
