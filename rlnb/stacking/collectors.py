"""The members' collectors as one: one recorded policy, and each member's own simulator."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf
from types import FunctionType
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.envs import set_exploration_type

from rlnb._internals.collectors import Insides
from rlnb._internals.containers import (
    batch_size_of,
    copy_containers,
    device_of,
    entries_of,
    new_tensordict,
)
from rlnb.explaining import Explanation, Reason
from rlnb.recording.cache import Cache
from rlnb.recording.capture import reasons_for
from rlnb.recording.signature import Arguments
from rlnb.rollouts import Collector
from rlnb.rollouts.batches.layout import conform, without_private
from rlnb.rollouts.recorded.memory import Inputs, leaves
from rlnb.rollouts.recorded.replayer import PAYBACK
from rlnb.rollouts.recorded.replaying import replay_steps
from rlnb.rollouts.recorded.step import RecordedStep
from rlnb.rollouts.stepping.job import NO_LOCK, Job
from rlnb.stacking.blocks import move_into_blocks, rows_of
from rlnb.stacking.functions import StackedCache
from rlnb.stacking.hiding import MembersDiffer, hidden_data
from rlnb.stacking.members import Members, blame
from rlnb.stacking.parts import KINDS, Each, call_each
from rlnb.stacking.reaching import walk
from rlnb.stacking.sharing import is_simulator

# Options that act on each batch in Python.
_OPTIONS = (
    *("postproc", "split_trajs", "return_same_td", "replay_buffer", "trajs_per_batch"),
    *("reset_at_each_iter", "pre_collect_hook", "post_collect_hook", "set_truncated"),
    "_compact_next_keys",
)
_STEPS_TO_SETTLE = 3  # after which a member has laid out its memory, if it can


class StackedStep(RecordedStep):
    """The members' fixed memory as rows of blocks, and their recorded parts as stacked ones."""

    def __init__(self, members: Members, own: Sequence[RecordedStep], compile: bool) -> None:
        self.members, self.own, first = members, own, own[0]
        groups = zip(*map(_fixed_tensors, own), strict=True)
        move_into_blocks([tensor.untyped_storage() for tensor in group] for group in groups)
        for each in own:
            each.view_as_arrays()
        self.inputs = Inputs.__new__(Inputs)
        self.inputs.tensors = leaves(rows_of_data(first.inputs.data, members.size))
        self.stepped = rows_of_data(first.stepped, members.size)
        self.sources, self.done_keys = first.sources, first.done_keys
        self.is_suspicious = any(each.is_suspicious or _may_draw(each.engine.env) for each in own)
        self.lock, self.misfit, self.is_pausing = NO_LOCK, None, False
        self.view_as_arrays()
        self.caches = []
        for caches in zip(*(each.caches for each in own), strict=True):
            alone = [partial(_call_alone, cache) for cache in caches]
            functions = [cache.function for cache in caches]
            self.caches.append(
                StackedCache(members, functions, alone, compile=compile, payback=PAYBACK)
            )
            self.caches[-1].hints.volatile = caches[0].hints.volatile

    def _simulator(self) -> Callable[[], None] | None:
        simulators: list[Any] = [each.simulate for each in self.own]
        if simulators[0] is None:
            return None

        def simulate() -> None:
            if self.is_suspicious:  # it may draw from the global generators, or edit anything
                self.members.touch()
                self.members.each(simulators)
            else:
                _call_all(simulators, range(len(simulators)))

        return simulate

    def _run(self, cache: Cache) -> None:
        if super()._run(cache) is not None:
            cause = "The keys, shapes or dtypes of the members' steps change from step to step."
            raise MembersDiffer(cause, "Have the policy and the env write the same at every step.")
        self.is_pausing = False  # the members' own caches have served


def _may_draw(env: Any) -> bool:
    """Whether a wrapper of Gymnasium's was given a function that names a random generator.

    A draw that this misses is not silent: `Members` sees it in the shared stream, and raises.
    """
    given = (value for each in walk([env]) if is_simulator(each) for value in vars(each).values())
    functions = [value for value in given if type(value) is FunctionType]
    return any("rand" in name for each in functions for name in each.__code__.co_names)


def _call_all(calls: list[Any], members: Sequence[int]) -> None:
    """For calls that leave the global generators alone, as Gymnasium's own envs do."""
    try:
        for call in calls:
            call()
    except Exception as error:
        blame(error, members[calls.index(call)])
        raise


