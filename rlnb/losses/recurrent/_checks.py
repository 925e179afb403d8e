"""Tell a batch of sequences from shuffled transitions, and from slices that are not marked."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlnb.losses.recurrent._layout import Layout
from rlnb.losses.recurrent._readers import Path

# Shuffling breaks nearly every pair of neighbours, so a few of them tell.
PAIRS = 16
TRAJECTORY_KEYS: list[Path] = [("collector", "traj_ids"), ("traj_ids",)]


def broken_by(batch: TensorDictBase, layout: Layout, inputs: Iterable[Path]) -> Path | None:
    """A key that shows neighbours within a sequence not to be consecutive steps, if any."""
    if len(layout) == layout.size:
        return None
    for key in TRAJECTORY_KEYS:
        if _changes_within_a_sequence(batch.get(key, None), layout):
            return key
    if batch.get("steps_to_next_obs", None) is not None:  # an n-step batch looks further ahead
        return None
    for key in inputs:
        if _mostly_jumps(batch.get(("next", *key), None), batch.get(key, None), batch.ndim, layout):
            return key
    return None


def _changes_within_a_sequence(ids: object, layout: Layout) -> bool:
    if not isinstance(ids, Tensor) or ids.numel() != layout.size:
        return False
    flat = ids.reshape(-1)
    return not torch.equal(flat, flat[_openers(layout).to(flat.device)])


def _mostly_jumps(ending: object, beginning: object, batch_dims: int, layout: Layout) -> bool:
    """Whether most steps begin with another value than the step before them ended on."""
    if not (isinstance(ending, Tensor) and isinstance(beginning, Tensor)):
        return False
    if ending.shape != beginning.shape:
        return False
    earlier, later = _neighbours(layout)
    ended = ending.flatten(0, batch_dims - 1).index_select(0, earlier)
    began = beginning.flatten(0, batch_dims - 1).index_select(0, later)
    if torch.equal(ended, began):
        return False
    differs = (ended != began) & ~ended.isnan()  # NaN stands for an observation that was not kept
    return bool(2 * differs.reshape(len(later), -1).any(1).sum() > len(later))


@lru_cache(maxsize=1)
def _openers(layout: Layout) -> Tensor:
    """For each step, the first step of its sequence."""
    return layout.index(np.repeat(layout.starts, layout.lengths))


@lru_cache(maxsize=1)
def _neighbours(layout: Layout) -> tuple[Tensor, Tensor]:
    """Some pairs of consecutive steps, spread over the batch."""
    followers = np.flatnonzero(layout.times)
    later = followers[:: max(1, len(followers) // PAIRS)]
    return layout.index(later - 1), layout.index(later)
