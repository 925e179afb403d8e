"""Hiding the members' dimension, as `torch.vmap` does, so that a loop cannot mix members up."""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlnb._internals.batching import hide_at_this_level as hide
from rlnb._internals.containers import (
    batch_size_of,
    device_of,
    entries_of,
    names_of,
    new_tensordict,
)
from rlnb._internals.stacking import is_hidden, owns_its_memory, swap_contents, unhidden
from rlnb.recording.program.slots import leaves, map_leaves

_CURE = (
    "Keep it a tensor: choose with torch.where, and return or yield it to read it outside the "
    "loop. Or move those lines into a function that build returns, which each member runs in turn."
)


class MembersDiffer(RuntimeError):
    """A stack's loop needs one value, and its members have different ones."""

    def __init__(self, what: str, cure: str = _CURE) -> None:
        super().__init__(what, cure)

    def __str__(self) -> str:
        return " ".join(self.args)


class StandIn:
    """The base of what a loop gets in place of a part, for the modules that `Each` builds on."""

    __slots__ = ()


def shown(tensor: Tensor, size: int) -> Tensor:
    """A tensor of the loop's, with a first dimension of `size` members."""
    return unhidden(tensor) if is_hidden(tensor) else tensor.expand(size, *tensor.shape)


def hidden_data(data: Any) -> Any:
    """A tensor or a TensorDict, with its first dimension hidden."""
    if type(data) is not TensorDict:
        return hide(data)
    entries = {key: hidden_data(value) for key, value in entries_of(data).items()}
    names = names_of(data)
    return new_tensordict(entries, batch_size_of(data)[1:], device_of(data), names and names[1:])


def shown_data(data: Any, size: int) -> Any:
    """The reverse of `hidden_data`."""
    if isinstance(data, Tensor):
        return shown(data, size)
    if type(data) is not TensorDict:
        return torch.stack([data] * size)  # strings and the like
    entries = {key: shown_data(value, size) for key, value in entries_of(data).items()}
    names, batch_size = names_of(data), torch.Size([size, *batch_size_of(data)])
    return new_tensordict(entries, batch_size, device_of(data), names and [None, *names])


_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray}
_FACTORIES = {torch.zeros, torch.ones, torch.empty, torch.full, torch.tensor}
_FACTORIES |= {torch.zeros_like, torch.ones_like, torch.empty_like, torch.full_like}
_SPECIAL = _FROM_DATA | _FACTORIES
_SUBSTITUTES = {Tensor.data.__get__: Tensor.detach, Tensor.__deepcopy__: Tensor.clone}  # type: ignore[attr-defined]


class HiddenMembers(TorchFunctionMode):
    """Steps in where torch refuses to work on a hidden dimension.

    A random draw is made for each member in turn. A value that is the same for all can be read. A
    tensor that the loop made gets a row for each member when they first write into it.

    Attributes:
        made: The loop's new tensors, by their ids, as long as no member has been given them.
    """

    def __init__(self, size: int, in_turn: Callable[..., Any], outside: Callable[..., Any]) -> None:
        super().__init__()
        self._size, self._in_turn, self._outside = size, in_turn, outside
        self.made: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return self._make(func, args, kwargs) if func in _SPECIAL else func(*args, **kwargs)
        except RuntimeError as error:
            text = str(error)
            is_shared = bool(args) and isinstance(args[0], Tensor) and not is_hidden(args[0])
            is_draw = "randomness" in text and not leaves((args, kwargs), torch.Generator)
            is_refusal = any(word in text for word in ("vmap", "Batching", "storage"))
            is_refusal |= is_shared and "broadcast shape" in text
            if not (is_draw or is_refusal) or isinstance(error, MembersDiffer):
                raise
        if func in _SUBSTITUTES:
            return _SUBSTITUTES[func](args[0])
        if is_shared and _is_in_place(func) and self._outside(self._widen, args[0]):
            return self.__torch_function__(func, types, args, kwargs)
        if is_draw:
            return self._in_turn(func, *args, **kwargs)
        return self._outside(_with_common_values, func, args, kwargs)

    def _make(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func in _FROM_DATA and args and not isinstance(args[0], Tensor):
            # Torch would read each item as a number.
            items = leaves(args[0], (StandIn, Tensor))
            if any(isinstance(each, StandIn) or is_hidden(each) for each in items):
                return self._in_turn(func, *args, **kwargs)
        result = func(*args, **kwargs)
        if func in _FACTORIES and type(result) is Tensor:
            self.made[id(result)] = result
        return result

    def _widen(self, tensor: Tensor) -> bool:
        """Make it a hidden tensor, if whatever uses its memory would follow. Say whether it is."""
        is_free = id(tensor) in self.made and not tensor.requires_grad and owns_its_memory(tensor)
        if is_free:
            swap_contents(tensor, hide(torch.stack([tensor] * self._size)))
        return is_free


def _is_in_place(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    is_operator = name.startswith(("__i", "__set")) and name not in ("__int__", "__index__")
    return is_operator or (name.endswith("_") and not name.endswith("__"))


def _with_common_values(func: Any, args: Any, kwargs: Any) -> Any:
    name = getattr(func, "__name__", str(func))

    def common(tensor: Tensor) -> Tensor:
        rows = unhidden(tensor) if is_hidden(tensor) else tensor[None]
        if not ((rows == rows[0]) | (rows.isnan() & rows[0].isnan())).all():
            raise MembersDiffer(
                f"`{name}` needs one value, but this tensor differs among the stack's members. "
                "The same goes for item(), `if`, a mask, and a write into a shared tensor."
            )
        return rows[0]

    if _is_in_place(func) and isinstance(args[0], Tensor) and is_hidden(args[0]):
        rest, named = map_leaves(Tensor, common, (args[1:], kwargs))
        for row in unhidden(args[0]):
            func(row, *rest, **named)
        return args[0]
    if name == "__getitem__" and is_hidden(args[0]):
        index = map_leaves(Tensor, common, args[1])
        return hide(torch.stack([row[index] for row in unhidden(args[0])]))
    args, kwargs = map_leaves(Tensor, common, (args, kwargs))
    return func(*args, **kwargs)
