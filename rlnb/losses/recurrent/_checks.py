"""Tell a batch of sequences from a batch of shuffled transitions."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlnb.losses.recurrent._layout import Layout
from rlnb.losses.recurrent._readers import Path

# Shuffling breaks nearly every pair of neighbours, so a few of them tell.
PAIRS = 16
TRAJECTORY_KEYS = (("collector", "traj_ids"), ("traj_ids",))


def broken_by(batch: TensorDictBase, layout: Layout, inputs: Iterable[Path]) -> Path | None:
    """A key that shows most neighbours within a sequence not to be consecutive steps, if any."""
    followers = np.flatnonzero(layout.times)
    if not len(followers):
        return None
    after = followers[np.linspace(0, len(followers) - 1, min(PAIRS, len(followers)), dtype=int)]
    earlier, later = layout.index(after - 1), layout.index(after)
    pairs = [(key, key) for key in TRAJECTORY_KEYS]
    if "steps_to_next_obs" not in batch:  # an n-step batch looks further ahead
        pairs += [(("next", *key), key) for key in inputs]
    for ending_key, key in pairs:
        ending, beginning = batch.get(ending_key, None), batch.get(key, None)
        if not (isinstance(ending, Tensor) and isinstance(beginning, Tensor)):
            continue
        if ending.shape != beginning.shape:
            continue
        ending = _steps(ending, earlier, batch.ndim)
        beginning = _steps(beginning, later, batch.ndim)
        if torch.equal(ending, beginning):
            continue
        # NaN stands for an observation that was not kept.
        differs = (ending != beginning) & ~ending.isnan()
        if 2 * int(differs.reshape(len(after), -1).any(1).sum()) > len(after):
            return key
    return None


def _steps(tensor: Tensor, numbers: Tensor, batch_dims: int) -> Tensor:
    return tensor.detach().flatten(0, batch_dims - 1)[numbers]
