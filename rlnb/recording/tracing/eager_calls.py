"""Calls that stay in Python: a replay makes them between two segments of kernels.

They are the `step()` of an optimizer, a scheduler or a target updater, which keep count in Python,
and a wait for a device.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torchrl.objectives.utils import SoftUpdate, TargetNetUpdater

from rlnb._internals.recording import has_step_hooks
from rlnb.recording.obstacles import is_library
from rlnb.recording.program.slots import without_repeats
from rlnb.recording.signature import is_plain

STEPPERS = (Optimizer, LRScheduler, TargetNetUpdater)


@dataclass
class EagerCall:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    grad_enabled: bool
    runs_user_code: bool = field(default=False, compare=False)

    @property
    def owner(self) -> Any:
        return self.arguments[0] if self.arguments else None

    def __call__(self) -> None:
        if self.grad_enabled == torch.is_grad_enabled():
            self.function(*self.arguments)
        else:
            with torch.set_grad_enabled(self.grad_enabled):
                self.function(*self.arguments)

    def __str__(self) -> str:
        return f"{type(self.owner).__name__}.step"

    def save(self) -> Callable[[], None]:
        """A function that puts the owner, and the weights that it moves, back as they are now."""
        containers, tensors = state_of(self.owner)
        tensors = [without_repeats(tensor.detach()) for tensor in tensors]
        contents = [container.copy() for container in containers]
        values = [tensor.clone() for tensor in tensors]

        def restore() -> None:
            for container, content in zip(containers, contents, strict=True):
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(content)
            for tensor, value in zip(tensors, values, strict=True):
                tensor.copy_(value)

        return restore


class EagerCalls:
    """Decides which calls stay in Python. One that needs no Python is quicker on the tape."""

    def __init__(self) -> None:
        # Each owner's settings when it was first seen, or None once they have changed.
        self._settings: WeakKeyDictionary[Any, list[Any] | None] = WeakKeyDictionary()
        self.scheduled = 0  # how many have changed
        self.as_one = False  # whether one change takes all off the tape: a stack's must be alike

    def starting_in(self, frame: FrameType, module: str) -> EagerCall | None:
        """The eager call that `frame` is the start of, if it is one."""
        code = frame.f_code
        if code.co_name not in ("step", "wrapper", "synchronize"):
            return None
        variables = frame.f_locals
        given = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
        if code.co_name == "synchronize":
            function: Any = frame.f_globals.get("synchronize")
            is_wait = module.startswith("torch.") and getattr(function, "__code__", None) is code
            return EagerCall(function, tuple(given), torch.is_grad_enabled()) if is_wait else None
        given += [*variables.get("args", ()), *variables.get("kwargs", ())] if not given else []
        if not given or not isinstance(given[0], STEPPERS):
            return None
        owner, method = given[0], type(given[0]).step
        if getattr(method, "__code__", None) is not code or any(x is not None for x in given[1:]):
            return None
        if type(owner) is SoftUpdate or self._is_steady(owner):
            return None
        return EagerCall(method, (owner,), torch.is_grad_enabled())

    def _is_steady(self, owner: Any) -> bool:
        """Whether its step is only kernels, whose settings nobody has changed."""
        if not is_library(type(owner).__module__):
            return False
        if isinstance(owner, Optimizer):
            groups = owner.param_groups
            settings = [v for group in groups for v in group.values() if is_plain(type(v))]
            is_fused = all(group.get("fused") and "initial_lr" not in group for group in groups)
            is_only_kernels = is_fused and not has_step_hooks(owner)
        elif isinstance(owner, SoftUpdate):  # rlnb's, which plans its kernels in Python
            settings, is_only_kernels = [owner.eps, owner.is_planned], owner.is_planned
        else:
            return False
        if self._settings.setdefault(owner, settings) not in (settings, None):
            self._settings[owner] = None
            self.scheduled += 1
        has_changed = self.scheduled if self.as_one else self._settings[owner] is None
        return is_only_kernels and not has_changed


def state_of(owner: Any) -> tuple[list[Any], list[Tensor]]:
    """The dicts and lists, and the tensors, that an eager call may change."""
    containers, tensors, waiting, seen = [], [], [owner], set()
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, nn.Module):
            waiting += [*value.parameters(), *value.buffers()]
        elif isinstance(value, TensorDictBase):
            waiting += value.values(True, True)
        elif isinstance(value, STEPPERS):
            waiting.append(vars(value))
        elif isinstance(value, (dict, list, tuple)):
            containers += [] if isinstance(value, tuple) else [value]
            waiting += value.values() if isinstance(value, dict) else value
    return containers, tensors
