"""Noticing that a method which a fast path stands in for has been replaced on its class."""

from functools import lru_cache
from types import FunctionType
from typing import Any

import torch

_LIBRARIES = ("torch.", "torchrl.", "tensordict.", "pyvers.")


@torch.compiler.assume_constant_result
def is_original(kind: type, name: str) -> bool:
    """Whether `kind`'s method is still its library's. A wrapper copies names, but not globals."""
    return _is_original(kind, getattr(kind, name, None))


@lru_cache(maxsize=1024)
def _is_original(kind: type, function: Any) -> bool:
    while True:
        function = getattr(function, "__func__", function)
        if type(function) is not FunctionType:  # a property, say, or a choice between versions
            return not callable(function) or f"{type(function).__module__}.".startswith(_LIBRARIES)
        if not f"{function.__globals__.get('__name__')}.".startswith(_LIBRARIES):
            return False
        if not hasattr(function, "__wrapped__"):
            home = function.__qualname__.rpartition(".")[0]
            is_decorator = home.endswith("<locals>")  # one of the library's, without `wraps`
            return is_decorator or any(base.__name__ == home for base in kind.__mro__)
        function = function.__wrapped__


class Methods:
    """Some methods of some library classes: for each class, their names with spaces between."""

    def __init__(self, names: dict[type, str]) -> None:
        pairs = [(kind, name) for kind in names for name in names[kind].split()]
        pairs = [pair for pair in pairs if hasattr(*pair)]  # an untried release may lack one
        self._kinds, self._names = [kind for kind, _ in pairs], [name for _, name in pairs]
        self._seen: tuple[list[Any], str | None] = [None] * len(pairs), None

    @torch.compiler.assume_constant_result
    def replaced(self) -> str | None:
        """The first that is not its library's own, as "Class.method". It is quick to ask again."""
        current = [*map(getattr, self._kinds, self._names)]
        seen, answer = self._seen
        if current != seen:
            pairs = zip(self._kinds, self._names, strict=True)
            found = (f"{k.__name__}.{name}" for k, name in pairs if not is_original(k, name))
            answer = next(found, None)
            self._seen = current, answer
        return answer
