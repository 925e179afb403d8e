"""Keeping the last episode of a loaded buffer apart from the steps that are written next."""

from typing import Any

import torch
from tensordict import TensorDict

from rlnb._internals.replay import newest_row_of, stored_in
from rlnb.boundaries import IDS, jumps


def close_episodes_before(index: Any, storage: Any, traj_key: Any) -> bool:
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
    is_old = torch.ones(length, dtype=torch.bool).index_fill_(0, rows, False)
    if not is_old[last := (first - 1) % length]:
        return True
    earlier, later = stored[last], stored[first]
    gaps = jumps(earlier, later)
    done = earlier.get(("next", "done"), None)
    if done is not None:
        gaps &= ~done.reshape(*gaps.shape, -1).all(-1).cpu()
    if (ahead := earlier.get("steps_to_next_obs", None)) is not None:
        gaps &= (ahead.reshape(gaps.shape) == 1).cpu()  # otherwise "next" lies further on
    found = (stored.get(key, None) for key in (traj_key, IDS, "episode") if key is not None)
    ids = next((column for column in found if column is not None), None)
    if ids is not None and ids.ndim == storage.ndim:
        # A new collector counts from 0 again, so the old episode may need another number.
        ids, same = ids[:length], (ids[last] == ids[first]) & gaps.to(ids.device)
        is_old = is_old.to(ids.device).view(-1, *[1] * gaps.ndim)
        if same.any():
            ids[is_old & same & (ids == ids[last])] += ids.max() + 1
            gaps = same.cpu()
        else:
            return True
    if gaps.any() and done is not None and ("next", "terminated") in earlier:
        for key in ("done", "truncated"):
            if (flags := earlier.get(("next", key), None)) is not None:
                flags[gaps.to(flags.device)] = True
    return True
