"""Moving the members' tensors into the rows of one block. Their modules stay true."""

import gc
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from rlnb._internals.recording import (
    id_of_storage,
    is_ordinary,
    storage_id,
    without_function_modes,
)
from rlnb.recording.guards.kinds import Weight
from rlnb.recording.program.slots import View


def block_of(rows: Sequence[UntypedStorage]) -> UntypedStorage | None:
    """The block of which these are the rows, if there is one."""
    block = getattr(rows[0], "block", None)
    if block is None or block.nbytes() != len(rows) * (size := rows[0].nbytes()):
        return None
    start = block.data_ptr()
    return block if all(row.data_ptr() == start + n * size for n, row in enumerate(rows)) else None


def can_move(storage: UntypedStorage) -> bool:
    """NumPy or another process would go on using the old memory. Torch marks what it has lent."""
    is_lent = not (storage.resizable() or hasattr(storage, "block"))
    return storage.device.type != "cpu" or not (is_lent or storage.is_shared())


def move_into_blocks(
    groups: Iterable[Sequence[UntypedStorage]], kept: Iterable[Any] = (), share: float = 1.0
) -> dict[int, UntypedStorage]:
    """Give each group of storages a block. Returns the new storages, by the ids of the old.

    Every tensor on an old storage is moved. The tapes that used one find their guards broken, but
    for the `kept` guards. Only the first `share` of each storage is copied.
    """
    moved: dict[int, UntypedStorage] = {}
    for rows in groups:
        size, device = rows[0].nbytes(), rows[0].device
        if block_of(rows) is None and id_of_storage(rows[0]) not in moved:
            block = torch.empty(len(rows), size, dtype=torch.uint8, device=device)
            used = View(0, torch.uint8, (min(size, int(size * share) + 1),), (1,), 0)
            for n, old in enumerate(rows):
                # A storage of its own for each row, so that one member can be saved alone.
                new = moved[id_of_storage(old)] = block.untyped_storage()[n * size : (n + 1) * size]
                used.on(new).copy_(used.on(old))
                new.block = block.untyped_storage()
    if moved:
        _move_tensors(moved, set(map(id, kept)))
    return moved


def _move_tensors(moved: dict[int, UntypedStorage], kept: set[int]) -> None:
    everything = gc.get_objects()
    kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, (Tensor, Weight))}
    found = [each for each in everything if type(each) in kinds]
    left = {id(each.alias) for each in found if type(each) is Weight and id(each) not in kept}
    with without_function_modes():
        for tensor in found:
            if type(tensor) is Weight or id(tensor) in left or not is_ordinary(tensor):
                continue
            if (new := moved.get(storage_id(tensor))) is not None:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = _view_of(tensor).on(new)


def _view_of(tensor: Tensor) -> View:
    return View(0, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def rows_of(first: Tensor, size: int) -> Tensor:
    """All the rows of the block that holds `first`, the first member's tensor."""
    view, storage = _view_of(first), first.untyped_storage()
    step = storage.nbytes() // first.element_size()
    rows = view._replace(shape=(size, *view.shape), stride=(step, *view.stride))
    return rows.on(storage.block)  # type: ignore[attr-defined]
