"""Choosing the steps that are taken in fixed memory, where a cache can replay them."""

from collections.abc import Callable
from typing import Any

from numpy import count_nonzero
from tensordict import TensorDictBase

from rlnb._internals.containers import copy_containers
from rlnb.explaining import Explanation, Reason
from rlnb.recording.back_off import BackOff
from rlnb.recording.capture import reasons_for
from rlnb.recording.switch import why_replay_is_off
from rlnb.rollouts.batches.copies import deep_copy
from rlnb.rollouts.batches.rows import Rows
from rlnb.rollouts.recorded.memory import data_obstacles
from rlnb.rollouts.recorded.obstacles import env_obstacles, policy_obstacles
from rlnb.rollouts.recorded.replaying import replay_steps
from rlnb.rollouts.recorded.step import CHANGING, RecordedStep
from rlnb.rollouts.stepping.engine import Engine, Transition, move
from rlnb.rollouts.stepping.job import Job

# (the next input, the row in which an episode ended, the job) -> the next input after the resets
Restart = Callable[[TensorDictBase, TensorDictBase, Job], TensorDictBase]

PAYBACK = 400  # the steps that it takes a recording to save what it cost
BARE = 8  # times as many if the policy runs as bare tensor operations even without one
_FIRST_PIECE = 256  # steps


class Replayer:
    """The loop calls `take` before each step of its own."""

    def __init__(self, engine: Engine, capture: bool | None) -> None:
        self.engine, self.capture = engine, capture
        self._replayed_before = 0  # in memory that has been given up
        self.recorded: RecordedStep | None = None
        self._begin(at_random=False)

    def _begin(self, at_random: bool) -> None:
        self._give_up([])
        call = self.engine.call_policy
        is_bare = at_random or call is None or call.program.is_bare
        self.at_random, self._asked = at_random, 0
        self.payback = PAYBACK * BARE if is_bare and not self.capture else PAYBACK
        self._back_off = BackOff(max(1, PAYBACK))  # from laying out memory that is of no use

    def _give_up(self, refusals: list[Reason]) -> None:
        self._replayed_before, self.recorded, self._refusals = self.replayed, None, refusals

    @property
    def replayed(self) -> int:
        """How many steps it has replayed whole."""
        caches = self.recorded.caches if self.recorded else ()
        return self._replayed_before + min((c.counts["replayed"] for c in caches), default=0)

    def obstacles(self, data: TensorDictBase | None) -> list[Reason]:
        """What is known, without trying, to keep a step from being recorded."""
        found = policy_obstacles(self.engine, self.capture)
        found += env_obstacles(self.engine, self.capture)
        return list(dict.fromkeys(found + ([] if data is None else data_obstacles(data))))

    def explanation(self, subject: Any, data: TensorDictBase | None) -> Explanation:
        reasons = self.obstacles(data) + self._refusals
        for cache in self.recorded.caches if self.recorded else ():
            reasons += reasons_for(cache.obstacles(), self.engine.policy or self.engine.env)
        if off := why_replay_is_off():
            reasons.append(Reason("replay", off))
        is_fast, facts = not reasons, dict[str, Any]({"each step calls": self.engine.route.calls})
        if subject is not self.engine.env:
            facts["steps replayed whole"] = self.replayed
            if is_fast and not self.replayed:
                cause = (
                    f"A step is recorded only if {self.payback:,} more are to come, to repay that."
                )
                reasons.append(Reason("the length of the run", cause, "Collect more frames."))
        but = "nothing has been replayed yet" if is_fast and reasons else ""
        return Explanation(type(subject).__name__, is_fast, (*dict.fromkeys(reasons),), facts, but)

    def take(
        self, data: TensorDictBase, job: Job, rows: Rows, restart: Restart
    ) -> TensorDictBase | None:
        """Add some of the job's steps to `rows`, and return the input of the step after them.

        With None, nothing has been done, and the loop takes the next step itself.
        """
        if job.at_random != self.at_random:
            self._begin(job.at_random)
        self._asked += 1
        # After a reset, the input lacks what the policy wrote before.
        if self._asked == 1 or (job.stands_alone and not job.taken):
            return None
        if self.recorded is None:
            step = self._lay_out(data, job) if self._is_worth_it(job) else None
            if step is None:
                return None
        elif self._is_waiting(self.recorded):
            return None
        else:
            data, step = self._replay(self.recorded, data, job, rows, restart)
            if step is None:
                return data
        row, data, ended = step
        job.taken += 1
        rows.append(row)
        return restart(data, row, job) if ended else data

    def _is_worth_it(self, job: Job) -> bool:
        left = job.steps - job.taken
        # An episode that has lasted long is guessed to go on long.
        expected = job.later + (left if job.resets else min(left, 4 * job.taken))
        return expected >= self.payback and self._back_off.allows_recording(self._asked)

    @staticmethod
    def _is_waiting(recorded: RecordedStep) -> bool:
        if recorded.is_pausing:
            for cache in recorded.caches:
                cache.calls += 1  # the engine makes this call in its place
            recorded.is_pausing = any(cache.is_pausing() for cache in recorded.caches)
        return recorded.is_pausing

    def _lay_out(self, data: TensorDictBase, job: Job) -> Transition | None:
        """Take a step whose memory the next ones use, unless that is known to be of no use."""
        engine = self.engine
        self._back_off.note_recording()
        if self.obstacles(data) or why_replay_is_off():
            return None
        if job.resets and engine.device is not None:
            data = move(data, engine.device)
        policy = engine.act_at_random if job.at_random or engine.policy is None else engine.policy
        with job.lock:
            recorded = RecordedStep(engine, policy, data, PAYBACK)
        self.recorded, self._refusals = None if recorded.reasons else recorded, recorded.reasons
        return recorded.first

    def _replay(
        self, recorded: RecordedStep, data: TensorDictBase, job: Job, rows: Rows, restart: Restart
    ) -> tuple[TensorDictBase, Transition | None]:
        """Step into one batch while the memory fits. A step that did not fit comes apart."""
        # An episode may end long before `steps`, so its memory is laid out in growing pieces.
        left = job.steps - job.taken
        size = left if job.resets else min(left, max(job.taken, _FIRST_PIECE))
        batch, row, carried = recorded.lay_out(size)
        recorded.lock, filled, fits = job.lock, 0, True
        while filled < size and job.taken < job.steps and (fits := recorded.resume_from(data)):
            reached = replay_steps(recorded.step, row, carried, recorded.flags, filled, size)
            job.taken, filled = job.taken + reached - filled, reached
            data = copy_containers(recorded.inputs.data)
            if not recorded.misfit and any(map(count_nonzero, recorded.flags)):
                data = restart(data, recorded.stepped, job)
            if recorded.misfit or recorded.is_pausing:
                break
        if filled:
            rows.extend(recorded.hand_out(batch, filled))
            if self._back_off.unpaid:
                self._back_off.note_replay(filled)
        if recorded.misfit or not fits:
            self._give_up([CHANGING] if recorded.engine.direct is recorded.direct else [])
        if recorded.is_pausing or self.recorded is None:
            data = deep_copy(data)  # the engine's steps may keep or change it
        return data, recorded.misfit and recorded.misfit()
