"""Reading, writing and reducing over a plain batch, without parsing each key."""

from typing import Any

from tensordict import NestedKey, TensorDict
from torch import Tensor

from rlnb._internals.containers import device_of, entries_of, is_locked
from rlnb._internals.losses import reduce_loss, weighting_keys


def find(data: Any, key: NestedKey) -> Any:
    """``data.get(key, None)``."""
    if type(data) is TensorDict:
        if type(key) is str:
            return entries_of(data).get(key)
        if len(key) == 2 and type(key[0]) is str:
            group = entries_of(data).get(key[0])
            return None if group is None else find(group, key[1])
    return data.get(key, None)


def write(batch: TensorDict, key: NestedKey, value: Tensor, *, inplace: bool = False) -> None:
    """``batch.set(key, value, inplace=inplace)``."""
    entries = entries_of(batch)
    if (
        type(key) is str
        and not (inplace and key in entries)
        and not is_locked(batch)
        and device_of(batch) in (None, value.device)
        and value.shape[: batch.ndim] == batch.shape
    ):
        entries[key] = value
    else:
        batch.set(key, value, inplace=inplace)


def reduce(loss: Any, values: Tensor, batch: TensorDict) -> Tensor:
    """Applies the loss's reduction, with the masks and priority weights found in ``batch``."""
    if loss.reduction == "mean" and all(find(batch, key) is None for key in weighting_keys(loss)):
        return values.mean()
    return reduce_loss(loss, values, batch)
