"""The work of one update, laid out in advance, and the check that the layout still holds."""

from collections import defaultdict
from itertools import chain
from operator import is_

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from rlnb._internals.targets import foreach_copy_, foreach_lerp_
from rlnb.targets._pairs import Pair, Pairing, distinct, has_address

Group = tuple[list[Tensor], list[Tensor]]  # targets, sources

_address = Tensor.data_ptr
_flatten = chain.from_iterable


class Plan:
    """Lists of tensors, ready for the foreach calls.

    The lists hold ``.data`` aliases, which autograd does not watch, so an update needs no
    ``no_grad`` block. An alias goes stale when its parameter is cast, moved or replaced:
    ask ``is_current`` before each use.
    """

    def __init__(self, pairing: Pairing) -> None:
        pairs = distinct(pairing.pairs)
        self.is_empty = not pairs
        self.pairs = [
            Pair(name, source.data, target.data, is_weight)
            for name, source, target, is_weight in pairs
            if not is_lazy(source)
        ]
        weights = [pair for pair in self.pairs if pair.is_weight]
        buffers = [pair for pair in self.pairs if not pair.is_weight]
        self._weights = _group([pair for pair in weights if not _needs_care(pair)])
        self._careful_weights = [pair for pair in weights if _needs_care(pair)]
        self._buffers = _group(buffers)
        self._everything = _group(self.pairs)

        # What is_current compares. Holding the old objects and their memory means that neither
        # can be reused for a new tensor, which would hide the change.
        self._registries = [registry.values() for registry in pairing.registries if registry]
        self._empty_registries = [registry for registry in pairing.registries if not registry]
        self._members = list(_flatten(self._registries))
        self._tensors = [tensor for pair in pairing.pairs for tensor in (pair.source, pair.target)]
        self._can_watch = all(map(has_address, self._tensors))
        self._addresses = list(map(_address, self._tensors)) if self._can_watch else []

    def is_current(self) -> bool:
        """Whether the networks hold the same tensors, at the same addresses, as when planned."""
        members = [*_flatten(self._registries)]
        return (
            self._can_watch
            and len(members) == len(self._members)
            and all(map(is_, members, self._members))
            and not any(self._empty_registries)
            and [*map(_address, self._tensors)] == self._addresses
        )

    def average(self, tau: float, precise: dict[str, Tensor]) -> None:
        """target ← target + τ (source − target) for weights, and target ← source for buffers."""
        for targets, sources in self._weights:
            foreach_lerp_(targets, sources, tau)
        for targets, sources in self._buffers:
            foreach_copy_(targets, sources)
        for pair in self._careful_weights:
            _average_carefully(pair, tau, precise)

    def copy(self) -> None:
        """target ← source."""
        for targets, sources in self._everything:
            foreach_copy_(targets, sources)


def is_narrow(tensor: Tensor) -> bool:
    """Whether a float has so few digits that a small step would round to nothing."""
    return tensor.is_floating_point() and tensor.element_size() < 4


def _needs_care(pair: Pair) -> bool:
    source, target = pair.source, pair.target
    return is_narrow(target) or source.dtype != target.dtype or source.device != target.device


def _group(pairs: list[Pair]) -> list[Group]:
    """A foreach call fuses its work only if all of its tensors share a device and a dtype."""
    groups: defaultdict[object, Group] = defaultdict(lambda: ([], []))
    for _, source, target, _ in pairs:
        targets, sources = groups[type(target), target.device, target.dtype]
        targets.append(target)
        sources.append(source)
    return list(groups.values())


def _average_carefully(pair: Pair, tau: float, precise: dict[str, Tensor]) -> None:
    """Average across dtypes and devices. A narrow target is the rounding of a float32 average."""
    name, source, target, _ = pair
    if not is_narrow(target):
        target.lerp_(source.to(target), tau)
        return
    average = precise.get(name)
    if average is None or average.shape != target.shape or average.device != target.device:
        start = target if average is None or average.shape != target.shape else average
        with torch.inference_mode(False):  # the copy outlives this call
            average = precise[name] = start.to(target.device, torch.float32, copy=True)
    # Where the target is not the rounded average, someone else has written to it, as loading a
    # checkpoint does. Their value wins.
    torch.where(average.to(target.dtype) == target, average, target, out=average)
    target.copy_(average.lerp_(source.to(average), tau))
