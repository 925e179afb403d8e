"""Walks over the objects that a loop or a member holds, by the garbage collector's references."""

import gc
import sys
import weakref
from collections.abc import Iterable, Iterator
from logging import Logger
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer
from torchrl.collectors import BaseCollector
from torchrl.data import ReplayBuffer

from rlnb.recording import Captured
from rlnb.recording.obstacles import is_library
from rlnb.recording.signature import is_plain

_MOST_FOR_A_LOOP = 2000
_PARTS = (nn.Module, Optimizer, BaseCollector, ReplayBuffer)


def walk(
    roots: Iterable[Any], follows_code: bool = False, skipped: tuple[type, ...] = ()
) -> Iterator[Any]:
    """The roots and all that they hold. It does not look inside objects of the `skipped` kinds."""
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
            if follows_code and _is_users(value.__globals__.get("__name__")):
                names = _names_in(value.__code__)
                is_open = not names.isdisjoint(("globals", "eval", "exec", "modules"))
                waiting += [v for k, v in value.__globals__.items() if is_open or k in names]
        elif issubclass(kind, (type, ModuleType)):
            module = value.__module__ if isinstance(value, type) else value.__name__
            if follows_code and _is_users(module):
                waiting += [v for k, v in vars(value).items() if k[:2] != "__" or callable(v)]
                waiting += getattr(value, "__bases__", ())
        elif issubclass(kind, weakref.ref):
            waiting.append(value())
        elif not issubclass(kind, (Tensor, Logger, *skipped)):
            waiting += gc.get_referents(value)[::-1]


def _is_users(module: Any) -> bool:
    """An installed package is taken to keep no member among its globals."""
    file = getattr(sys.modules.get(str(module)), "__file__", None)
    return not is_library(str(module)) and "-packages" not in str(file)


def _names_in(code: CodeType) -> set[str]:
    inner = (each for each in code.co_consts if type(each) is CodeType)
    return set(code.co_names).union(*map(_names_in, inner))


def reachable_from(roots: Iterable[Any]) -> set[int] | None:
    """The ids of all that code can reach by its variables. None if a member may be among that."""
    found = set()
    for value in walk(roots, follows_code=True):
        found.add(id(value))
        if len(found) > _MOST_FOR_A_LOOP or issubclass(type(value), _PARTS):
            return None
    return found


def held_by_member(parts: Any) -> list[Any]:
    """The tensors, collectors, buffers, optimizers and captured functions in a member's parts."""
    kinds = (Tensor, BaseCollector, ReplayBuffer, Optimizer, Captured)
    found = (each for each in walk([parts]) if issubclass(type(each), kinds))
    return [each for each in found if not isinstance(each, TensorDictBase)]
