"""What keeps a buffer's reads and writes on TorchRL's code. The buffers and `explain` both ask."""

from typing import Any, TypeVar

from torchrl.data import LazyMemmapStorage, LazyTensorStorage, TensorStorage
from torchrl.data.replay_buffers import samplers
from torchrl.data.replay_buffers.writers import RoundRobinWriter, TensorDictRoundRobinWriter

from rlnb._internals.replay import has_generations
from rlnb.explaining import Reason

Kind = TypeVar("Kind", bound=type)

STORAGES = (LazyTensorStorage, LazyMemmapStorage, TensorStorage)
WRITERS = (TensorDictRoundRobinWriter, RoundRobinWriter)
# These name only rows that were written, counted from 0, so the rows need no check.
SAMPLERS = {
    samplers.RandomSampler,
    samplers.SamplerWithoutReplacement,
    samplers.PrioritizedSampler,
    samplers.SliceSampler,
    samplers.SliceSamplerWithoutReplacement,
    samplers.PrioritizedSliceSampler,
}


def known_sampler(kind: Kind) -> Kind:
    """Add one of rlnb's own classes to `SAMPLERS`. Its subclasses stay unknown."""
    SAMPLERS.add(kind)
    return kind


def storage_obstacle(storage: Any) -> Reason | None:
    if type(storage) not in STORAGES:
        cause = f"a {type(storage).__name__} is not one of TorchRL's three tensor storages."
        return Reason("storage", cause, "Use LazyTensorStorage or LazyMemmapStorage.")
    if storage.ndim != 1:
        cause = f"it has {storage.ndim} dimensions, so TorchRL's code moves its rows."
        return Reason("storage", cause, "Unless you sample slices, flatten the data, with ndim=1.")
    return None


def sampler_obstacle(sampler: Any) -> Reason | None:
    if type(sampler) not in SAMPLERS:
        return Reason("sampler", f"rlnb does not know which rows a {type(sampler).__name__} names.")
    return None


def writer_obstacle(writer: Any) -> Reason | None:
    if type(writer) not in WRITERS:
        return Reason("writer", f"a {type(writer).__name__} is not a plain round-robin writer.")
    if has_generations(writer):
        return Reason("writer", "it counts the generations of each row.")
    return None
