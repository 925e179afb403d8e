"""Memory for a tape. A block that is no longer needed gives its memory to a later one."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import psutil
import torch
from torch import Tensor

from rlnb.recording.obstacles import Unrecordable
from rlnb.recording.program.slots import Block, View

_LARGEST_SHARE = 0.25  # of the free memory, for one tape


class Layout:
    """`tensor_of(view)` is the tensor that a replay uses in place of a recorded one."""

    def __init__(
        self, program: Sequence[Any], lasting: set[Block], placed: dict[Block, Any]
    ) -> None:
        """`lasting` blocks keep their values between replays; `placed` ones have a storage."""
        lasting = lasting | placed.keys()
        uses = [{view.block for view in step.operands} | step.writes for step in program]
        last_use = {block: position for position, blocks in enumerate(uses) for block in blocks}
        self._owners: dict[Block, Block] = {}  # the first block to use each piece of memory
        free: dict[Any, list[Block]] = defaultdict(list)
        for position, blocks in enumerate(uses):
            reusable = [b for b in blocks if b.is_temporary and b not in lasting]
            for block in reusable:
                if block not in self._owners:
                    spare = free[block.device, block.nbytes]
                    self._owners[block] = spare.pop() if spare else block
            for block in reusable:
                if last_use[block] == position:
                    free[block.device, block.nbytes].append(self._owners[block])
        owners = {self._owners.get(b, b) for b in (*last_use, *lasting) if b.storage is None}
        self.nbytes = sum(block.nbytes for block in owners)
        for device in {block.device for block in owners}:
            _require_room(device, sum(block.nbytes for block in owners if block.device == device))
        self._storages: dict[Block, torch.UntypedStorage] = dict(placed)
        self._tensors: dict[View, Tensor] = {}

    def tensor_of(self, view: View) -> Tensor:
        if view not in self._tensors:
            with torch.inference_mode():  # autograd keeps no record of such a tensor
                self._tensors[view] = view.on(self.storage_of(view.block))
        return self._tensors[view]

    def storage_of(self, block: Block) -> torch.UntypedStorage:
        if block.storage is not None:
            return block.storage
        owner = self._owners.get(block, block)
        if owner not in self._storages:
            memory = torch.empty(owner.nbytes, dtype=torch.uint8, device=owner.device)
            self._storages[owner] = memory.untyped_storage()
        return self._storages[owner]


def _require_room(device: torch.device, nbytes: int) -> None:
    is_cuda = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if is_cuda else psutil.virtual_memory().available
    if nbytes > _LARGEST_SHARE * free:
        raise Unrecordable(
            f"Its tape would hold {nbytes / 1e6:,.0f} MB, over a quarter of the free memory.",
            "Leave it uncaptured: work of that size has little overhead to remove.",
        )
