"""What torch does with a tensor without calling a kernel: give its values to Python, for one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlnb._internals.recording import EDIT_COUNTER
from rlnb.recording.program.slots import leaves

# These copy the tensors inside a list, number by number.
_READ_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "__getitem__", "__setitem__"}
# These take sizes or positions from a tensor of integers.
_READ_SIZES = {"tensor_split", "_pad_packed_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu"}
_READ_SELF = {"__float__", "__int__", "__index__", "__complex__"}
_READ_SELF |= {"__repr__", "__format__", "tolist"}
_SHARE_SELF = {"numpy", "__array__", "__dlpack__"}
_ATTRIBUTES = {EDIT_COUNTER: "edit count", Tensor.grad: "gradient"}


class DirectReads(TorchFunctionMode):
    """Calls `note(what, tensor)` before torch reads its "values", "gradient" or "edit count", or
    hands out its "memory"."""

    def __init__(self, note: Callable[[str, Tensor], None]) -> None:
        super().__init__()
        self.note = note
        self.is_off = False  # torch takes a mode off while a function, such as `backward`, runs

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__", "__delete__"):
            if what := _ATTRIBUTES.get(func.__self__):
                self.note(what, args[0])
        elif name in _SHARE_SELF or name in _READ_SELF:
            self.note("memory" if name in _SHARE_SELF else "values", args[0])
        elif name in _READ_LISTS or name in _READ_SIZES:
            for tensor in _read_from(name, [*args, *kwargs.values()]):
                self.note("values", tensor)
        elif name == "one_hot" and _is_sized_one_hot(*(given := [*args, *kwargs.values()])):
            # torch's own reads the least and the greatest index, which differ at each call, only
            # to check them. The scatter checks them too.
            indices, classes = given
            return indices.new_zeros(*indices.shape, classes).scatter_(-1, indices[..., None], 1)
        self.is_off = True
        try:
            return func(*args, **kwargs)
        finally:
            self.is_off = False


def _read_from(name: str, given: list[Any]) -> list[Tensor]:
    if name in _READ_SIZES:
        return [each for each in given[1:] if getattr(each, "dtype", None) is torch.int64]
    if name.endswith("item__") and type(given[1]) is tuple:
        given = [*given[1], *given[2:]]
    return leaves([list(each) for each in given if isinstance(each, (list, tuple))], Tensor)


def _is_sized_one_hot(indices: Any, classes: Any = -1) -> bool:
    is_index = type(indices) is Tensor and indices.dtype is torch.int64
    return is_index and type(classes) is int and classes > 0
