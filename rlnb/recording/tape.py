"""The idea: note the kernels that a function calls, and from then on call just those."""

from collections.abc import Callable
from typing import Any

from rlnb._internals.dispatch import DispatchMode


class KernelTracer(DispatchMode):
    """Inside `with KernelTracer(note):`, PyTorch sends every kernel here in place of running it.

    It sits below autograd and vmap, so it sees the backward pass too, as plain arithmetic.
    """

    def __init__(self, note: Callable[..., None]) -> None:
        super().__init__()
        self.note = note

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self.note(op, args, kwargs or {}, result)  # such as aten.addmm, (bias, x, weight), {}, y
        return result


def replay(steps: list[Callable[[], Any]]) -> None:
    """Each step is a kernel, bound to the memory that it reads and the memory that it writes."""
    for step in steps:
        step()
