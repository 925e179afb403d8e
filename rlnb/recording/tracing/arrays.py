"""NumPy's memory, which kernels and NumPy can each change behind the other's back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlnb.recording.obstacles import Line, Obstacle
from rlnb.recording.program.handover import Handover
from rlnb.recording.signature import Arguments
from rlnb.recording.tracing.kernels import KernelLog


class Arrays:
    """An array among the arguments is an input like a tensor, if only torch looks at its values.

    So whenever one is put on Python's stack, the next to take it must be torch or a traced
    function. If not, NumPy may have read it, and a replay checks that it holds what it did.
    """

    def __init__(self, arguments: Arguments, log: KernelLog) -> None:
        self._log, self._given = log, {id(array): tensor for array, tensor in arguments.arrays}
        self._loose: dict[int, Line | None] = dict.fromkeys(self._given)  # taken by nobody yet
        self._read: dict[int, Line | None] = {}
        self._shared: list[tuple[Tensor, Tensor, Line | None]] = []  # each with a copy
        self._borrowed: dict[int, Tensor] = {}  # tensors on NumPy's memory, by slot

    def escapes(self, array: np.ndarray, is_whole: bool, line: Line | None) -> None:
        if id(array) in self._given:
            is_read = id(array) in self._loose or not is_whole
            (self._read if is_read else self._loose)[id(array)] = line

    def passes(self, values: Any) -> None:
        """`values` go to a traced function, or come back from one."""
        for array, _ in Arguments(tuple(values), {}).arrays if self._loose else ():
            self._loose.pop(id(array), None)

    def is_an_input(self, tensor: Tensor, line: Line | None) -> bool:
        """Look at a tensor that torch has just made from Python's data."""
        for key, given in self._given.items():
            if _position(tensor) == _position(given):
                self._loose.pop(key, None)
                self._log.place(tensor, slot := self._log.view_of(given).slot)
                self._borrowed[slot] = given
                return True
        if not tensor.untyped_storage().resizable():
            self._borrowed[self._log.view_of(tensor, is_new=True).slot] = tensor
            self.shares(tensor, line)
        return False

    def shares(self, tensor: Tensor, line: Line | None) -> None:
        self._shared.append((tensor, tensor.detach().clone(), line))

    def read_by_numpy(self) -> list[tuple[Tensor, Line | None]]:
        return [(self._given[key], line) for key, line in (self._loose | self._read).items()]

    def check(self, steps: list[Any], old: list[Any]) -> None:
        """Refuse a write to shared memory, also one that happened to change nothing this time."""
        cause = "It changes memory that a tensor shares with a NumPy array."
        cure = "Do that work with tensors alone."
        for tensor, copy, line in self._shared:
            if not torch.allclose(tensor, copy, rtol=0, atol=0, equal_nan=True):
                raise Obstacle(cause, cure, line)
        arrays = [each for each in old if isinstance(each, np.ndarray)]
        for step in steps if self._borrowed else ():
            if isinstance(step, Handover):
                handed = [self._borrowed[n].numpy() for n in step.reads & self._borrowed.keys()]
                if any(np.may_share_memory(a, b) for a in handed for b in arrays):
                    cause = "It returns or stores a tensor that shares memory with a NumPy array."
                    raise Obstacle(cause, "Clone it.")
            elif any(view.slot in self._borrowed for view in step.edited):
                raise Obstacle(cause, cure, step.line)

    @property
    def shared(self) -> list[tuple[Tensor, Line | None]]:
        """The tensors whose memory NumPy was given."""
        borrowed = set(map(id, self._borrowed.values()))
        return [(tensor, line) for tensor, _, line in self._shared if id(tensor) not in borrowed]


def _position(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
