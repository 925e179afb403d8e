"""What the loop is asked to do, and how far it has come."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

Callback = Callable[[EnvBase, TensorDictBase], Any]
NewIds = Callable[[int, Any], torch.Tensor]  # (how many, on which device) -> unused ids

NO_LOCK: AbstractContextManager[Any] = nullcontext()


@dataclass
class Job:
    """The steps of one batch or one rollout."""

    steps: int
    later: float = 0  # how many more will follow in other jobs
    # With "full", finished episodes are replaced. Otherwise it stops when any, or all, have ended.
    until: Literal["full", "any", "all"] = "full"
    stands_alone: bool = False  # if so, it starts from a reset, and no step follows its last
    at_random: bool = False
    new_ids: NewIds | None = None
    lock: AbstractContextManager[Any] = NO_LOCK  # held while the policy runs
    callback: Callback | None = None  # called between two steps
    device: torch.device | None = None  # where each row is moved
    dense: bool = False  # whether rows that differ in keys or shapes are an error
    taken: int = 0

    @property
    def resets(self) -> bool:
        return self.until == "full"

    @property
    def resets_now(self) -> bool:
        return self.until == "full" and (self.taken < self.steps or not self.stands_alone)

    @property
    def needs_each_row(self) -> bool:
        return self.callback is not None or self.device is not None or self.until == "all"
