"""Marking the borders of slices in a batch, so that each slice reads as an episode of its own."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rlnb._internals.containers import entries_of
from rlnb.boundaries import beside
from rlnb.replay._arrays import from_numpy

Positions = slice | np.ndarray


class Flags:
    """The stored flags of some rows.

    It also stands in for the storage where TorchRL would gather whole rows to read three flags.
    """

    def __init__(self, stored: TensorDict, index: tuple[torch.Tensor, ...] = ()) -> None:
        self.stored, self.index = stored, index

    def __getitem__(self, index: tuple[torch.Tensor, ...]) -> "Flags":
        return Flags(self.stored, index)

    def get(self, key: Any, default: None = None) -> torch.Tensor | None:
        column = column_of(self.stored, key)
        if column is None:
            return default
        return column.index_select(0, self.index[0]) if len(self.index) == 1 else column[self.index]

    def at_borders(
        self, firsts: Positions, lasts: Positions, truncated_key: Any, init_key: Any
    ) -> dict[Any, torch.Tensor]:
        """The entries that mark a slice's last step as truncated, and its first as a start."""
        flags = {}
        if truncated_key is not None:
            truncated = self._marked(lasts, (self.index[0].shape[0], 1))
            done_key, terminated_key = (
                beside(truncated_key, "done"),
                beside(truncated_key, "terminated"),
            )
            done, terminated = self.get(done_key), self.get(terminated_key)
            flags[truncated_key] = truncated
            flags[done_key] = truncated.clone() if done is None else done.bitwise_or(truncated)
            flags[terminated_key] = (
                torch.zeros_like(truncated) if terminated is None else terminated
            )
        if (is_init := self.get(init_key)) is not None:
            flags[init_key] = is_init.bitwise_or(self._marked(firsts, is_init.shape))
        return flags

    def _marked(self, positions: Positions, shape: tuple[int, ...]) -> torch.Tensor:
        marks = np.zeros(shape, dtype=bool)
        marks[positions] = True
        return from_numpy(marks, self.index[0].device)


def column_of(stored: Any, key: Any) -> Any:
    """`stored.get(key, None)`, without parsing a key that is plain."""
    for name in key if type(key) is tuple else (key,):
        if stored is None or name is None:
            return None
        plain = type(stored) is TensorDict and type(name) is str
        stored = entries_of(stored).get(name) if plain else stored.get(name, None)
    return stored