def _call_alone(cache: Cache) -> Any:
    return cache.call(Arguments((), {}))


def _fixed_tensors(step: RecordedStep) -> list[torch.Tensor]:
    groups = step.inputs.data, step.acted, step.given, step.outcome, step.stepped
    return [tensor for data in groups if data is not None for tensor in leaves(data).values()]


def rows_of_data(first: Any, size: int) -> Any:
    """All the rows of the blocks that hold `first`, the first member's tensor or TensorDict."""
    if type(first) is not TensorDict:
        return rows_of(first, size)
    entries = {key: rows_of_data(value, size) for key, value in entries_of(first).items()}
    return new_tensordict(entries, torch.Size([size, *batch_size_of(first)]), device_of(first))


class _Collecting:
    """Takes the steps of all members together where it can, and else of each in turn."""

    def __init__(self, members: Members, collectors: Sequence[Any]) -> None:
        self.members, self.collectors = members, collectors
        self.reasons: list[Reason] = []
        self.step: StackedStep | None = None
        self.compile = False
        self.replayed = self._owed_batches = 0
        self._checked = [-1] * members.size

    def next_batch(self) -> Any:
        members, first = self.members, self.collectors[0]
        # The first member is always looked at, for what all have in common, such as their classes.
        if members.edits != self._checked or self._obstacles_of(first) or self._is_outdated():
            members.pay()
            self._look_at_members()
        if self.reasons:
            return call_each(members, [partial(each.next) for each in self.collectors], (), {})
        size = first.frames_per_batch * first.n_env
        frames = first._frames + self._owed_batches * size
        if frames >= first.total_frames:
            return None
        try:
            with torch.no_grad(), set_exploration_type(first.exploration_type):
                batch = self._take(first.frames_per_batch, frames < (first.init_random_frames or 0))
        except BaseException:
            for collector in self.collectors:
                collector._drop_batch()
            members.touch()
            raise
        self._owed_batches += 1
        members.owed[self] = self._count_batches
        self._checked = members.edits.copy()
        return hidden_data(without_private(batch) if first._has_private_keys else batch)

    def _is_outdated(self) -> bool:
        return bool(self.step and self.step.own[0].engine.direct is not self.step.own[0].direct)

    def _count_batches(self) -> None:
        batches, self._owed_batches = self._owed_batches, 0
        for collector in self.collectors:
            frames = batches * collector.frames_per_batch * collector.n_env
            collector._iter += batches
            collector._record_stepped_frames(frames)
            Insides(collector).count_frames(frames)

    def _obstacles_of(self, collector: Any) -> list[Reason]:
        if (
            collector.closed
            or collector._was_interrupted
            or collector._frames >= collector.total_frames
        ):
            return [_RESTING]
        found = collector._obstacles()
        for name in (
            name for name in _OPTIONS if getattr(collector, name, None) not in (None, False, (), [])
        ):
            found.append(Reason(name, "It works on each member's batch.", "Do that in the loop."))
        return found or (
            []
            if collector._current_loop() is collector._loop and collector._layout is not None
            else [_RESTING]
        )

    def _look_at_members(self) -> None:
        collectors = self.collectors
        self.reasons = next(filter(None, map(self._obstacles_of, collectors)), [])
        if not self.reasons and len(set(map(_schedule_of, collectors))) > 1:
            cause = "The members' collectors differ in their frames, or in how they explore."
            self.reasons = [Reason("collector", cause, "Give all of them the same.")]
        if self.reasons:
            return
        for replayer in (each._loop.replayer for each in collectors):
            if replayer.capture is None:  # in a stack, recording always pays
                replayer.capture = True
        if not self._resume(range(len(collectors))):
            replayer = collectors[0]._loop.replayer
            self.reasons = replayer.obstacles(Insides(collectors[0]).pending) + replayer._refusals

    def _resume(self, chosen: Any) -> bool:
        """Have these members' next inputs in their fixed memory, if that is still the stack's."""
        for member in chosen if self.step else ():
            insides, own = Insides(self.collectors[member]), self.step.own[member]  # type: ignore[union-attr]
            if insides.collector._loop.replayer.recorded is not own or not own.resume_from(
                insides.pending
            ):
                self.step = None
                break
            insides.pending = copy_containers(own.inputs.data)
        return self.step is not None

    def _take(self, steps: int, at_random: bool) -> Any:
        pieces, tries = [], 0
        if self.collectors[0]._loop.replayer.at_random != at_random:
            self.step = None
        while steps:
            if self.step is not None:
                pieces.append(self._together(self.step, steps))
            else:
                tries += 1
                pieces.append(self._in_turn(1 if tries <= _STEPS_TO_SETTLE else steps, at_random))
                self._connect()
            steps -= pieces[-1].shape[-1]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)

    def _in_turn(self, steps: int, at_random: bool) -> Any:
        def take(collector: Any) -> Any:
            insides = Insides(collector)
            job = _job(collector, steps, at_random)
            batch, insides.pending = collector._loop.run(insides.pending, job)
            return conform(batch, collector._layout)

        self.members.touch()
        return torch.stack(self.members.each([partial(take, each) for each in self.collectors]))

    def _connect(self) -> None:
        own = [each._loop.replayer.recorded for each in self.collectors]
        if all(own) and len(set(map(_outline, own))) == 1:
            self.step = StackedStep(self.members, own, self.compile)
            self._layout = self.collectors[0]._layout.expand(
                len(own), *self.collectors[0]._layout.shape
            )
            self._resume(range(len(own)))

    def _together(self, step: StackedStep, steps: int) -> Any:
        batch, row, carried = step.lay_out(steps)
        filled, before = 0, min(cache.counts["replayed"] for cache in step.caches)
        step._distrust()
        while filled < steps and self.step is step:
            filled = replay_steps(step.step, row, carried, step.flags, filled, steps)
            ended = np.any([flag.reshape(len(flag), -1).any(1) for flag in step.flags], 0)
            if len(chosen := np.flatnonzero(ended).tolist()):
                self._restart(step, chosen)
        self.replayed += min(cache.counts["replayed"] for cache in step.caches) - before
        return conform(step.hand_out(batch, filled), self._layout)

    def _restart(self, step: StackedStep, chosen: list[int]) -> None:
        def restart(member: int) -> None:
            collector, own = self.collectors[member], step.own[member]
            data, job = copy_containers(own.inputs.data), _job(collector, 1, False)
            Insides(collector).pending = collector._loop._restart(data, own.stepped, job)

        restarts = [partial(restart, member) for member in chosen]
        is_gymnasiums = len(step.caches) == 1 and not step.is_suspicious  # all that a reset runs
        if is_gymnasiums:
            _call_all(restarts, chosen)
        else:
            self.members.each(restarts, chosen)
        self._resume(chosen)
        if not is_gymnasiums:
            for member in chosen:
                self.members.edits[member] += 1
            step._distrust()


