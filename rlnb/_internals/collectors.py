"""The private parts of TorchRL's ``Collector``, under names that rlnb's subclass can use."""

import sys
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl.collectors import Collector

from rlnb._internals.methods import Methods

__all__ = ["LOOP_METHODS", "Insides", "backend_of_context"]

LOOP_METHODS = Methods({Collector: "rollout iterator _update_traj_ids"})


class _Unsaved(weakref.ref):
    """A weak reference that does not keep its holder from being pickled. A copy holds None."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(None), ()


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

    def link(self) -> None:
        """Point the env at the collector, and that at its policy, in a way that pickles."""
        collector = self.collector
        collector.env._collector = _Unsaved(collector)
        known = collector._orig_policy_ref
        policy = collector.policy if known is None else known()
        collector._orig_policy_ref = _Unsaved(policy) if isinstance(policy, nn.Module) else None

    def saved_state(self) -> dict[str, Any]:
        """Its attributes, without the iterator, the lock and the thread that no copy can share."""
        state = {**vars(self.collector), "_iterator": None}
        state.pop("_weight_update_lock", None)
        state.pop("_thread", None)
        if "_carrier" in state:  # its flags may be one shared tensor, its arrays views of the env's
            state["_carrier"] = self.pending.clone()
        return state

    def after_copy(self) -> None:
        """`pickle` gives each view of a weight memory of its own."""
        collector = self.collector
        self.link()
        if isinstance(policy := collector._wrapped_policy_uncompiled, nn.Module):
            collector.policy_weights = TensorDict.from_module(policy, as_module=True).data

    @contextmanager
    def loading(self, state: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """TorchRL saves nothing for a policy that is no module, and then demands it on loading."""
        own = vars(self.collector)
        if "_policy_w_state_dict" in own or "policy_state_dict" in state:
            yield state
            return
        own["_policy_w_state_dict"] = nn.Module()
        try:
            yield {**state, "policy_state_dict": {}}
        finally:
            del own["_policy_w_state_dict"]
