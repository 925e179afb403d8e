"""One object that all members use. If they change it, each finds it as another left it."""

import gc
import pickle
import random
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase

from rlnb._internals.stacking import is_hidden
from rlnb._internals.tensors import edit_count
from rlnb.recording import Captured
from rlnb.recording.guards.kinds import same
from rlnb.stacking.containers import has_fields
from rlnb.stacking.hiding import MembersDiffer, StandIn
from rlnb.stacking.reaching import walk

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# These bound the time that a call spends on looking for changes.
_MOST_OBJECTS, _MOST_BYTES, _MOST_KEPT = 200, 100_000, 16
_MOST_FOR_A_BUILD = 2000
CARRIERS = "Hand over the tensor itself, or a tuple, a list, a dict, a dataclass or a TensorDict."
Place = tuple[Any, Any, Any]  # an owner, a key, and the value there


def _inside(value: Any) -> Iterator[Any]:
    """`value`, and the first of the objects that it holds."""
    return islice(walk([value], skipped=(StandIn, Captured)), _MOST_OBJECTS)


def holds_hidden(value: Any) -> bool:
    return any(type(each) is Tensor and is_hidden(each) for each in _inside(value))


def is_common_record(value: Any) -> bool:
    """Such as a configuration. It is not copied, so a member that stores it sees later edits."""
    if not has_fields(type(value)) or holds_hidden(value):
        return False
    return not any(issubclass(type(each), StandIn) for each in _inside(value))


def _state_of(value: Any) -> tuple[Any, ...]:
    """Two of these are the `same` unless `value` has changed."""
    state: list[Any] = []
    for each in _inside(value):
        kind = type(each)
        if issubclass(kind, Tensor):
            state.append(edit_count(each))
        elif kind is np.ndarray:
            state.append(each.nbytes > _MOST_BYTES or each.tobytes())
        elif kind is torch.Generator:
            state.append(each.get_state().numpy().tobytes())
        elif kind in _GENERATORS:
            state.append(pickle.dumps(each))
        elif not issubclass(kind, (type, StandIn, Captured)):
            state += gc.get_referents(each)
    return tuple(state)


class Lender:
    """Watches the loop's own objects while the members use them, in that call and in later ones."""

    def __init__(self) -> None:
        self._kept: deque[Any] = deque(maxlen=_MOST_KEPT)

    def watching(
        self, lent: list[Any], calls: list[Callable[[], Any]], make: Callable[..., list[Any]]
    ) -> list[Any]:
        """`make(calls)`, in which each member is given the objects in `lent`."""
        if not (lent or self._kept):
            return make(calls)
        _check_can_lend(lent)
        watched, states = [*lent, *self._kept], list[Any]()

        def first() -> Any:  # The first member may fill a cache. The others must change nothing.
            result = calls[0]()
            states.extend(map(_state_of, watched))
            return result

        holders = list(map(sys.getrefcount, lent))
        results = make([first, *calls[1:]])
        for at, state in enumerate(states):
            if not same(state, _state_of(watched[at])):
                self._kept.clear()
                raise MembersDiffer(
                    f"Each member changes the loop's {type(watched[at]).__name__}, or what it "
                    "holds, so each would find it as another left it.",
                    "Make that one in build, or have the call return a new one.",
                )
        for at, count in enumerate(map(sys.getrefcount, lent)):
            if count > holders[at]:  # a member has stored it
                self._kept.append(lent[at])
        return results


def _check_can_lend(lent: list[Any]) -> None:
    for value in lent:
        given = f"The members are given one {type(value).__name__}"
        if isinstance(value, Iterator):
            raise MembersDiffer(
                f"{given}, which the first would use up.", "Pass a list, or make it in build."
            )
        if holds_hidden(value):
            raise MembersDiffer(f"{given}, which holds a tensor that differs among them.", CARRIERS)


def check_apart(held: Sequence[Sequence[Any]]) -> None:
    """`held` has, for each member, what it holds. A member must train and step only its own."""
    owners = Counter[int]()
    for own in held:
        collectors = [each for each in own if isinstance(each, BaseCollector)]
        envs = walk(getattr(each, "env", None) for each in collectors)
        optimizers = [each for each in own if isinstance(each, Optimizer)]
        groups = [group for each in optimizers for group in each.param_groups]
        changing = [each for each in envs if isinstance(each, EnvBase) or is_simulator(each)]
        changing += [weight for group in groups for weight in group["params"]]
        owners.update(set(map(id, changing)))
        for shared in (each for each in changing if owners[id(each)] > 1):
            raise MembersDiffer(
                f"The members share a {type(shared).__name__}, so each would find it as another "
                "left it.",
                "Make every env and every network inside build.",
            )


def is_simulator(value: Any) -> bool:
    return hasattr(type(value), "unwrapped")  # as Gymnasium's envs have


def buffers_in_common(held: Sequence[Sequence[Any]]) -> list[ReplayBuffer]:
    """Members may share a dataset, as long as nobody writes to it."""
    buffers = [each for own in held for each in own if isinstance(each, ReplayBuffer)]
    owners = Counter(map(id, buffers))
    return list({id(each): each for each in buffers if owners[id(each)] > 1}.values())


def _variables_of(owner: Any) -> Mapping[Any, Any]:
    kind = type(owner)
    if kind is FunctionType:
        return {k: v for k, v in owner.__globals__.items() if k in owner.__code__.co_names}
    if kind is CellType:
        return dict.fromkeys(["an outer variable"], *gc.get_referents(owner))
    if kind is dict:
        return owner
    return vars(owner) if kind.__dictoffset__ else {}


def places_of(build: Any, settings: dict[str, Any]) -> list[Place]:
    """The globals, attributes and items that `build` can reach, and that hold a grid's value."""
    values = [value for name, value in settings.items() if name != "seed"]
    owners = islice(walk([build], follows_code=True), _MOST_FOR_A_BUILD if values else 0)
    return [
        (owner, key, entry)
        for owner in owners
        for key, entry in _variables_of(owner).items()
        if any(same(entry, value) for value in values)
    ]


def check_not_overwritten(places: list[Place]) -> None:
    """`places` are where a member's settings lay just after it was built."""
    for owner, key, value in places:
        if not same(value, _variables_of(owner).get(key)):
            raise MembersDiffer(
                f"build stores a setting outside the member ({key}), so all members would read "
                "the last one's value.",
                "Keep it in a local variable, or copy the configuration inside build.",
            )