_RESTING = Reason("collector", "It has ended, or was interrupted, or keeps no layout.")


def _job(collector: Any, steps: int, at_random: bool) -> Job:
    new_ids = Insides(collector).new_ids if collector.track_traj_ids else None
    return Job(steps, later=inf, at_random=at_random, new_ids=new_ids)


def _schedule_of(collector: Any) -> tuple[Any, ...]:
    names = "_frames total_frames frames_per_batch n_env init_random_frames exploration_type"
    return tuple(getattr(collector, name) for name in names.split())


def _outline(step: RecordedStep) -> Any:
    shapes = [(each.shape, each.dtype) for each in _fixed_tensors(step)]
    return *leaves(step.stepped), *shapes, len(step.caches), step.simulate is None


class StackedCollector(Each):
    __slots__ = ("collecting",)
    collecting: _Collecting

    def __init__(self, members: Members, values: Sequence[Any]) -> None:
        super().__init__(members, values)
        object.__setattr__(self, "collecting", _Collecting(members, values))

    def next(self) -> Any:
        return self._members.outside(self.collecting.next_batch)

    def __iter__(self) -> Iterator[Any]:
        while (batch := self.next()) is not None:
            yield batch

    def explanation(self) -> Explanation:
        collecting = self.collecting
        reasons = [each for each in collecting.reasons if each is not _RESTING]
        for cache in collecting.step.caches if collecting.step else ():
            reasons += reasons_for(cache.obstacles(), self._values[0].policy)
        facts = {"replayed": collecting.replayed}
        return Explanation("Collector", not reasons, tuple(reasons), facts)


KINDS.append(lambda value: StackedCollector if type(value) is Collector else None)
