"""Replay buffers and samplers: subclasses of TorchRL's, on TorchRL's own storages."""

from rlnb.replay import _explaining  # noqa: F401  (it registers the buffers with `explain`)
from rlnb.replay._buffers import ReplayBuffer
from rlnb.replay._n_steps import mend_n_steps as mend_n_steps
from rlnb.replay._prioritized import PrioritizedSampler
from rlnb.replay._prioritized_slices import PrioritizedSliceSampler
from rlnb.replay._slices import SliceSampler
from rlnb.replay._tensordict_buffers import (
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)

__all__ = [
    "PrioritizedSampler",
    "PrioritizedSliceSampler",
    "ReplayBuffer",
    "SliceSampler",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
]
