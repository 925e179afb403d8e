"""The buffers for TensorDicts, which carry their row numbers and priorities as entries."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, is_tensorclass
from torch.compiler import is_compiling
from torchrl import data as torchrl

from rlnb._internals.containers import entries_of, new_like
from rlnb._internals.replay import BUFFER_METHODS, has_transforms
from rlnb.replay._arrays import as_array
from rlnb.replay._buffers import ReplayBuffer, Sample
from rlnb.replay._checks import check_priorities
from rlnb.replay._entries import attach
from rlnb.replay._prioritized import PrioritizedSampler
from rlnb.versions import outdated


class TensorDictReplayBuffer(torchrl.TensorDictReplayBuffer, ReplayBuffer):
    """TorchRL's ``TensorDictReplayBuffer``, on the fast path of `rlnb.ReplayBuffer`."""

    def sample(
        self,
        batch_size: int | None = None,
        return_info: bool = False,
        include_info: bool | None = None,
        **wait: Any,
    ) -> Any:
        size = self._size_for_fast_sample(batch_size)
        if size is None or wait or include_info is not None:
            return super().sample(batch_size, return_info, include_info=include_info, **wait)
        batch, info = self._next_sample(size)
        if isinstance(batch, TensorDictBase):
            attach(batch, info, self._storage.device)
        elif not is_tensorclass(batch):
            raise RuntimeError("Cannot include info in non-tensordict data")
        return (batch, self._on_storage_device(info)) if return_info else batch

    def _sample(self, batch_size: int) -> Sample:
        return self._gather_sample(batch_size) or super()._sample(batch_size)

    def extend(self, tensordicts: Any, *, update_priority: bool | None = None) -> torch.Tensor:
        if self._is_plain(tensordicts):
            return super()._extend(new_like(tensordicts, entries_of(tensordicts).copy()))
        if update_priority is not False:
            self._check_priorities(tensordicts)
        return super().extend(tensordicts, update_priority=update_priority)

    def add(self, data: Any) -> Any:
        if self._is_plain(data) and not isinstance(self._sampler, torchrl.PrioritizedSampler):
            return super()._add(new_like(data, entries_of(data).copy()))
        self._check_priorities(data)
        if has_transforms(self._transform) and self._n_step_transforms():  # they need a time axis
            rows = self.extend(data.unsqueeze(-1))
            return int(rows[0]) if rows.shape == (1,) else rows
        return super().add(data)

    def _is_plain(self, data: Any) -> bool:
        """Whether `data` has only to be written: no transform sees it, and it has no priority."""
        if type(data) is not TensorDict or is_compiling() or not self._initialized:
            return False
        if outdated(BUFFER_METHODS):
            return False
        key = self.priority_key
        has_priority = key in entries_of(data) if type(key) is str else key in data
        return not has_priority and not has_transforms(self._transform)

    def _check_priorities(self, data: Any) -> None:
        """TorchRL sets the priorities of new rows after it has written them, which is too late."""
        if is_compiling() or not isinstance(data, TensorDictBase):
            return
        if isinstance(self.sampler, torchrl.PrioritizedSampler):
            priorities = data.get(self.priority_key, None)
            if priorities is not None:
                check_priorities(as_array(priorities), f"The entry {self.priority_key!r}")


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
        options.update(storage=storage, sampler=sampler if sync else None, compilable=compilable)
        TensorDictReplayBuffer.__init__(self, **options)
