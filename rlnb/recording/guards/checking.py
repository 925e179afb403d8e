"""Checking a tape's guards before each replay, in a few passes that run no Python."""

from collections import OrderedDict
from itertools import chain, compress, repeat
from operator import attrgetter, is_, methodcaller, ne
from types import CellType
from typing import Any

from torch import Tensor

from rlnb._internals.recording import dict_version, gradient_settings
from rlnb.recording.guards.kinds import MISSING, Contents, Entry, Guard, Namespace, Probe, Weight

_requires_grad, _holds = attrgetter("requires_grad"), methodcaller("holds")


class Guards:
    """The quick check asks whether everything looks as it did when the guards last held.

    If not, a number may just have been replaced by an equal one. So the guards are then asked.
    """

    def __init__(self, guards: list[Guard]) -> None:
        self.all = guards
        self._last_broken: Guard | None = None
        spaces = [each for each in guards if type(each) is Namespace]
        spaces = [each for each in spaces if each.is_whole or each.names]
        contents = [each for each in guards if type(each) is Contents]
        entries = [each for each in guards if type(each) is Entry]
        weights = [each for each in guards if type(each) is Weight]

        # Most dicts are tables of hooks, and empty. Of the others, Python counts the edits.
        is_empty = [not each.before and each.is_whole and not each.skipped for each in spaces]
        self._empty = [each.live for each in compress(spaces, is_empty)]
        self._empty += [each.container for each in contents if not each.items]
        self._spaces = [each for each, empty in zip(spaces, is_empty, strict=True) if not empty]
        self._dicts = [each.live for each in self._spaces]
        # That count misses a new order, and the first update of an empty dict.
        self._sequences = [each.container for each in contents if each.items]
        self._sequences += [d for d in self._dicts if isinstance(d, OrderedDict) or not d]

        self._instances = [each.place.owner for each in entries if each.place.key == "__class__"]
        empty_cells = [e for e in entries if e.value is MISSING and type(e.place.owner) is CellType]
        places = [e.place for e in entries if e.place.key != "__class__" and e not in empty_cells]
        self._places = [place.owner for place in places], [place.key for place in places]
        self._tensors, self._aliases = [w.tensor for w in weights], [w.alias for w in weights]
        self._trained = [each.tensor for each in weights if each.settings[0]]
        self._frozen = [each.tensor for each in weights if not each.settings[0]]
        self._probes: list[Guard] = [each for each in guards if type(each) is Probe]
        self._probes += empty_cells
        # Not how things look now: the recorded call may have changed them, as it does gradients.
        self._versions: list[int] = [-1] * len(self._dicts)
        self._values: list[Any] | None = None
        self._objects: list[Any] = []

    def hold(self) -> bool:
        if self._last_broken is not None and not self._last_broken.holds():
            return False
        versions = list(map(dict_version, self._dicts))
        if not self._look_the_same():
            self._last_broken = next((each for each in self.all if not each.holds()), None)
            if self._last_broken is not None:
                return False
            self._values, self._objects = self._each_value(), list(self._each_object())
        elif versions != self._versions:
            for space in compress(self._spaces, map(ne, versions, self._versions)):
                if space.changed():
                    self._last_broken = space
                    return False
        self._last_broken, self._versions = None, versions
        return True

    def broken(self) -> list[Guard]:
        return [each for each in self.all if not each.holds()]

    def _each_value(self) -> list[Any]:
        return [
            *map(len, self._sequences),
            *map(type, self._instances),
            *map(gradient_settings, self._trained),
        ]

    def _each_object(self) -> Any:
        return chain(map(getattr, *self._places, repeat(MISSING)), *self._sequences)

    def _look_the_same(self) -> bool:
        try:
            return (
                self._each_value() == self._values
                and not any(self._empty)
                and all(map(is_, self._each_object(), self._objects))
                and all(map(Tensor.is_set_to, self._tensors, self._aliases))
                and not any(map(_requires_grad, self._frozen))
                and all(map(_holds, self._probes))
            )
        except (RuntimeError, ValueError):  # what is there now cannot be compared
            return False
