"""Where one episode ends and the next begins, also where no done flag says so.

After an interrupt, a load or a reset by hand, a new episode follows a step that is not done. The
same happens wherever the batches of several envs are flattened into one line.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from tensordict.utils import expand_as_right
from torch import Tensor

from rlnb._internals.containers import find

IDS = ("collector", "traj_ids")
NEARBY = 3  # steps on each side of a seam between two writes
# These are under "next" and at the root, but need not pass from the one to the other.
_NOT_CARRIED = {"done", "terminated", "truncated", "reward", "is_init", "state_value"}


def beside(key: NestedKey, name: str) -> NestedKey:
    return name if isinstance(key, str) else (*key[:-1], name)


def terminated_in(following: TensorDictBase, keys: Any) -> Any:
    """The flag after which nothing is bootstrapped. Lacking one: done, and not by a time limit."""
    terminated = find(following, keys.terminated)
    if terminated is not None:
        return terminated
    done, truncated = find(following, keys.done), find(following, beside(keys.done, "truncated"))
    return done if done is None or truncated is None else done & ~truncated


def id_changes(steps: TensorDictBase, dim: int) -> Tensor | None:
    """For each step, whether the next along `dim` has another trajectory id. None without ids."""
    ids = find(steps, IDS)
    if not isinstance(ids, Tensor) or ids.shape != steps.shape or steps.shape[dim] < 2:
        return None
    return ids.diff(dim=dim, append=ids.narrow(dim, -1, 1)).bool()


def _carried(steps: TensorDictBase) -> Iterator[tuple[Tensor, Tensor]]:
    """Each entry that a step may take over from the one before: at the root, and under "next"."""
    following = steps.get("next", None)
    for key, ended in () if following is None else following.items(True, True):
        if (key if isinstance(key, str) else key[-1]) not in _NOT_CARRIED:
            began = steps.get(key, None)
            if isinstance(began, Tensor) and began.shape == ended.shape:
                yield began, ended


def follows_on(steps: TensorDictBase, earlier: int, later: int) -> bool:
    """Whether row `later` begins exactly where row `earlier` ended. It is quicker than `jumps`."""
    return all(
        torch.equal(began[later].to(ended.device), ended[earlier])
        for began, ended in _carried(steps)
    )


def jumps(steps: TensorDictBase, at: int, after_load: bool) -> Tensor:
    """Whether step `at + 1` begins elsewhere than step `at` ended. Time is the first dimension.

    A policy may overwrite an entry, and made-up steps need not join at all. So an entry counts only
    if it does pass from step to step nearby, or after a load, where a break is to be expected.
    """
    steps, at = steps[max(at - NEARBY + 1, 0) : at + NEARBY + 1], min(at, NEARBY - 1)

    def per_pair(marks: Tensor) -> Tensor:
        return marks.reshape(len(marks), *steps.shape[1:], -1).any(-1).cpu()

    within = torch.ones(steps.shape, dtype=torch.bool, device="cpu")[1:]  # one episode
    for ends in (steps.get(("next", "done"), None), id_changes(steps, 0)):
        within &= True if ends is None else ~per_pair(ends[:-1].bool())
    found, within[at] = torch.zeros_like(within[at]), False
    ahead = steps.get("steps_to_next_obs", None)  # in n-step rows, "next" may lie further on
    is_adjacent = torch.ones_like(within) if ahead is None else per_pair(ahead[:-1] == 1)
    for began, ended in _carried(steps):
        # NaN stands for an observation that was not kept.
        differs = (began[1:].to(ended.device) != ended[:-1]) & ~ended[:-1].isnan()
        differs = per_pair(differs) & is_adjacent
        if after_load or (within.any() and not differs[within].any()):
            found |= differs[at]
    return found


def cut_flags(following: TensorDictBase, keys: Any, cuts: Tensor | None) -> dict[Any, Tensor]:
    """The flags with which each step in `cuts` is done but bootstraps, as at a time limit."""
    done = find(following, keys.done)
    if not isinstance(done, Tensor) or done.dtype is not torch.bool:
        return {}
    flags = {}
    if find(following, keys.terminated) is None:
        flags[keys.terminated] = terminated_in(following, keys)
    if cuts is not None:
        flags[keys.done] = done | expand_as_right(cuts.to(done.device), done)
    return flags


@contextmanager
def lent_under_next(batch: TensorDictBase, entries: dict[Any, Tensor]) -> Iterator[TensorDictBase]:
    """`batch` with `entries` under "next" for a while, or a shallow copy if it is locked."""
    if not entries:
        yield batch
        return
    entries = {unravel_key(("next", key)): value for key, value in entries.items()}
    if batch.is_locked or batch.get("next").is_locked:
        copy = batch.copy().update(entries)
        yield copy.lock_() if batch.is_locked else copy
        return
    before = {key: batch.get(key, None) for key in entries}
    try:
        for key, value in entries.items():
            batch.set(key, value)
        yield batch
    finally:
        for key, value in before.items():
            if value is None:
                batch.pop(key, None)
            else:
                batch.set(key, value)
