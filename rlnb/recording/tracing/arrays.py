"""NumPy's memory, which kernels and NumPy can each change behind the other's back."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlnb.recording.guards.reach import Reach
from rlnb.recording.obstacles import Line, Obstacle
from rlnb.recording.program.handover import Handover
from rlnb.recording.program.slots import Role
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
        lines = (self._loose | self._read).items()
        return [(self._given[key], line and line._replace(callee="NumPy")) for key, line in lines]

    def check(self, steps: list[Any], reach: Reach) -> None:
        """Refuse a write to shared memory, also one that happened to change nothing this time."""
        cause = "It changes memory that a tensor shares with a NumPy array."
        cure = "Do that work with tensors alone."
        for tensor, copy, line in self._shared:
            if not torch.allclose(tensor, copy, rtol=0, atol=0, equal_nan=True):
                raise Obstacle(cause, cure, line)
        arrays = [each for each, _ in reach.old.values() if isinstance(each, np.ndarray)]
        starts = [each.ctypes.data for each in arrays if (id(each), "") in reach.probes]
        in_numpy = self._borrowed.keys() | self._weights_at(starts)
        for step in steps if in_numpy else ():
            if isinstance(step, Handover):
                handed = [self._borrowed[n].numpy() for n in step.reads & self._borrowed.keys()]
                if any(np.may_share_memory(a, b) for a in handed for b in arrays):
                    cause = "It returns or stores a tensor that shares memory with a NumPy array."
                    raise Obstacle(cause, "Clone it.")
            elif any(view.slot in in_numpy for view in step.edited):
                raise Obstacle(cause, cure, step.line)

    def _weights_at(self, addresses: list[int]) -> Iterator[int]:
        """The slots that are older than the call, and hold any of these addresses."""
        for number, slot in enumerate(self._log.slots if addresses else ()):
            if slot.role is Role.STATE:
                start = self._log.objects[slot.source.number].data_ptr()
                if any(0 <= address - start < slot.nbytes for address in addresses):
                    yield number

    @property
    def shared(self) -> list[tuple[Tensor, Line | None]]:
        """The tensors whose memory NumPy was given."""
        borrowed = set(map(id, self._borrowed.values()))
        return [(tensor, line) for tensor, _, line in self._shared if id(tensor) not in borrowed]


def _position(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
