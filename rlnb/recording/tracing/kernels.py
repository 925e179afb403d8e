"""Writing down kernels in terms of slots. The log holds no tensor that the call made."""

from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from rlnb._internals.recording import generator_id, is_ordinary, storage_id
from rlnb.recording.obstacles import Obstacle
from rlnb.recording.program.kernel import Kernel
from rlnb.recording.program.slots import Ref, Role, Slot, View, leaves, map_leaves
from rlnb.recording.signature import is_plain


class KernelLog:
    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.objects: list[Any] = []  # what each Ref stands for
        self.slot_of: dict[int, int] = {}  # by the id of a storage
        self._refs: dict[int, Ref] = {}
        self._reserved: list[StorageWeakRef] = []  # or a freed storage's id could come again

    def ref(self, value: Any) -> Ref:
        key = generator_id(value) if isinstance(value, torch.Generator) else id(value)
        if key not in self._refs:
            self._refs[key] = Ref(len(self.objects))
            self.objects.append(value)
        return self._refs[key]

    def add(self, slot: Slot) -> int:
        self.slots.append(slot)
        return len(self.slots) - 1

    def place(self, tensor: Tensor, slot: int) -> None:
        """Say that the memory of `tensor` is that of `slot`."""
        self.slot_of[storage_id(tensor)] = slot
        self._reserved.append(StorageWeakRef(tensor.untyped_storage()))

    def view_of(self, tensor: Tensor, is_new: bool = False) -> View:
        """`is_new` says that memory which has not been seen yet was allocated just now."""
        if not is_ordinary(tensor):
            raise Obstacle(
                "It uses a tensor that is sparse, conjugated, without values or of a subclass.",
                "Use plain dense tensors, or leave that work outside the function.",
            )
        if (key := storage_id(tensor)) not in self.slot_of:
            slot, storage = Slot(Role.TEMPORARY, tensor.device), tensor.untyped_storage()
            if not is_new:
                slot = Slot(Role.STATE, tensor.device, storage.nbytes(), self.ref(storage))
            self.place(tensor, self.add(slot))
        shape, offset = tuple(tensor.shape), int(tensor.storage_offset())
        return View(self.slot_of[key], tensor.dtype, shape, tensor.stride(), offset)

    def constant(self, tensor: Tensor) -> View:
        """A view of a copy of `tensor`, as it is now."""
        copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        data = copy.as_strided([copy.numel()], [1]).view(torch.uint8).numpy().tobytes()
        slot = self.add(Slot(Role.CONSTANT, tensor.device, len(data), data))
        return View(slot, copy.dtype, tuple(copy.shape), copy.stride(), 0)

    def kernel(self, op: Any, args: Any, kwargs: Any, result: Any) -> Kernel | None:
        """None for one that does no work."""
        pair = (args[0], result) if op.is_view and type(result) is Tensor else ()
        if pair and all(map(is_ordinary, pair)) and storage_id(result) == storage_id(args[0]):
            return None
        args, kwargs = map_leaves((Tensor, torch.Generator), self._described, (args, kwargs))
        result = map_leaves(Tensor, lambda tensor: self.view_of(tensor, is_new=True), result)
        kernel = Kernel(op, args, kwargs, result, torch.is_grad_enabled())
        if not kernel.does_work:
            return None
        for leaf in leaves((args, kwargs, result)):
            if not (type(leaf) in (View, Ref) or is_plain(type(leaf))):
                cause = f"It gives {op} a {type(leaf).__name__}, which a tape cannot hold."
                raise Obstacle(cause, "Move that call out of the function.")
        return kernel

    def _described(self, value: Tensor | torch.Generator) -> View | Ref:
        return self.view_of(value) if isinstance(value, Tensor) else self.ref(value)
