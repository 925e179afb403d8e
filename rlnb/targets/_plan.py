"""The work of one update, laid out in advance, and the check that the layout still holds."""

from collections import defaultdict
from itertools import chain
from operator import is_

import torch
from torch import Tensor

from rlnb._internals.targets import foreach_lerp_
from rlnb._internals.tensors import foreach_copy_
from rlnb.targets._pairs import Pair, Pairing, distinct, has_address, is_lazy
from rlnb.targets._precision import average_narrow, is_narrow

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
        self.pairs = [_spare_infinities(pair) for pair in pairs if not is_lazy(pair.source)]
        plain = [_aliased(pair) for pair in self.pairs if is_plain(pair)]
        self._weights = _group([pair for pair in plain if pair.is_weight])
        self._buffers = _group([pair for pair in plain if not pair.is_weight])
        self._unusual = [pair for pair in self.pairs if not is_plain(pair)]

        # What is_current compares. Holding the old objects and their memory means that neither
        # can be reused for a new tensor, which would hide the change.
        self._is_complete = len(self.pairs) == len(pairs)  # or a lazy layer has yet to run
        self._registries = [registry.values() for registry in pairing.registries if registry]
        self._empty_registries = [registry for registry in pairing.registries if not registry]
        self._members = list(_flatten(self._registries))
        tensors = _flatten((pair.source, pair.target) for pair in pairing.pairs)
        self._tensors = list(filter(has_address, tensors))
        self._memory = [tensor.data for tensor in self._tensors]
        self._addresses = list(map(_address, self._tensors))

    def is_current(self) -> bool:
        """Whether the networks hold the same tensors, at the same addresses, as when planned."""
        members = [*_flatten(self._registries)]
        addresses = [*map(_address, self._tensors)]  # a stack moves them with all their aliases
        return (
            self._is_complete
            and len(members) == len(self._members)
            and all(map(is_, members, self._members))
            and not any(self._empty_registries)
            and (addresses == self._addresses or addresses == [*map(_address, self._memory)])
        )

    @property
    def is_all_foreach(self) -> bool:
        return not self._unusual

    def average(self, tau: float, precise: dict[str, Tensor]) -> None:
        """target ← target + τ (source − target) for weights, and target ← source for buffers."""
        for targets, sources in self._weights:
            foreach_lerp_(targets, sources, tau)
        for targets, sources in self._buffers:
            foreach_copy_(targets, sources)
        if self._unusual:
            self._average_one_by_one(tau, precise)

    def copy(self) -> None:
        """target ← source."""
        for targets, sources in (*self._weights, *self._buffers):
            foreach_copy_(targets, sources)
        if self._unusual:
            self._copy_one_by_one()

    @torch.no_grad()
    def _average_one_by_one(self, tau: float, precise: dict[str, Tensor]) -> None:
        for pair in self._unusual:
            _, source, target, is_weight = _aliased(pair)
            if not is_weight:
                target.copy_(source)
            elif is_narrow(target):
                average_narrow(pair.name, source, target, tau, precise)
            else:
                target.lerp_(source.to(target), tau)

    @torch.no_grad()
    def _copy_one_by_one(self) -> None:
        for _, source, target, _ in map(_aliased, self._unusual):
            target.copy_(source)


def is_plain(pair: Pair) -> bool:
    """Whether a foreach call gives the right answer for this pair."""
    _, source, target, is_weight = pair
    return (
        has_address(source)
        and has_address(target)
        and source.device == target.device
        and source.dtype == target.dtype
        and not (is_weight and is_narrow(target))
    )


def _spare_infinities(pair: Pair) -> Pair:
    """Copy a mask of −∞ that is kept as a frozen parameter: its average with itself is NaN."""
    name, source, target, is_weight = pair
    if is_weight and not source.requires_grad and has_address(source) and not source.is_meta:
        return Pair(name, source, target, not source.isinf().any())
    return pair


def _aliased(pair: Pair) -> Pair:
    """The pair as tensors that share its memory and are safe to write to."""
    name, source, target, is_weight = pair
    if not (has_address(source) and has_address(target)):
        return pair  # a write to the alias of a sparse tensor would not reach the original
    source, target = source.data, target.data
    if 0 in target.stride():  # an expanded tensor stores one slice, and refuses repeated writes
        once = tuple(slice(None if stride else 1) for stride in target.stride())
        source, target = source[once], target[once]
    return Pair(name, source, target, is_weight)


def _group(pairs: list[Pair]) -> list[Group]:
    """A foreach call fuses its work only if all of its tensors share a device and a dtype."""
    groups: defaultdict[object, Group] = defaultdict(lambda: ([], []))
    for _, source, target, _ in pairs:
        targets, sources = groups[target.device, target.dtype]
        targets.append(target)
        sources.append(source)
    return list(groups.values())
