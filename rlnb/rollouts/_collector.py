"""``Collector``: TorchRL's, with its loop over steps replaced by rlnb's."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl import collectors
from torchrl.envs import set_exploration_type
from torchrl.modules import RandomPolicy

from rlnb._internals.collectors import LOOP_METHODS, Insides, backend_of_context
from rlnb.explaining import Explanation, Reason
from rlnb.replay import mend_n_steps
from rlnb.rollouts.batches.copies import deep_copy
from rlnb.rollouts.batches.layout import conform, without_private
from rlnb.rollouts.loop import Loop
from rlnb.rollouts.recorded.memory import data_obstacles
from rlnb.rollouts.stepping import checks
from rlnb.rollouts.stepping.engine import Engine, move
from rlnb.rollouts.stepping.job import Job
from rlnb.rollouts.stepping.random_actions import followed_policy
from rlnb.rollouts.stepping.routes import forgets_when_copied
from rlnb.seeding import seed_if_unseeded
from rlnb.versions import outdated, untried

_BACKEND_OPTIONS = ("backend", "backend_options", "num_collectors", "sync")


class _ChoosesBackend(type(collectors.Collector)):  # type: ignore[misc]
    """TorchRL lets only its own class take ``backend`` and ``num_collectors``."""

    def __call__(cls, *args: Any, **options: Any) -> Any:
        if cls is Collector and untried():  # any private name may have changed
            options.pop("capture", None)
            return collectors.Collector(*args, **options)
        mend_n_steps(options.get("postproc"))
        if cls is not Collector:
            return super().__call__(*args, **options)
        chosen = {name: options.pop(name, None) for name in _BACKEND_OPTIONS}
        backend = chosen["backend"] or backend_of_context()
        if backend is None and chosen["num_collectors"] is not None:
            backend = "process"
        if backend not in (None, "direct"):
            capture = options.pop("capture", None)
            checks.check_capture(capture)
            if "collector_class" not in (chosen["backend_options"] or {}):
                options.setdefault("collector_class", _WORKERS[capture])
            return collectors.Collector(*args, **chosen, **options)
        if chosen["num_collectors"] not in (None, 1) or chosen["backend_options"]:
            raise ValueError("num_collectors and backend_options need a backend such as 'process'.")
        if chosen["sync"] is not None:
            raise ValueError("sync is for several collectors. Pass num_collectors too.")
        return super().__call__(*args, **options)


class Collector(collectors.Collector, metaclass=_ChoosesBackend):
    """``torchrl.collectors.Collector``, with the same arguments, methods and batches, sooner.

    An option that rlnb's loop does not cover runs TorchRL's; ``rlnb.explain(collector)`` names it.
    After an error or an interrupt it can be iterated again: the unfinished batch is dropped and
    new episodes begin. It can be pickled while it runs, and the copy goes on from the same step.

    Args:
        capture: whose code may be recorded once and then replayed. None: torch's and TorchRL's.
            True: yours too, in the policy, the transforms and a torch env. False: nobody's.
    """

    capture: bool | None = None
    _loop: Loop | None = None
    _policy: Any = None  # that the loop was made for
    _last_explanation: Explanation | None = None
    _was_interrupted = _buffer_is_shrunk = False

    def __init__(
        self, create_env_fn: Any, policy: Any = None, *, capture: bool | None = None, **options: Any
    ) -> None:
        checks.check_capture(capture)
        checks.check_policy(policy)
        if isinstance(create_env_fn, (list, tuple)):
            if len(create_env_fn) != 1:
                raise ValueError("One collector steps one env. For several, pass num_collectors.")
            (create_env_fn,) = create_env_fn
        if capture is not None:
            self.capture = capture
        self._draws_from_env = (policy is None and options.get("policy_factory") is None) or (
            type(policy) is RandomPolicy and policy.action_spec is None
        )
        super().__init__(create_env_fn, policy, **options)
        Insides(self).link()
        if not self._obstacles():
            self._current_loop()  # so that any later change of the env is seen as one

    def _make_carrier(self) -> None:
        """TorchRL calls this for the first reset, and rlnb whenever it starts again."""
        seed_if_unseeded(self.env)
        super()._make_carrier()

    def _obstacles(self) -> list[Reason]:
        """The options that send each batch through TorchRL's own loop."""
        found = list(filter(None, [outdated(LOOP_METHODS)]))
        if self.compiled_policy or self.cudagraphed_policy:
            name = "compile_policy" if self.compiled_policy else "cudagraph_policy"
            cause = "TorchRL's loop calls a compiled policy."
            found.append(Reason(name, cause, "Leave it out, and rlnb records the policy."))
        if self.interruptor is not None:
            cause = "TorchRL's loop asks it after every step."
            found.append(Reason("interruptor", cause, "Leave out preemptive_threshold."))
        if not self.extend_buffer and Insides(self).fills_replay_buffer:
            cause = "TorchRL's loop adds each step to the replay buffer."
            found.append(Reason("extend_buffer=False", cause, "Pass extend_buffer=True."))
        devices = {self.policy_device, self.env_device, self.storing_device} - {None}
        if len(devices) > 1 or (self.env_device is None and any(d.type != "cpu" for d in devices)):
            cause = "TorchRL's loop moves each step between the policy, the env and the storage."
            found.append(Reason("devices", cause, "Pass one device for all three."))
        return found

    def _explanation(self) -> Explanation:
        if self._last_explanation is not None:
            return self._last_explanation
        if obstacles := tuple(self._obstacles()):
            facts = {"each step calls": "TorchRL's loop"}
            return Explanation(type(self).__name__, False, obstacles, facts)
        # The loop of the last batch. A closed env must not be looked at: that might open it.
        loop = self._loop or self._current_loop()
        return loop.replayer.explanation(self, Insides(self).pending)

    def _current_loop(self) -> Loop:
        insides, loop = Insides(self), self._loop
        if loop is None or loop.engine.env is not self.env or self._policy is not insides.policy:
            self._policy = insides.policy
            policy = followed_policy(insides.policy, self.env, self._draws_from_env)
            loop = self._loop = Loop(Engine(self.env, policy, is_kept=True), self.capture)
            self._lay_out(insides)
        if loop.needs_reset(insides.pending):
            insides.start_again()
            insides.lay_out_again()
            self._lay_out(insides)
        return loop

    @torch.compiler.disable
    def rollout(self) -> TensorDictBase:
        """Take the steps of one batch."""
        insides = Insides(self)
        try:
            if self._was_interrupted:
                insides.start_again()
                self._was_interrupted = False
            if self._buffer_is_shrunk and (self.return_same_td or self._obstacles()):
                insides.buffer, self._buffer_is_shrunk = deep_copy(insides.buffer), False
            if self._obstacles():
                if self._loop is not None:  # its unset flags are one shared tensor
                    self._loop, insides.pending = None, deep_copy(insides.pending)
                return super().rollout()
            with torch.no_grad():
                return self._take_steps(insides)
        except BaseException as error:
            self._drop_batch()
            if not self.closed:
                checks.recover(self.env, error)
            raise

    def _drop_batch(self) -> None:
        """The env has run ahead of the data that was handed out, so new episodes must begin."""
        self._was_interrupted = True
        Insides(self).forget_iterator()

    def _take_steps(self, insides: Insides) -> TensorDictBase:
        if self.pre_collect_hook is not None:
            self.pre_collect_hook()
        if self.reset_at_each_iter:
            insides.reset_for_batch()
        loop = self._current_loop()
        job = Job(
            self.frames_per_batch,
            later=insides.frames_left / self.n_env - self.frames_per_batch,
            at_random=insides.plays_at_random(),
            new_ids=insides.new_ids if self.track_traj_ids else None,
            lock=insides.weight_lock,
        )
        data = insides.pending
        if self.policy_device is not None:  # no tensor moves, or this would be TorchRL's loop
            data = move(data, self.policy_device)
        with set_exploration_type(self.exploration_type):
            batch, insides.pending = loop.run(data, job)
        buffer = insides.buffer
        if buffer is None:
            batch = move(batch, self.storing_device)
        else:
            batch = conform(batch, self._layout)
            if self.return_same_td:
                batch = buffer.update(batch, inplace=True)
        return insides.finish_rollout(batch)

    def _lay_out(self, insides: Insides) -> None:
        buffer = insides.buffer
        self._layout, self._has_private_keys = None, True
        if buffer is None:
            return
        self._layout = layout = buffer[..., 0].clone()
        self._has_private_keys = set(layout.keys(True)) != set(without_private(layout).keys(True))
        if not self.return_same_td and not data_obstacles(layout):
            # Each batch gets memory of its own, so one step of TorchRL's buffer is enough.
            insides.buffer = layout.unsqueeze(-1).expand(buffer.shape).refine_names(*buffer.names)
            self._buffer_is_shrunk = True

    def iterator(self) -> Iterator[TensorDictBase]:
        """As TorchRL's, which must copy each batch. rlnb's loop makes a new one anyway."""
        insides = Insides(self)
        mend_n_steps(self.postproc)
        if self.return_same_td or self.replay_buffer is not None or outdated(LOOP_METHODS):
            yield from super().iterator()
            return
        while insides.begin_iteration():
            batch = self.rollout()
            insides.count_frames(frames := batch.numel())
            try:
                batch = self._hand_out(batch)
            except BaseException:
                insides.count_frames(-frames)
                raise
            yield batch

    def _hand_out(self, batch: TensorDictBase) -> TensorDictBase:
        is_general, has_postproc = self._loop is None, self.postproc is not None
        if is_general or has_postproc or self._has_private_keys or self.split_trajs:
            batch = Insides(self).postprocess(batch)
        # TorchRL's loop reuses its buffer, and a postproc may return tensors that it keeps.
        if is_general or has_postproc:
            batch = batch.clone()
        if self.post_collect_hook is not None:
            self.post_collect_hook(batch)
        return batch

    def __iter__(self) -> Iterator[TensorDictBase]:
        try:
            yield from Insides(self).batches()
        except GeneratorExit:  # the caller has left its loop
            raise
        except BaseException:
            self._drop_batch()
            raise

    def load_state_dict(self, state_dict: Any, **options: Any) -> None:
        """As TorchRL's, also for a collector whose policy is a function or None."""
        with Insides(self).loading(state_dict) as state:
            super().load_state_dict(state, **options)

    def reset(self, index: Any = None, **kwargs: Any) -> None:
        """Begin new episodes in all envs, or in those that ``index`` selects."""
        insides = Insides(self)
        if self._was_interrupted:
            insides.start_again()
            self._was_interrupted = False
        # TorchRL writes into the pending step, whose flags may be one shared tensor here.
        insides.pending = insides.pending.clone()
        super().reset(index, **kwargs)

    def shutdown(self, *args: Any, **kwargs: Any) -> None:
        """Close the env, and free the recordings."""
        if not self.closed and self._loop is not None:
            self._last_explanation = self._explanation()
        super().shutdown(*args, **kwargs)
        self._loop = self._layout = None

    def __getstate__(self) -> dict[str, Any]:
        # The loop holds closures over this env, so a copy makes its own.
        return {**Insides(self).saved_state(), "_loop": None, "_layout": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if not self.closed:
            Insides(self).after_copy()
            self._was_interrupted |= forgets_when_copied(self.env)


class _CapturingCollector(Collector):
    """``capture=True`` for a worker process, whose collector is built without that argument."""

    capture = True


class _NeverCapturingCollector(Collector):
    capture = False


_WORKERS = {None: Collector, True: _CapturingCollector, False: _NeverCapturingCollector}


def _full_signature() -> inspect.Signature:
    """TorchRL's arguments and ``capture``, for ``help`` and for configuration tools."""
    *named, rest = inspect.signature(collectors.Collector.__init__).parameters.values()
    return inspect.Signature(
        [*named, inspect.signature(Collector.__init__).parameters["capture"], rest]
    )


Collector.__init__.__signature__ = _full_signature()  # type: ignore[attr-defined]
