"""Where each tensor of a program lies: a numbered slot of memory, and a view of that slot.

Two tensors that share memory are two views of one slot, so a kernel that only makes a view never
has to be replayed.
"""

from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Ref(NamedTuple):
    """Stands for one of an owner's live objects: a weight's storage, a generator, an optimizer."""

    number: int


class Role(Enum):
    TEMPORARY = "written and read within one call"
    INPUT = "filled from another tensor at each call"
    STATE = "the owner's own memory, as a weight is"
    CONSTANT = "never changes"


class Slot(NamedTuple):
    role: Role
    device: torch.device
    nbytes: int = 0
    source: Any = None  # a Ref to the storage of a state, or the bytes of a constant


class View(NamedTuple):
    slot: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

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

    def lies_like(self, other: "View") -> bool:
        """Whether the two have their elements at the same distances from their starts."""
        steps = zip(self.shape, self.stride, other.stride, strict=True)
        return all(size == 1 or ours == theirs for size, ours, theirs in steps)

    def moved(self, slot: int, by_bytes: int = 0) -> "View":
        offset = self.offset + by_bytes // self.dtype.itemsize
        return View(slot, self.dtype, self.shape, self.stride, offset)

    def on(self, storage: torch.UntypedStorage) -> Tensor:
        """This view as a real tensor."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.stride)


def map_leaves(kind: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to each `kind` in the arguments or the result of a kernel."""
    if isinstance(tree, kind):
        return function(tree)
    if type(tree) in (list, tuple):
        return type(tree)([map_leaves(kind, function, item) for item in tree])
    if type(tree) is dict:
        return {key: map_leaves(kind, function, item) for key, item in tree.items()}
    return tree


def leaves(tree: Any, kind: Any = object) -> list[Any]:
    if type(tree) in (list, tuple, dict):
        items = tree.values() if type(tree) is dict else tree
        return [leaf for item in items for leaf in leaves(item, kind)]
    return [tree] if isinstance(tree, kind) else []


def without_repeats(tensor: Tensor) -> Tensor:
    """An expanded tensor stores one slice, and refuses to be written to as a whole."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
