"""The root and "next" sequences of one batch, for code that works on plain tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, lru_cache

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rlnb._internals.containers import find
from rlnb.losses.recurrent._kernels import RecurrentModule, State
from rlnb.losses.recurrent._layout import Layout
from rlnb.losses.recurrent._readers import state_keys


class Sequences:
    """What every network of one loss call shares. `Recurrence.sequences` makes it."""

    def __init__(
        self,
        batch: TensorDictBase,
        root: Layout,
        stored: set[nn.Module],
        unrolls: Callable[[nn.Module], bool],
    ) -> None:
        self.root = root
        self._batch = batch
        self._stored = stored
        self._unrolls = unrolls

    @cached_property
    def next(self) -> Layout:
        """The layout of "next": a sequence starts where it is marked there or at the root."""
        marked = find(self._batch, ("next", "is_init"))
        if marked is None:
            return self.root
        flags = marked.cpu().numpy().astype(bool).reshape(-1)
        flags[self.root.starts] = True
        starts = np.flatnonzero(flags)
        if len(starts) == len(self.root):
            return self.root
        return Layout(starts, self.root.size, self.root.device)

    def state(self, module: RecurrentModule, *under: str) -> State:
        """The states that the batch stores for `module`, at the root or under "next"."""
        if module not in self._stored:
            return ()
        return tuple(
            find(self._batch, (*under, key) if under else key) for key in state_keys(module)
        )

    def unrolled(self, network: nn.Module) -> Unrolled | None:
        """How to run `network` over o₀…o_T, or None if it is to run on "next" alone."""
        if not self._unrolls(network):
            return None
        return _unrolled(self.root, self.next, self._batch.batch_size)


@lru_cache(maxsize=1)
def _unrolled(root: Layout, following: Layout, shape: torch.Size) -> Unrolled:
    return Unrolled(root, following, shape)


class Unrolled:
    """Each "next" sequence o₁…o_T with the root's first step o₀ put before it."""

    def __init__(self, root: Layout, following: Layout, shape: torch.Size) -> None:
        self._root, self._shape = root, shape
        self._rectangular = root.length is not None
        # Every step moves on by one place for each first step that is put before it.
        moved = np.repeat(np.arange(1, len(root) + 1), root.lengths)
        self._next_places = np.arange(root.size) + moved
        self._first_places = root.starts + np.arange(len(root))
        starts = self._first_places
        if following is not root:
            extra = np.setdiff1d(following.starts, root.starts, assume_unique=True)
            starts = np.union1d(starts, self._next_places[extra])
        self._same_starts = following is root
        self.layout = Layout(starts, root.size + len(root), root.device)

    def join(self, root: Tensor, following: Tensor) -> Tensor:
        """The input for o₀…o_T, from the same entry at the root and under "next"."""
        if self._rectangular:
            return torch.cat([self._rows(root)[:, :1], self._rows(following)], 1)
        first = self._flat(root).index_select(0, self._root.first_steps)
        return torch.cat([first, self._flat(following)]).index_select(0, self._order)[None]

    def next(self, output: Tensor) -> Tensor:
        """The outputs for o₁…o_T, in the shape of the batch."""
        if self._rectangular:
            return output[:, 1:].reshape(*self._shape, *output.shape[2:])
        return self._pick(output, self._next_places)

    def root(self, output: Tensor) -> Tensor:
        """The outputs for o₀…o_{T−1}. They are the root's if every input is `continuous`."""
        if self._rectangular:
            return output[:, :-1].reshape(*self._shape, *output.shape[2:])
        return self._pick(output, self._next_places - 1)

    def continuous(self, root: Tensor, following: Tensor) -> bool:
        """Whether, within a sequence, each step begins with the value that the last ended on."""
        if not self._same_starts or root.requires_grad or following.requires_grad:
            return False
        return torch.equal(self.root(self.join(root, following)), root)

    @cached_property
    def _order(self) -> Tensor:
        places = np.concatenate([self._first_places, self._next_places])
        order = np.empty_like(places)
        order[places] = np.arange(len(places))
        return self._root.index(order)

    def _flat(self, tensor: Tensor) -> Tensor:
        return tensor.flatten(0, len(self._shape) - 1)

    def _rows(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(len(self._root), -1, *tensor.shape[len(self._shape) :])

    def _pick(self, output: Tensor, places: np.ndarray) -> Tensor:
        picked = output.squeeze(0).index_select(0, self._root.index(places))
        return picked.view(*self._shape, *output.shape[2:])
