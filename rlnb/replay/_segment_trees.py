"""rlnb's trees with the methods of TorchRL's compiled ones, so that TorchRL's code runs on them.

State dicts hold these classes, so they must stay in this module under these names.
"""

from typing import Any

import numpy as np
import torch

from rlnb.replay._arrays import as_array
from rlnb.replay._trees import MinTree, SumTree, Tree


class _SegmentTree(Tree):
    device = torch.device("cpu")

    def __init__(self, size: int, dtype: torch.dtype) -> None:
        super().__init__(size)
        self.dtype = dtype  # of the tensors that it returns; it computes in float64
        self.revision = 0

    def set(self, rows: np.ndarray, values: np.ndarray | float) -> None:
        self.revision += 1
        super().set(rows, values)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, torch.Tensor):
            return torch.as_tensor(self.levels[0][index.numpy()], dtype=self.dtype)
        values = self.levels[0][index]
        return values if values.ndim else float(values)

    def __setitem__(self, index: Any, values: Any) -> None:
        self.set(np.asarray(index).reshape(-1), as_array(values).reshape(-1))


class SumSegmentTree(_SegmentTree, SumTree):
    def query(self, first: int, stop: int) -> float:
        return float(self.levels[0][first:stop].sum())

    def scan_lower_bound(self, mass: Any) -> Any:
        rows = self.find(as_array(mass).reshape(-1) / self.total())
        if isinstance(mass, torch.Tensor):
            return torch.from_numpy(rows).reshape(mass.shape)
        return rows.reshape(np.shape(mass))[()]


class MinSegmentTree(_SegmentTree, MinTree):
    def query(self, first: int, stop: int) -> float:
        return float(self.levels[0][first:stop].min())
