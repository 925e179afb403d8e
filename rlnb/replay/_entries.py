"""Putting entries into a batch: the row numbers, and whatever else a sampler reports."""

from contextlib import nullcontext
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.utils import expand_as_right

from rlnb._internals.containers import batch_size_of, device_of, entries_of, is_locked


def attach(batch: Any, info: dict[Any, Any], device: torch.device | None) -> None:
    """Put what the sampler says about a batch into it: the row numbers, weights and so on."""
    with batch.unlock_() if batch.is_locked else nullcontext():
        for key, value in info.items():
            if type(value) is tuple:
                value = value[0].unsqueeze(-1) if len(value) == 1 else torch.stack(value, -1)
            put(batch, key, value if device is None else value.to(device))


def put(batch: Any, key: Any, value: torch.Tensor) -> None:
    """`batch.set`, without its checks where one look shows that the value fits."""
    if type(key) is tuple and len(key) == 2 and type(batch) is TensorDict:
        group = entries_of(batch).get(key[0])
        if type(group) is TensorDict and batch_size_of(group) == batch_size_of(batch):
            batch, key = group, key[1]
    plain = type(key) is str and type(batch) is TensorDict and not is_locked(batch)
    if (
        plain
        and batch_size_of(batch) == value.shape[:1]
        and device_of(batch) in (None, value.device)
    ):
        entries_of(batch)[key] = value
    else:
        batch.set(key, expand_as_right(value, batch) if value.ndim < batch.ndim else value)
