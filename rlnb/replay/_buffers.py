"""TorchRL's replay buffer, with short ways from `sample`, `extend` and `add` to the rows."""

from concurrent.futures import Future
from math import inf
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch.compiler import is_compiling
from torchrl import data as torchrl
from torchrl.data.replay_buffers.samplers import RandomSampler
from torchrl.data.replay_buffers.writers import TensorDictRoundRobinWriter

from rlnb._internals.replay import (
    BUFFER_METHODS,
    batches_left,
    cursor_of,
    generator_of,
    has_transforms,
    is_default_collate,
    length_of,
    name_dimensions,
    record_write,
    stored_in,
    transform_sample,
    tree_map,
)
from rlnb.explaining import Reason
from rlnb.replay._checks import check_shapes
from rlnb.replay._entries import put
from rlnb.replay._n_steps import mend_n_steps
from rlnb.replay._paths import STORAGES, sampler_obstacle, storage_obstacle, writer_obstacle
from rlnb.replay._rows import TENSORS, gather, write
from rlnb.versions import outdated, untried

Sample = tuple[Any, dict[Any, Any]]

# A batch below this size is gathered in less time than it takes to hand the job to a thread.
SMALL_BATCH_BYTES = 2**20
_CPU = torch.device("cpu")


class ReplayBuffer(torchrl.ReplayBuffer):
    """TorchRL's ``ReplayBuffer``, with one tensor call for each entry that is read or written.

    It takes TorchRL's arguments, keeps TorchRL's state, and draws the same rows from the same seed.
    ``rlnb.explain(buffer)`` names whatever runs on TorchRL's code instead.
    """

    _has_small_batches: bool | None = None  # measured on the first sample that is prefetched

    def _n_step_transforms(self) -> list[Any]:
        return mend_n_steps(getattr(self, "_transform", None))

    def _init(self) -> None:
        super()._init()
        self._n_step_transforms()

    def append_transform(self, transform: Any, **options: Any) -> Any:
        mend_n_steps(transform)
        return super().append_transform(transform, **options)

    def insert_transform(self, index: int, transform: Any, **options: Any) -> Any:
        mend_n_steps(transform)
        return super().insert_transform(index, transform, **options)

    def empty(self, empty_write_count: bool = True) -> None:
        """Drop every row, and the steps that wait for their n-step returns."""
        super().empty(empty_write_count)
        for transform in self._n_step_transforms():
            transform.forget()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._n_step_transforms()  # an earlier release left them as they were

    def _obstacle(self) -> Reason | None:
        """What keeps both reads and writes off the fast path."""
        if reason := outdated(BUFFER_METHODS):
            return reason
        if not self._initialized:
            return Reason("delayed_init", "the buffer is not built yet.", "Write to it first.")
        if self.shared:
            return Reason("shared", "other processes use the buffer's locks and counters.")
        return storage_obstacle(self._storage) or sampler_obstacle(self._sampler)

    def read_obstacle(self) -> Reason | None:
        """Why `sample` takes the general path, if it does."""
        if obstacle := self._obstacle():
            return obstacle
        if self._sample_unit is not None:
            return Reason("sample_unit", "it adds rows to those that the sampler names.")
        if self._pin_memory:
            return Reason("pin_memory", "TorchRL copies each batch to pinned memory.")
        if self._writer.tracks_generations:
            return writer_obstacle(self._writer)
        return None

    def write_obstacle(self) -> Reason | None:
        """Why `extend` and `add` take the general path whatever the data, if they do."""
        if obstacle := self._obstacle():
            return obstacle
        if self._dim_extend:
            return Reason("dim_extend", "new data is transposed before it is written.")
        return writer_obstacle(self._writer)

    def sample(self, batch_size: int | None = None, return_info: bool = False, **wait: Any) -> Any:
        size = self._size_for_fast_sample(batch_size)
        if size is None or wait:
            return super().sample(batch_size, return_info, **wait)
        batch, info = self._next_sample(size)
        return (batch, self._on_storage_device(info)) if return_info else batch

    def _size_for_fast_sample(self, batch_size: int | None) -> int | None:
        """The batch size, or None if TorchRL's ``sample`` must warn, wait, raise or do the work."""
        if is_compiling() or self.read_obstacle() or not self._storage.initialized:
            return None
        if self._service_shutdown or self._sample_dependency is not None:
            return None
        size = self._batch_size if batch_size is None else batch_size
        if self._batch_size not in (None, size) and not self._warned_batch_size_conflict:
            return None
        return size

    def _next_sample(self, size: int) -> Sample:
        batch, info = self._prefetched(size) if self._prefetch else self._sample(size)
        index = info["index"]
        rows = torch.as_tensor(index[0] if type(index) is tuple else index)
        with self._readiness_condition:
            self._sample_call_count_value += 1
            self._sampled_item_count_value += rows.numel()
        return batch, info

    def _prefetched(self, size: int) -> Sample:
        """The oldest batch of the queue, which is then filled up again."""
        with self._futures_lock:
            queue = self._prefetch_queue
            sample = queue.popleft().result() if queue else self._sample(size)
            in_line = self._is_cheap(sample[0])
            while len(queue) < min(self._prefetch_cap, batches_left(self._sampler)):
                if in_line:
                    done: Future[Sample] = Future()
                    done.set_result(self._sample(size))
                    queue.append(done)
                else:
                    queue.append(self._prefetch_executor.submit(self._sample, size))
        return sample

    def _is_cheap(self, batch: Any) -> bool:
        """Whether a thread would gain nothing: no disk to wait for, and little to copy or run."""
        if type(self._storage) is torchrl.LazyMemmapStorage or has_transforms(self._transform):
            return False
        if not is_default_collate(self._collate_fn):
            return False
        if self._has_small_batches is None:
            size = batch.bytes() if type(batch) is TensorDict else getattr(batch, "nbytes", inf)
            self._has_small_batches = size < SMALL_BATCH_BYTES
        return self._has_small_batches

    def _sample(self, batch_size: int) -> Sample:
        return self._gather_sample(batch_size) or super()._sample(batch_size)

    def _gather_sample(self, batch_size: int) -> Sample | None:
        if is_compiling() or self.read_obstacle() or not self._storage.initialized:
            return None
        storage, sampler = self._storage, self._sampler
        with self._replay_lock:
            if type(sampler) is RandomSampler and (length := length_of(storage)):
                size, device, generator = (batch_size,), storage.device, generator_of(storage)
                index, info = torch.randint(length, size, generator=generator, device=device), {}
            else:
                index, info = sampler.sample(storage, batch_size)
            info["index"] = index
            rows, stored = index[0] if type(index) is tuple else index, stored_in(storage)
            if storage.device is not None:
                rows = rows.to(storage.device)
            if rows.ndim == 1 and (type(stored) is TensorDict or type(stored) in TENSORS):
                batch = gather(stored, rows)
            else:
                batch = storage.get(rows)
        batch = name_dimensions(sampler, self._collate_fn(batch))
        if has_transforms(self._transform):
            batch = transform_sample(self._transform, batch)
        return batch, info

    def _on_storage_device(self, info: dict[Any, Any]) -> dict[Any, Any]:
        device = self._storage.device
        return info if device is None else tree_map(lambda value: value.to(device), info)

    def _extend(self, data: Any, *, update_priority: bool = True) -> torch.Tensor:
        rows = self._write(data, batch_dims=1)
        if rows is None:
            self._check_shapes(data, self.dim_extend)
            return super()._extend(data, update_priority=update_priority)
        return rows

    def _add(self, data: Any) -> int:
        row = self._write(data, batch_dims=0)
        if row is None:
            self._check_shapes(data, None)
            return super()._add(data)
        return row

    def _write(self, data: Any, batch_dims: int) -> Any:
        """Write a batch of rows, or one row. Returns where, or None to leave it to TorchRL."""
        if is_compiling() or self.write_obstacle():
            return None
        if not (type(data) is TensorDict or type(data) in TENSORS) or data.ndim < batch_dims:
            return None
        storage, writer = self._storage, self._writer
        count = data.shape[0] if batch_dims else 1
        with self._replay_lock:
            first = cursor_of(writer)
            if not first < first + count <= storage.max_size:
                return None  # once in a lap, the rows pass the end and are not one block
            rows: Any = first
            if batch_dims:
                rows = torch.arange(first, first + count, device=data.device or _CPU)
            if type(writer) is TensorDictRoundRobinWriter:
                put(data, "index", rows if batch_dims else torch.tensor(rows, device=data.device))
            where = slice(first, first + count) if batch_dims else first
            if not write(stored_in(storage), data, where):
                return None
            record_write(writer, storage, rows, first, count)
            (self._sampler.extend if batch_dims else self._sampler.add)(rows)
        with self._readiness_condition:
            self._readiness_condition.notify_all()
        return rows

    def _check_shapes(self, data: Any, batch_dim: int | None) -> None:
        if is_compiling() or untried() or type(self._storage) not in STORAGES:
            return
        numbered = isinstance(self._writer, TensorDictRoundRobinWriter)
        if numbered and isinstance(data, TensorDictBase) and "index" in data:
            data = data.exclude("index")  # the writer replaces it
        check_shapes(stored_in(self._storage), data, batch_dim)
