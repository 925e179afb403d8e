"""Work that does not pass through a kernel: values that Python reads directly, and C functions."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rlnb._internals.recording import EDIT_COUNTER
from rlnb.recording.obstacles import Unrecordable
from rlnb.recording.program.slots import leaves
from rlnb.recording.tape import Kernel, Recorder

# These copy the tensors inside a list, number by number, out of the recorder's sight.
_READ_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor", "__getitem__", "__setitem__"}
# These take sizes or positions from a tensor of integers.
_READ_SIZES = {"tensor_split", "_pad_packed_sequence", "lstm", "gru", "rnn_tanh", "rnn_relu"}
_READ_SELF = {"__float__", "__int__", "__index__", "__complex__", "__repr__", "__format__"}


class DirectReads(TorchFunctionMode):
    """Reports the tensors whose values torch is about to read without calling a kernel."""

    def __init__(
        self, note: Callable[[Tensor], None], note_edits: Callable[[Tensor], None]
    ) -> None:
        super().__init__()
        self.note, self.note_edits = note, note_edits

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = getattr(func, "__name__", ""), [*args, *(kwargs or {}).values()]
        if name == "one_hot" and _is_sized_one_hot(*given):
            # torch's own reads the least and the greatest index, which differ at each call, only
            # to check them. The scatter checks them too.
            return (
                given[0].new_zeros(*given[0].shape, given[1]).scatter_(-1, given[0][..., None], 1)
            )
        read: list[Any] = []
        if name in _READ_LISTS:
            is_index = name.endswith("item__") and type(args[1]) is tuple
            given = [*args[1], *args[2:]] if is_index else given
            read = list(leaves([each for each in given if isinstance(each, (list, tuple))]))
        elif name in _READ_SIZES:
            read = [each for each in given[1:] if getattr(each, "dtype", None) is torch.int64]
        elif name == "__get__" and func.__self__ is EDIT_COUNTER:
            self.note_edits(args[0])
        elif name in _READ_SELF:
            read = given[:1]
        for each in read:
            if isinstance(each, Tensor):
                self.note(each)
        return func(*args, **(kwargs or {}))


class WaryRecorder(Recorder):
    """Reports a kernel that raises. The function may catch that, on this batch and not the next."""

    def __init__(self, note: Callable[[Kernel], None], refuse: Callable[[Any], None]) -> None:
        super().__init__(note)
        self.refuse = refuse

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return super().__torch_dispatch__(op, types, args, kwargs)
        except Exception:
            if not op.is_view:  # which fails by the shapes alone
                self.refuse(Unrecordable(f"It catches an error of {op}.", "Avoid the error."))
            raise


def _is_sized_one_hot(indices: Any, classes: Any = -1) -> bool:
    is_index = type(indices) is Tensor and indices.dtype is torch.int64
    return is_index and type(classes) is int and classes > 0


# Modules written in C whose functions do nothing but compute, or change objects that are guarded.
_HARMLESS = {
    *("builtins", "math", "cmath", "itertools", "collections", "functools", "operator", "re"),
    *("abc", "bisect", "contextvars", "heapq", "sre", "string", "struct", "types", "typing"),
    *("imp", "sys", "thread", "warnings", "weakref", "json", "numpy", "tensordict", "torch"),
}
_NOT_HARMLESS = {
    "print",
    "input",
    "open",
    "breakpoint",
    "start_new_thread",
    "start_joinable_thread",
}
_ON_TENSORS = {"data_ptr", "untyped_storage", "apply_", "map_", "map2_"}


def check_c_call(function: Any, by_library: bool) -> None:
    """Refuse a call whose effect, or whose result, a replay would lose: a clock, a file, a seed."""
    name, owner = function.__name__, function.__self__
    if isinstance(owner, Tensor):
        is_harmless = name not in _ON_TENSORS or (by_library and not name.endswith("_"))
    elif isinstance(owner, torch.Generator):
        is_harmless = name == "initial_seed"
    else:
        home = _home_of(function).partition(".")[0].lstrip("_")
        is_harmless = (home in _HARMLESS and name not in _NOT_HARMLESS) or name == "fspath"
        is_harmless |= home == "multiprocessing" and getattr(owner, "maxvalue", 0) == 1  # a lock
    if not is_harmless:
        raise left_out(function.__qualname__)


def left_out(name: str) -> Unrecordable:
    cause = f"It calls `{name}`, which a replay would leave out."
    return Unrecordable(cause, "Move that call out of the function.")


def _home_of(function: Any) -> str:
    owner = function.__self__
    if owner is None or isinstance(owner, ModuleType):
        return function.__module__ or getattr(owner, "__name__", "builtins")
    # The class that defines it: `append` is as harmless on the user's subclass as on a list.
    bases = (*getattr(owner, "__mro__", ()), *type(owner).__mro__)
    return next((b.__module__ for b in reversed(bases) if function.__name__ in vars(b)), "builtins")
