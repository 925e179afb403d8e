"""Prioritized replay on NumPy trees, where TorchRL needs its compiled extension."""

import json
from functools import update_wrapper
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrl.data.replay_buffers import samplers

from rlnb._internals.replay import PRIORITY_METHODS, without_extension_warning
from rlnb.replay._arrays import as_array, to_numpy
from rlnb.replay._checks import check_priorities
from rlnb.replay._paths import known_sampler
from rlnb.replay._segment_trees import MinSegmentTree, SumSegmentTree
from rlnb.replay._trees import SumTree
from rlnb.versions import outdated, untried


@known_sampler
class PrioritizedSampler(samplers.PrioritizedSampler):
    """TorchRL's ``PrioritizedSampler``, with no compiled code.

    Row ``i`` is drawn in proportion to ``p[i] = (priority[i] + eps) ** alpha``. Its importance
    weight is ``(p[i] / min(p)) ** -beta``. The priorities are kept on the host, and summed in
    float64.
    """

    _max_capacity: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with without_extension_warning():
            super().__init__(*args, **kwargs)

    update_wrapper(__init__, samplers.PrioritizedSampler.__init__, assigned=())  # for help()

    def _init(self) -> None:
        if self.dtype not in (torch.float32, torch.float64):
            raise NotImplementedError(f"dtype {self.dtype} not supported by PrioritizedSampler")
        self._sum_tree = SumSegmentTree(self._max_capacity, self.dtype)
        self._min_tree = MinSegmentTree(self._max_capacity, self.dtype)
        self._max_priority: Any = None  # TorchRL's property: the highest so far, and its row
        self._rows_in_use = 0  # no later row has a priority

    def _maybe_init_from_storage(self, storage: Any) -> None:
        """TorchRL moves its trees to the storage's device here. These stay on the host."""

    def sample(self, storage: Any, batch_size: int) -> tuple[Any, dict[Any, Any]]:
        if outdated(PRIORITY_METHODS):  # TorchRL's own code then runs, on rlnb's trees
            return super().sample(storage, batch_size)
        rows, weights = self._draw(self._sum_tree, batch_size, self._lowest_value(storage))
        info = {"priority_weight": torch.from_numpy(weights).to(self.dtype)}
        if storage.ndim > 1:
            return tuple(map(torch.from_numpy, np.unravel_index(rows, storage.shape))), info
        return torch.from_numpy(rows), info

    def _lowest_value(self, storage: Any) -> float:
        """The smallest `p` among the rows of `storage`, which has the weight 1."""
        length = len(storage)
        if not length:
            raise RuntimeError("Cannot sample from an empty storage.")
        if self._rows_in_use > length:  # the storage was emptied, or empty rows got priorities
            empty = np.arange(length, self._rows_in_use)
            self._sum_tree.set(empty, self._sum_tree.EMPTY)
            self._min_tree.set(empty, self._min_tree.EMPTY)
            self._rows_in_use = length
        lowest = self._min_tree.minimum()
        if not lowest > 0:
            raise RuntimeError("A priority is 0, so the weights are infinite. Set eps above 0.")
        if lowest == np.inf:
            raise RuntimeError("No row has a priority. Give them some with update_priority.")
        return lowest

    def _draw(self, tree: SumTree, count: int, lowest: float) -> tuple[np.ndarray, np.ndarray]:
        """Rows in proportion to their values in `tree`, and their importance weights."""
        if self._rng is None:
            fractions = np.random.random_sample(count)  # as TorchRL, which draws from NumPy
        else:
            fractions = as_array(torch.rand(count, generator=self._rng, device=self._rng.device))
        rows = tree.find(fractions)
        return rows, (tree.levels[0][rows] / lowest) ** -float(self._beta)

    def update_priority(self, index: Any, priority: Any, *, storage: Any = None) -> None:
        """Set the priorities of the rows `index`. Where a row comes twice, the last one counts."""
        rows, priorities = _flat_rows(index, storage), as_array(priority).reshape(-1)
        if len(priorities) not in (1, len(rows)):
            raise RuntimeError(
                "priority should be a number or an iterable of the same length as index; "
                f"got {len(priorities)} priorities for {len(rows)} rows."
            )
        check_priorities(priorities)
        if len(rows) and rows.min() < 0:  # a writer's way to say that it kept a row out
            priorities, rows = np.broadcast_to(priorities, rows.shape)[rows >= 0], rows[rows >= 0]
        if not len(rows):
            return
        count = int(rows.max()) + 1
        self._make_room(count, storage)
        self._rows_in_use = max(self._rows_in_use, count)
        if outdated(PRIORITY_METHODS) or self._max_priority_within_buffer:
            given = torch.tensor(priorities, dtype=self.dtype)
            super().update_priority(torch.from_numpy(rows), given, storage=storage)
        else:
            self._set_priorities(rows, priorities)

    def _set_priorities(self, rows: np.ndarray, priorities: np.ndarray) -> None:
        values = (priorities + float(self._eps)) ** float(self._alpha)  # they may be tensors
        best, highest = priorities.argmax(), self._max_priority[0]
        if values[best] > torch.finfo(self.dtype).max:
            raise ValueError(
                f"priority {priorities[best]} to the power alpha is too large for {self.dtype}. "
                "Clip the priorities. They are unchanged."
            )
        if highest is None or priorities[best] > float(highest):
            value = torch.tensor(priorities[best], dtype=self.dtype)
            self._max_priority = value, torch.tensor(rows[best])
        if self.dtype is torch.float32:  # TorchRL's leaves have that precision
            values = values.astype(np.float32)
        self._sum_tree.set(rows, values)
        self._min_tree.set(rows, values)

    def _make_room(self, count: int, storage: Any) -> None:
        """Grow with a storage that is larger than `max_capacity`, as one with lanes may be."""
        if count <= self._max_capacity:
            return
        if storage is None or count > len(storage):
            raise IndexError(
                f"Row {count - 1} is beyond the sampler's max_capacity, {self._max_capacity}. "
                'Pass the rows that extend returned, or the entry "index" of a sample.'
            )
        self._max_capacity = min(max(count, 2 * self._max_capacity), storage.max_size)
        self._adopt_trees(self._sum_tree, self._min_tree)

    def _adopt_trees(self, sums: Any, minima: Any) -> None:
        """Take the leaves of another sampler's trees, which may be TorchRL's, or of arrays."""
        highest, rows = self._max_priority, np.arange(len(sums))
        self._max_capacity = max(self._max_capacity, len(rows))
        self._init()
        sums, minima = sums[rows], minima[rows]
        rows = np.flatnonzero((sums > 0) | (minima == 0))
        self._sum_tree.set(rows, sums[rows])
        self._min_tree.set(rows, minima[rows])
        self._max_priority, self._rows_in_use = highest, int(rows.max(initial=-1)) + 1

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._adopt_trees(state_dict["_sum_tree"], state_dict["_min_tree"])
        trees = {"_sum_tree": self._sum_tree, "_min_tree": self._min_tree}
        samplers.PrioritizedSampler.load_state_dict(self, state_dict | trees)

    def dumps(self, path: str | Path) -> None:
        """Write TorchRL's files, each in one call where TorchRL takes one for each row."""
        if untried():
            return super().dumps(path)
        path = Path(path)
        path.mkdir(exist_ok=True)
        self._sum_tree.levels[0][: self._max_capacity].tofile(path / "sumtree.memmap")
        self._min_tree.levels[0][: self._max_capacity].tofile(path / "mintree.memmap")
        metadata = {name: float(getattr(self, name)) for name in _NUMBERS}
        highest = [value if value is None else float(value) for value in self._max_priority]
        extras = {"_max_priority": highest, "_schema_version": self._STATE_SCHEMA_VERSION}
        (path / "sampler_metadata.json").write_text(json.dumps(metadata | extras))

    def loads(self, path: str | Path) -> None:
        if untried():
            return super().loads(path)
        path = Path(path)
        state = json.loads((path / "sampler_metadata.json").read_text())
        if state["_max_capacity"] < self._max_capacity:
            raise RuntimeError(
                f"The saved sampler has a max capacity of {state['_max_capacity']:.0f}, and this "
                f"one of {self._max_capacity}. Build it with the same size."
            )
        value, row = state["_max_priority"]
        if value is not None:
            state["_max_priority"] = torch.tensor(value, dtype=self.dtype), torch.tensor(int(row))
        state["_sum_tree"] = np.fromfile(path / "sumtree.memmap")
        state["_min_tree"] = np.fromfile(path / "mintree.memmap")
        self.load_state_dict(state)


_NUMBERS = ("_alpha", "_beta", "_eps", "_max_capacity")


def _flat_rows(index: Any, storage: Any) -> np.ndarray:
    """Row numbers, also for the coordinates that a storage of several dimensions uses."""
    rows = to_numpy(index) if isinstance(index, torch.Tensor) else index
    rows = np.asarray(rows, dtype=np.int64)
    if rows.ndim <= 1:
        return rows.reshape(-1)
    if storage is None:
        raise RuntimeError(
            "storage should be provided to Sampler.update_priority when the index has coordinates."
        )
    return np.ravel_multi_index(tuple(rows.reshape(-1, rows.shape[-1]).T), storage.shape)
