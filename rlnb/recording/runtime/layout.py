"""One owner's memory for a program. A slot that is no longer needed lends to a later one."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from rlnb.recording.obstacles import Obstacle
from rlnb.recording.program.program import Program
from rlnb.recording.program.slots import Ref, Role, Slot, View

_LARGEST_SHARE = 0.25  # of the free memory, for one tape


class Layout:
    """`layout(view)` is the tensor that a replay uses, and `layout(ref)` the owner's object."""

    def __init__(self, program: Program, objects: Sequence[Any]) -> None:
        self.slots, self._objects = program.slots, objects
        lasting = {view.slot for step in program.setup for view in (*step.operands, *step.made)}
        reusable = program.having(Role.TEMPORARY) - lasting
        uses = [{view.slot for view in step.operands} | step.writes for step in program.steps]
        last_use = {slot: position for position, slots in enumerate(uses) for slot in slots}
        self._lenders: dict[int, int] = {}  # the first slot to use each piece of memory
        free: dict[Slot, list[int]] = defaultdict(list)
        for position, slots in enumerate(uses):
            for slot in sorted(slots & reusable):
                if slot not in self._lenders:
                    spare = free[self.slots[slot]]
                    self._lenders[slot] = spare.pop() if spare else slot
            for slot in sorted(slots & reusable):
                if last_use[slot] == position:
                    free[self.slots[slot]].append(self._lenders[slot])
        used = {self._lenders.get(slot, slot) for slot in (*last_use, *lasting)}
        own = [self.slots[slot] for slot in used - program.having(Role.STATE)]
        self.nbytes = sum(slot.nbytes for slot in own)
        for device in {slot.device for slot in own}:
            _require_room(device, sum(slot.nbytes for slot in own if slot.device == device))
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._tensors: dict[View, Tensor] = {}

    def __call__(self, leaf: View | Ref) -> Any:
        if isinstance(leaf, Ref):
            return self._objects[leaf.number]
        if leaf not in self._tensors:
            self._tensors[leaf] = leaf.on(self.storage_of(leaf.slot))
        return self._tensors[leaf]

    def storage_of(self, number: int) -> torch.UntypedStorage:
        number = self._lenders.get(number, number)
        if number not in self._storages:
            slot = self.slots[number]
            self._storages[number] = self(slot.source) if slot.role is Role.STATE else _new(slot)
        return self._storages[number]


def _new(slot: Slot) -> torch.UntypedStorage:
    memory = torch.empty(slot.nbytes, dtype=torch.uint8, device=slot.device)
    if slot.source:
        memory.copy_(torch.from_numpy(np.frombuffer(bytearray(slot.source), np.uint8)))
    return memory.untyped_storage()


def free_bytes(device: torch.device) -> int:
    is_cuda = device.type == "cuda"
    return torch.cuda.mem_get_info(device)[0] if is_cuda else psutil.virtual_memory().available


def _require_room(device: torch.device, nbytes: int) -> None:
    if nbytes > _LARGEST_SHARE * free_bytes(device):
        raise Obstacle(
            f"Its tape would hold {nbytes / 1e6:,.0f} MB, over a quarter of the free memory.",
            "Leave it uncaptured: work of that size has little overhead to remove.",
        )
