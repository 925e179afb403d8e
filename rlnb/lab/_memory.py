"""Refusing a workload before it exhausts memory and takes the kernel with it."""

import math
from typing import Any

import psutil
import torch

from rlnb._internals.dispatch import TorchDispatchMode

# The rest is for temporaries, and for whatever else the machine is doing.
_USABLE_SHARE = 0.5
_WORTH_CHECKING = 2**20


def require_memory(needed: float) -> None:
    free = psutil.virtual_memory().available
    if needed > _USABLE_SHARE * free:
        raise MemoryError(
            f"This setting needs about {needed / 1e9:,.1f} GB, more than half of the "
            f"{free / 1e9:,.1f} GB that is free. Choose smaller values."
        )


class AllocationGuard(TorchDispatchMode):
    """Checks the size of each tensor that a factory, such as `torch.empty`, is about to make."""

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_factory = not any(isinstance(argument, torch.Tensor) for argument in args)
        if is_factory and torch.device(kwargs.get("device") or "cpu").type == "cpu":
            shape = next((argument for argument in args if isinstance(argument, list)), [])
            if all(isinstance(length, int) for length in shape):
                needed = math.prod(shape) * (kwargs.get("dtype") or torch.float32).itemsize
                if needed > _WORTH_CHECKING:
                    require_memory(needed)
        return operation(*args, **kwargs)
