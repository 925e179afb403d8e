"""Walks over the objects that a loop or a member holds, by the garbage collector's references."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer

from rlnb.recording.guards.reach import is_library_class
from rlnb.recording.obstacles import is_library
from rlnb.recording.signature import is_plain

_MOST_FOR_A_LOOP = 2000
_PARTS = (nn.Module, Optimizer, BaseCollector, ReplayBuffer)


def _walk(roots: Iterable[Any], follows_code: bool) -> Iterator[Any]:
    waiting, seen = list(roots)[::-1], set()
    while waiting:
        value = waiting.pop()
        kind = type(value)
        if is_plain(kind) or id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if kind is FunctionType:
            waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__]
            if follows_code and not is_library(str(value.__globals__.get("__name__"))):
                names = _names_in(value.__code__)
                is_open = not names.isdisjoint(("globals", "eval", "exec", "modules"))
                waiting += [v for k, v in value.__globals__.items() if is_open or k in names]
        elif issubclass(kind, (type, ModuleType)):
            is_users = not (
                is_library_class(value) if isinstance(value, type) else is_library(value.__name__)
            )
            if follows_code and is_users:
                waiting += [v for k, v in vars(value).items() if k[:2] != "__" or callable(v)]
                waiting += getattr(value, "__bases__", ())
        elif not issubclass(kind, Tensor):
            waiting += gc.get_referents(value)[::-1]
            with suppress(TypeError):  # a weak reference
                waiting += [value()] if kind.__name__ == "ReferenceType" else []


def _names_in(code: CodeType) -> set[str]:
    inner = (each for each in code.co_consts if type(each) is CodeType)
    return set(code.co_names).union(*map(_names_in, inner))


def reachable_from(roots: Iterable[Any]) -> set[int] | None:
    """The ids of all that code can reach by its variables. None if a member may be among that."""
    found = set()
    for value in _walk(roots, follows_code=True):
        found.add(id(value))
        if len(found) > _MOST_FOR_A_LOOP or issubclass(type(value), _PARTS):
            return None
    return found


def held_by_member(parts: Any) -> list[Any]:
    """The tensors, collectors and buffers among a member's parts, in a fixed order."""
    kinds = (Tensor, BaseCollector, ReplayBuffer)
    found = (each for each in _walk([parts], follows_code=False) if issubclass(type(each), kinds))
    return [each for each in found if not isinstance(each, TensorDictBase)]
