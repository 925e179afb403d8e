"""The idea: note the kernels that a function calls, and from then on call just those."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rlnb._internals.dispatch import TorchDispatchMode


class Kernel(NamedTuple):
    """One call, such as `aten.addmm(bias, x, weight)`."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class Recorder(TorchDispatchMode):
    """Inside `with Recorder(note):`, PyTorch sends every kernel here in place of running it.

    It sits below autograd and vmap, so it sees the backward pass too, as plain arithmetic.
    """

    def __init__(self, note: Callable[[Kernel], None]) -> None:
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.note(Kernel(op, args, kwargs or {}, result))
        return result


def replay(steps: list[Callable[[], Any]]) -> None:
    """Each step is a kernel, bound to the memory that it reads and the memory that it writes."""
    for step in steps:
        step()
