"""Where each tensor of a recording lies: a block of memory, and a view of that block.

A recording holds these descriptions, and no tensor of the call. Two tensors that share memory are
two views of one block, so a kernel that only makes a view never has to be replayed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from rlnb._internals.recording import is_ordinary, storage_id
from rlnb.recording.obstacles import Unrecordable


@dataclass(eq=False)
class Block:
    device: torch.device
    storage: torch.UntypedStorage | None = None  # if it outlives the call, as a weight does
    is_input: bool = False  # filled from a different tensor at each call
    is_constant: bool = False  # its storage belongs to the tape, and never changes
    views: dict[tuple[Any, ...], "View"] = field(default_factory=dict, repr=False)

    @property
    def is_temporary(self) -> bool:
        return self.storage is None and not self.is_input

    @property
    def nbytes(self) -> int:
        return max(view.end for view in self.views.values())

    def view(self, dtype: torch.dtype, shape: Any, stride: Any, offset: int) -> "View":
        geometry = dtype, tuple(shape), tuple(stride), offset
        if geometry not in self.views:
            self.views[geometry] = View(self, *geometry)
        return self.views[geometry]

    def take(self, view: "View", start: int = 0) -> None:
        """Move `view` here from its block, in which this block began at byte `start`."""
        view.block, view.offset = self, view.offset - start // view.dtype.itemsize
        self.views[view.dtype, view.shape, view.stride, view.offset, id(view)] = view


@dataclass(eq=False)
class View:
    block: Block = field(repr=False)
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @property
    def geometry(self) -> tuple[Any, ...]:
        return self.dtype, self.shape, self.stride, self.offset

    @property
    def start(self) -> int:
        return self.offset * self.dtype.itemsize

    @property
    def end(self) -> int:
        """The first byte after its last element."""
        if 0 in self.shape:
            return self.start
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return self.start + (last + 1) * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether it holds each element between its start and its end exactly once."""
        expected = 1
        for step, size in sorted(zip(self.stride, self.shape, strict=True)):
            if size != 1 and step != expected:
                return False
            expected *= size
        return True

    def on(self, storage: torch.UntypedStorage) -> Tensor:
        """This view as a real tensor."""
        tensor = torch.empty(0, dtype=self.dtype, device=self.block.device)
        return tensor.set_(storage, self.offset, self.shape, self.stride)


class Memory:
    """The blocks of one call."""

    def __init__(self) -> None:
        self.blocks: dict[int, Block] = {}
        self._reserved: list[StorageWeakRef] = []  # or a freed storage's id could come again

    def view_of(self, tensor: Tensor, is_new: bool = False) -> View:
        """`is_new` says that memory which has not been seen yet was allocated just now."""
        if not is_ordinary(tensor):
            raise Unrecordable(
                "It uses a tensor that is sparse, conjugated, without values or of a subclass.",
                "Use plain dense tensors, or leave that work outside the function.",
            )
        block = self.blocks.get(storage_id(tensor))
        if block is None:
            storage = tensor.untyped_storage()
            block = Block(tensor.device, None if is_new else storage)
            self.blocks[storage_id(tensor)] = block
            self._reserved.append(StorageWeakRef(storage))
        return block.view(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def constant(self, tensor: Tensor) -> View:
        """A view of a copy of `tensor`, as it is now."""
        view = self.view_of(tensor.detach().clone())
        view.block.is_constant = True
        return view

    def describe(self, tree: Any, is_new: bool = False) -> Any:
        return map_leaves(Tensor, lambda tensor: self.view_of(tensor, is_new), tree)


def map_leaves(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to each `kind` in the arguments or the result of a kernel."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, (list, tuple)):
        mapped = [map_leaves(kind, function, item) for item in tree]
        return mapped if isinstance(tree, list) else tuple(mapped)
    if isinstance(tree, dict):
        return {key: map_leaves(kind, function, item) for key, item in tree.items()}
    return tree


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, (list, tuple, dict)):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree


def views_in(tree: Any) -> list[View]:
    return [leaf for leaf in leaves(tree) if type(leaf) is View]


def without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor stores one slice, and refuses to be written to as a whole."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
