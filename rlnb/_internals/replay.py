"""The private names of TorchRL's storages, writers and samplers that the replay buffers need.

rlnb's buffers and samplers are subclasses of TorchRL's. What they inherit, they reach through
``self``. ``tests/internals/test_replay.py`` pins those names too.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import tensordict.nn.utils
import torch
import torchrl
from tensordict import is_tensor_collection
from torch.utils._pytree import tree_map
from torchrl.data.postprocs import postprocs
from torchrl.data.replay_buffers import samplers, storages, writers
from torchrl.data.replay_buffers.writers import RoundRobinWriter

from rlnb._internals.methods import Methods

__all__ = [
    "BUFFER_METHODS",
    "PRIORITY_METHODS",
    "SLICE_METHODS",
    "batches_left",
    "cursor_of",
    "generator_of",
    "has_generations",
    "has_transforms",
    "is_default_collate",
    "keeps_highest_priority",
    "length_of",
    "look_ahead",
    "name_dimensions",
    "newest_row_of",
    "record_write",
    "restore_write_position",
    "revision_of",
    "stored_in",
    "transform_sample",
    "tree_map",
    "without_extension_warning",
    "writers_of",
]

# What the fast paths of the buffers and the samplers stand in for.
BUFFER_METHODS = Methods(
    {
        torchrl.data.ReplayBuffer: "sample _sample _extend _add",
        torchrl.data.TensorDictReplayBuffer: "sample _sample extend add",
        storages.TensorStorage: "get set",
        storages.LazyTensorStorage: "get set",
        writers.RoundRobinWriter: "extend add",
        writers.TensorDictRoundRobinWriter: "extend add",
        samplers.RandomSampler: "sample",
    }
)
PRIORITY_METHODS = Methods({samplers.PrioritizedSampler: "sample update_priority"})
SLICE_METHODS = Methods(
    {
        samplers.SliceSampler: "sample _get_stop_and_length _sample_slices _get_index",
        samplers.PrioritizedSliceSampler: "sample",
    }
)


def look_ahead(options: Any, steps: Any, staying: list[Any]) -> Any:
    """TorchRL's n-step rows. All under "next" moves ahead, but the rewards and `staying`."""
    names = "done_key", "reward_keys", "mask_key", "n_steps", "gamma"
    given = {name: getattr(options, name) for name in names}
    return postprocs._multi_step_func(steps, done_keys=staying, **given)


def is_default_collate(function: Any) -> bool:
    """Whether this is the ``collate_fn`` of a tensor storage, which returns its argument."""
    return function is storages._collate_id


def generator_of(storage: Any) -> torch.Generator | None:
    return storage._rng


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


def keeps_highest_priority(sampler: Any) -> bool:
    """Whether a sampler was built with ``max_priority_within_buffer=True``."""
    return getattr(sampler, "_max_priority_within_buffer", False)


def name_dimensions(sampler: Any, batch: Any) -> Any:
    return sampler._set_sample_names(batch)


def has_transforms(compose: Any) -> bool:
    """``len(compose) > 0``, without the slow attribute look-up of a module."""
    return compose is not None and bool(compose._modules["transforms"]._modules)


def transform_sample(transform: Any, batch: Any) -> Any:
    """Call a buffer's transforms as TorchRL does: on an unlocked batch, which may be a tensor."""
    has_keys = is_tensor_collection(batch)
    with (
        batch.unlock_() if has_keys else nullcontext(),
        tensordict.nn.utils._set_dispatch_td_nn_modules(has_keys),
    ):
        return transform(batch)


def newest_row_of(storage: Any) -> int | None:
    """The row that was written last, if the storage knows."""
    return storage._last_cursor_index


def revision_of(storage: Any) -> int:
    """A count of the storage's changes, which every process that shares it sees."""
    return storage._mutation_revision


def writers_of(storage: Any) -> list[Any]:
    """The writer of each buffer that uses this storage."""
    return [buffer._writer for buffer in storage._attached_entities]


def restore_write_position(sampler: Any, storage: Any) -> None:
    """A storage does not save which row is its newest, but the buffer's writer saves the next."""
    for buffer in getattr(storage, "_attached_entities", ()):
        writer = buffer._writer
        if buffer._sampler is sampler and isinstance(writer, RoundRobinWriter) and len(storage):
            storage._set_last_cursor((writer._cursor - 1) % storage.shape[0])


@contextmanager
def without_extension_warning() -> Iterator[None]:
    """TorchRL's constructor logs that prioritized replay cannot work. On rlnb's trees it can."""

    def is_other(record: logging.LogRecord) -> bool:
        return record.msg != torchrl._extension.EXTENSION_WARNING

    logger = logging.getLogger("torchrl")
    logger.addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)
