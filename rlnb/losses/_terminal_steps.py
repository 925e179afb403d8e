"""Nothing follows a terminal step, so what the batch holds there must not reach the loss."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from rlnb._internals.containers import find
from rlnb._internals.modules import children_of
from rlnb.boundaries import cut_flags, lent_under_next, terminated_in
from rlnb.losses._base import is_network

_SKIPPED = "_skipped"


def finite_where_terminated(
    following: TensorDictBase, reads: Iterable[NestedKey], keys: Any
) -> dict[NestedKey, Tensor]:
    """The entries of "next" that networks read, with 0 for a NaN or ∞ after a terminal step."""
    terminated = terminated_in(following, keys)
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
    keys: Any = getattr(loss, "tensor_keys", None)
    following, locked = batch.get("next", None), batch.is_locked
    is_usual = hasattr(keys, "terminated") and hasattr(keys, "done")
    if following is None or not is_usual or following.is_locked != locked:
        yield batch
        return
    reads = [key for network in networks_of(loss) for key in network.in_keys]
    changes, done = finite_where_terminated(following, reads, keys), keys.done
    if done != _SKIPPED:
        changes |= cut_flags(following, keys, None)
        if getattr(loss, "skip_done_states", False):
            own_keys = loss.value_estimator.tensor_keys
            changes[_SKIPPED] = _without_a_future(following, reads, own_keys)
    try:
        keys.done = _SKIPPED if _SKIPPED in changes else done  # the estimator has keys of its own
        with lent_under_next(batch, changes) as batch:
            yield batch
    finally:
        keys.done = done


def networks_of(loss: Any) -> list[Any]:
    """Each is a child of the loss, or has its weights in one, NAME_params."""
    # `loss.networks()` looks through `vars(loss)`, which torch 2.11 cannot compile.
    names = dict.fromkeys(name.removesuffix("_params") for name in children_of(loss))
    return [module for name in names if is_network(module := getattr(loss, name, None))]


def _without_a_future(following: TensorDictBase, reads: list[NestedKey], keys: Any) -> Tensor:
    """TorchRL skips every step that is done. A truncated one must bootstrap, if it can."""
    done = following[keys.done]
    skipped = terminated_in(following, keys)
    for key in reads:
        x = find(following, key)
        if isinstance(x, Tensor) and x.shape[: done.ndim - 1] == done.shape[:-1]:
            skipped = skipped | (done & x.isnan().reshape(*done.shape[:-1], -1).any(-1, True))
    return skipped
