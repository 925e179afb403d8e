"""The buffer that builds its own prioritized sampler."""

from typing import Any

from torchrl import data as torchrl

from rlnb.replay._buffers import TensorDictReplayBuffer
from rlnb.replay._prioritized import PrioritizedSampler


class TensorDictPrioritizedReplayBuffer(
    torchrl.TensorDictPrioritizedReplayBuffer, TensorDictReplayBuffer
):
    """TorchRL's ``TensorDictPrioritizedReplayBuffer``, around `rlnb.PrioritizedSampler`."""

    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        storage: Any = None,
        sampler_device: Any = None,
        sync: bool = True,
        reduction: str = "max",
        compilable: bool = False,
        **options: Any,
    ) -> None:
        # TorchRL's constructor is passed over: it builds the sampler that needs compiled code.
        storage = self._maybe_make_storage(storage, compilable=compilable)
        if not sync and storage.ndim != 1:
            raise ValueError(f"{type(self).__name__} only supports 1-D storages when sync=False.")
        sampler = PrioritizedSampler(
            storage.max_size, alpha, beta, eps, reduction=reduction, device=sampler_device
        )
        # Without sync, writers in other processes see a uniform sampler, and the learner this one.
        self._sync = sync
        self._prioritized_sampler = None if sync else sampler
        self._prioritized_sampler_write_count = 0
        TensorDictReplayBuffer.__init__(
            self,
            storage=storage,
            sampler=sampler if sync else None,
            compilable=compilable,
            **options,
        )
