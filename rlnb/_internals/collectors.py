"""The private parts of TorchRL's ``Collector``, under names that rlnb's subclass can use."""

import sys
from contextlib import AbstractContextManager
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.collectors import Collector

__all__ = ["Insides", "backend_of_context"]


def backend_of_context() -> str | None:
    """The backend that an enclosing ``service_backend`` block has chosen."""
    return sys.modules[Collector.__module__]._get_service_backend()


class Insides:
    """A view of one collector's state, and the steps of its ``rollout`` and ``iterator``."""

    def __init__(self, collector: Collector) -> None:
        self.collector: Any = collector

    @property
    def pending(self) -> TensorDictBase:
        """The input of the next step."""
        return self.collector._carrier

    @pending.setter
    def pending(self, data: TensorDictBase) -> None:
        self.collector._carrier = (
            data.clear_device_()
            if self.collector._carrier_has_no_device and data.device is not None
            else data
        )

    @property
    def policy(self) -> Any:
        """The policy as it is called: on its device, and taking a TensorDict."""
        return self.collector._wrapped_policy

    @property
    def buffer(self) -> TensorDictBase | None:
        """The batch that TorchRL stacks every rollout into, if it keeps one."""
        return self.collector._final_rollout if self.collector._use_buffers else None

    @buffer.setter
    def buffer(self, batch: TensorDictBase) -> None:
        self.collector._final_rollout = batch

    @property
    def weight_lock(self) -> AbstractContextManager[Any]:
        """Held while another thread replaces the policy's weights."""
        return self.collector._weight_update_lock

    @property
    def fills_replay_buffer(self) -> bool:
        return self.collector.replay_buffer is not None and not self.collector._ignore_rb

    @property
    def frames_left(self) -> float:
        return self.collector.total_frames - self.collector._frames

    def plays_at_random(self) -> bool:
        return self.collector._should_use_random_frames()

    def new_ids(self, count: int, device: Any) -> Tensor:
        return self.collector._traj_pool.get_traj_and_increment(count, device=device)

    def reset_for_batch(self) -> None:
        self.pending.update(self.collector.env.reset())
        self.collector._start_new_trajectories()

    def start_again(self) -> None:
        """Begin new episodes, whatever state the old ones were left in."""
        self.collector._flush_trajectory_assembly()
        self.collector._make_carrier()

    def lay_out_again(self) -> None:
        self.collector._maybe_make_final_rollout(make_rollout=self.collector._use_buffers)

    def finish_rollout(self, batch: TensorDictBase) -> TensorDictBase:
        collector = self.collector
        collector._record_stepped_frames(batch.numel())
        if collector._compact_next_keys:
            batch = batch.exclude(*collector._compact_next_keys)
        return collector._maybe_set_truncated(batch) if collector._truncated_keys else batch

    def begin_iteration(self) -> bool:
        """Count one more batch, unless all frames have been collected."""
        collector = self.collector
        if collector._frames >= collector.total_frames:
            return False
        collector._iter += 1
        return True

    def count_frames(self, frames: int) -> None:
        """The last frame closes the env."""
        self.collector._increment_frames(frames)

    def postprocess(self, batch: TensorDictBase) -> TensorDictBase:
        """Split trajectories, call ``postproc``, and drop the keys that begin with "_"."""
        with self.weight_lock:
            return self.collector._postproc(batch)

    def batches(self) -> Any:
        """What ``__iter__`` yields from. TorchRL's own shuts the collector down on any error."""
        collector = self.collector
        collector._iteration_started = True
        whole_episodes = collector.trajs_per_batch is not None or (
            collector.replay_write_mode == "trajectory"
            and not getattr(collector, "_trajectory_writes_in_workers", False)
        )
        return collector._iter_by_trajectories() if whole_episodes else collector.iterator()

    def forget_iterator(self) -> None:
        """Let ``next()`` begin a new iterator, after an error has ended its own."""
        self.collector._iterator = None
