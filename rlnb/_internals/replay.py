"""The private names of TorchRL's storages, writers and samplers that the replay buffers need.

rlnb's buffers and samplers are subclasses of TorchRL's. What they inherit, they reach through
``self``. ``tests/internals/test_replay.py`` pins those names too.
"""

from contextlib import nullcontext
from typing import Any

import torch
from tensordict import is_tensor_collection
from tensordict.nn.utils import _set_dispatch_td_nn_modules
from torch.utils._pytree import tree_map
from torchrl.data.replay_buffers.storages.utils import _collate_id

__all__ = [
    "batches_left",
    "cursor_of",
    "has_generations",
    "keep_batch",
    "length_of",
    "name_dimensions",
    "record_write",
    "stored_in",
    "transform_sample",
    "tree_map",
]

keep_batch = _collate_id  # the default collate_fn of a tensor storage


def stored_in(storage: Any) -> Any:
    """The tensor or TensorDict that holds every row of a tensor storage, written or not."""
    return storage._storage


def length_of(storage: Any) -> int:
    """``len`` of a tensor storage, without the wrapper that hides it from ``torch.compile``."""
    return storage._len


def cursor_of(writer: Any) -> int:
    """The row that a round-robin writer fills next."""
    return writer._cursor


def has_generations(writer: Any) -> bool:
    """Whether a round-robin writer must count how often each row was written."""
    return writer._track_generations or writer._generation is not None


def record_write(
    writer: Any, storage: Any, rows: int | torch.Tensor, first: int, count: int
) -> None:
    """The books that TorchRL keeps when a round-robin writer has filled ``count`` rows."""
    capacity = storage.max_size
    writer._cursor = (first + count) % capacity
    writer._write_count += count
    storage._set_last_cursor((first + count - 1) % capacity)
    storage._last_cursor = rows
    length = storage._len
    if length < capacity:
        storage._len = min(length + count, capacity)
    storage._bump_mutation_revision()
    for buffer in storage._attached_entities:
        buffer.mark_update(rows)


def batches_left(sampler: Any) -> int:
    """How many batches a sampler may be asked for ahead of time."""
    return 0 if sampler.ran_out else sampler._remaining_batches


def name_dimensions(sampler: Any, batch: Any) -> Any:
    return sampler._set_sample_names(batch)


def transform_sample(transform: Any, batch: Any) -> Any:
    """Call a buffer's transforms as TorchRL does: on an unlocked batch, which may be a tensor."""
    has_keys = is_tensor_collection(batch)
    with batch.unlock_() if has_keys else nullcontext(), _set_dispatch_td_nn_modules(has_keys):
        return transform(batch)
