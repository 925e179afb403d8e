"""Hiding the members' dimension, as `torch.vmap` does, so that a loop cannot mix members up."""

from collections.abc import Callable
from typing import Any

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
from rlnb._internals.stacking import is_hidden, unhidden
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


class HiddenMembers(TorchFunctionMode):
    """Steps in where torch refuses to work on a hidden dimension.

    A random draw is made for each member in turn. A value that is the same for all can be read.
    """

    def __init__(self, in_turn: Callable[..., Any], outside: Callable[..., Any]) -> None:
        super().__init__()
        self._in_turn, self._outside = in_turn, outside

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError as error:
            if "randomness" in str(error) and not leaves((args, kwargs), torch.Generator):
                return self._in_turn(func, *args, **(kwargs or {}))
            is_refusal = any(word in str(error) for word in ("vmap", "Batching", "storage"))
            is_refusal |= "broadcast shape" in str(error) and not is_hidden(args[0])
            if not is_refusal or isinstance(error, MembersDiffer):
                raise
        return self._outside(_with_common_values, func, args, kwargs or {})


def _with_common_values(func: Any, args: Any, kwargs: Any) -> Any:
    name = getattr(func, "__name__", str(func))

    def common(tensor: Tensor) -> Tensor:
        rows = unhidden(tensor) if is_hidden(tensor) else tensor[None]
        if not ((rows == rows[0]) | (rows.isnan() & rows[0].isnan())).all():
            raise MembersDiffer(
                f"`{name}` needs one value, but this tensor differs among the stack's members. "
                "So it is with item(), `if`, a mask, and a write into a tensor that they share."
            )
        return rows[0]

    is_in_place = name.startswith(("__i", "__set")) or (name[-1] == "_" and name[-2] != "_")
    is_in_place &= name not in ("__int__", "__index__")
    if is_in_place and is_hidden(args[0]):
        rest, named = map_leaves(Tensor, common, (args[1:], kwargs))
        for row in unhidden(args[0]):
            func(row, *rest, **named)
        return args[0]
    if name == "__getitem__" and is_hidden(args[0]):
        index = map_leaves(Tensor, common, args[1])
        return hide(torch.stack([row[index] for row in unhidden(args[0])]))
    args, kwargs = map_leaves(Tensor, common, (args, kwargs))
    return func(*args, **kwargs)
