"""Nothing follows a terminal step, so what the batch holds there must not reach the loss."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from rlnb._internals.containers import find


def finite_where_terminated(
    following: TensorDictBase, reads: Iterable[NestedKey], keys: Any
) -> dict[NestedKey, Tensor]:
    """The entries of "next" that networks read, with 0 for a NaN or ∞ after a terminal step."""
    terminated = find(following, keys.terminated)
    terminated = find(following, keys.done) if terminated is None else terminated
    finite = {}
    for key in dict.fromkeys(reads) if isinstance(terminated, Tensor) else ():
        x, rows = find(following, key), terminated.shape[:-1]
        if isinstance(x, Tensor) and x.is_floating_point() and x.shape[: len(rows)] == rows:
            ended = terminated if terminated.shape[-1] == 1 else terminated.all(-1)
            ended = ended.bool().reshape(*rows, *[1] * (x.ndim - len(rows)))
            finite[key] = torch.where(ended, x.nan_to_num(0, 0, 0), x)
    return finite


@contextmanager
def terminal_steps_mended(loss: Any, batch: TensorDictBase) -> Iterator[TensorDictBase]:
    """The same for TorchRL's own code. It yields `batch`, or a shallow copy if that is locked."""
    keys, following = loss.tensor_keys, batch.get("next", None)
    if following is None or not hasattr(keys, "terminated"):
        yield batch
        return
    reads = [key for network in loss.networks().values() for key in network.in_keys]
    finite, done = finite_where_terminated(following, reads, keys), keys.done
    locked = batch.is_locked or following.is_locked
    given, batch = batch, batch.copy() if locked else batch
    before = {key: following.get(key) for key in finite}
    try:
        batch.get("next").update(finite)
        if given.is_locked:
            batch.lock_()
        # TorchRL would skip a truncated step too, which must bootstrap. The estimator, which is
        # built from these keys at first use, keeps the real "done".
        if getattr(loss, "skip_done_states", False) and keys.terminated in following:
            keys.done = loss.value_estimator.tensor_keys.terminated
        yield batch
    finally:
        keys.done = done
        if not locked:
            following.update(before)
