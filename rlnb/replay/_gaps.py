"""Keeping a buffer's last episode apart from the steps that a restarted run writes next."""

from typing import Any

import torch
from tensordict import TensorDict

from rlnb._internals.replay import newest_row_of, stored_in
from rlnb.boundaries import IDS, NEARBY, follows_on, jumps


def may_reuse_an_id(index: Any, ids: torch.Tensor | None) -> bool:
    """Whether the write to `index` goes on with an id that every new collector begins with."""
    if isinstance(index, torch.Tensor) and index.numel():
        index = int(index[(0,) * index.ndim])
    if ids is None or not isinstance(index, int):
        return False
    if ids.ndim == 1:  # the usual case, at the least cost
        return ids[index].item() == 0 and ids[index - 1].item() == 0
    return bool(((ids[index] == ids[index - 1]) & (ids[index] < ids.shape[1])).any())


def close_episodes_before(index: Any, storage: Any, traj_key: Any, after_load: bool) -> bool:
    """End each stored episode that the rows just written to `index` do not continue.

    It is marked in the storage, so every later save keeps it. False if this was no such write.
    """
    stored = stored_in(storage)
    if type(stored) is not TensorDict or storage.ndim > 2:
        return True
    if not isinstance(index, (int, torch.Tensor)):
        return False
    rows = torch.as_tensor(index).cpu()
    rows = rows.reshape(-1) if storage.ndim == 1 else rows.reshape(-1, 2)[:, 0]
    if not len(rows) or newest_row_of(storage) != int(rows[-1]):
        return False
    first, length = int(rows[0]), storage.shape[0]
    written = len(rows) // stored.shape[1 : storage.ndim].numel()
    before, last = min(length - written, NEARBY), (first - 1) % length
    if before <= 0 or follows_on(stored, last, first):
        return True
    around = torch.arange(first - before, first + min(written, NEARBY)) % length
    gaps = jumps(stored[around], before - 1, after_load)
    if not gaps.any():
        return True
    earlier = stored[last]
    found = (stored.get(key, None) for key in (traj_key, IDS, "episode") if key is not None)
    ids = next((column for column in found if column is not None), None)
    if ids is not None and ids.ndim == storage.ndim:
        # A new collector counts from 0 again, so the old episode may need another number.
        ids, same = ids[:length], (ids[last] == ids[first]) & gaps.to(ids.device)
        is_old = torch.ones(length, dtype=torch.bool).index_fill_(0, rows, False)
        is_old = is_old.to(ids.device).view(-1, *[1] * gaps.ndim)
        if same.any():
            ids[is_old & same & (ids == ids[last])] += ids.max() + 1
            gaps = same.cpu()
        else:
            return True
    done = earlier.get(("next", "done"), None)
    if done is not None and ("next", "terminated") in earlier:
        gaps &= ~done.reshape(*gaps.shape, -1).all(-1).cpu()
        for key in ("done", "truncated") if gaps.any() else ():
            if (flags := earlier.get(("next", key), None)) is not None:
                flags[gaps.to(flags.device)] = True
    return True
