"""When to record a step, and what to do when a recording no longer holds."""

from collections.abc import Callable
from typing import Any

from numpy import count_nonzero
from tensordict import TensorDictBase

from rlnb._internals.containers import copy_containers
from rlnb.explaining import Explanation, Reason
from rlnb.rollouts.batches.rows import Rows
from rlnb.rollouts.recorded.memory import data_obstacles
from rlnb.rollouts.recorded.obstacles import env_obstacles, policy_obstacles
from rlnb.rollouts.recorded.replaying import replay_steps
from rlnb.rollouts.recorded.step import RecordedStep
from rlnb.rollouts.stepping.engine import Engine, Transition, move
from rlnb.rollouts.stepping.job import Job

# (the next input, the row in which an episode ended, the job) -> the next input after the resets
Restart = Callable[[TensorDictBase, TensorDictBase, Job], TensorDictBase]

WARM_UP = 3  # steps before a recording, in which lazy modules and caches settle
PAYBACK = 400  # the steps that it takes a recording to save what it cost
BARE = 8  # times as many if the policy runs as bare tensor operations even without one
_FIRST_PIECE = 256  # steps

_OUTDATED = Reason(
    "the recording",
    "Something that it depends on changed soon after it was made.",
    "Keep changing values in tensors, and update those in place.",
)


class Patience:
    """When to try recording. Each attempt that does not pay puts the next one further off."""

    def __init__(self, payback: int) -> None:
        self.payback = payback
        self.wait = self.gap = WARM_UP
        self.uses = 0  # of the present recording

    def has_run_out(self, job: Job) -> bool:
        self.wait -= 1
        left = job.steps - job.taken
        # An episode that has lasted long is guessed to go on long.
        expected = job.later + (left if job.resets else min(left, 4 * job.taken))
        return self.wait < 0 and expected >= self.payback

    def begin_again(self) -> None:
        self.gap = WARM_UP if self.uses >= PAYBACK else max(PAYBACK // 4, 4 * self.gap)
        self.wait, self.uses = self.gap, 0


class Replayer:
    """Takes the steps that a recording serves. The loop calls `take` before each of its own.

    Attributes:
        refusals: why the last recording could not be used.
        replayed: how many steps it has replayed.
    """

    def __init__(self, engine: Engine, capture: bool | None) -> None:
        self.engine, self.capture = engine, capture
        self.replayed = 0
        self._begin(at_random=False)

    def _begin(self, at_random: bool) -> None:
        self.at_random = at_random
        self.recorded: RecordedStep | None = None
        call = self.engine.call_policy
        is_bare = at_random or call is None or call.program.is_bare
        self.patience = Patience(PAYBACK * BARE if is_bare and not self.capture else PAYBACK)
        self.refusals: list[Reason] = []

    def obstacles(self, data: TensorDictBase | None) -> list[Reason]:
        """What is known, without trying, to keep a step from being recorded."""
        found = policy_obstacles(self.engine, self.capture)
        found += env_obstacles(self.engine, self.capture)
        return list(dict.fromkeys(found + ([] if data is None else data_obstacles(data))))

    def explanation(self, subject: Any, data: TensorDictBase | None) -> Explanation:
        reasons = tuple(dict.fromkeys(self.obstacles(data) + self.refusals))
        facts: dict[str, Any] = {"each step calls": self.engine.route.calls}
        if subject is not self.engine.env:
            facts["steps replayed whole"] = self.replayed
        return Explanation(type(subject).__name__, not reasons, reasons, facts)

    def take(
        self, data: TensorDictBase, job: Job, rows: Rows, restart: Restart
    ) -> TensorDictBase | None:
        """Add some of the job's steps to `rows`, and return the input of the step after them.

        With None, nothing has been done, and the loop takes the next step itself.
        """
        if job.at_random != self.at_random:
            self._begin(job.at_random)
        if job.stands_alone and not job.taken:  # its input lacks what the policy wrote before
            return None
        if self.recorded is not None:
            data, step = self._replay(self.recorded, data, job, rows, restart)
            if step is None:
                return data
        elif not self.patience.has_run_out(job) or (step := self._record(data, job)) is None:
            return None
        row, data, ended = step
        job.taken += 1
        rows.append(row)
        return restart(data, row, job) if ended else data

    def _record(self, data: TensorDictBase, job: Job) -> Transition | None:
        """Take a step while recording it, unless that is known to be of no use."""
        engine = self.engine
        if self.obstacles(data):
            self.patience.begin_again()
            return None
        if job.resets and engine.device is not None:
            data = move(data, engine.device)
        policy = engine.act_at_random if job.at_random or engine.policy is None else engine.policy
        with job.lock:
            recorded = RecordedStep(engine, policy, data)
        self.refusals = recorded.reasons
        if recorded.reasons:
            self.patience.begin_again()
        else:
            self.recorded = recorded
        return recorded.first

    def _replay(
        self, recorded: RecordedStep, data: TensorDictBase, job: Job, rows: Rows, restart: Restart
    ) -> tuple[TensorDictBase, Transition | None]:
        """Replay into one batch while the recording holds. A step that did not fit comes apart."""
        # An episode may end long before `steps`, so its memory is laid out in growing pieces.
        left = job.steps - job.taken
        size = left if job.resets else min(left, max(job.taken, _FIRST_PIECE))
        batch, row, carried = recorded.lay_out(size)
        recorded.lock, filled = job.lock, 0
        while filled < size and job.taken < job.steps and recorded.resume_from(data):
            reached = replay_steps(recorded.step, row, carried, recorded.flags, filled, size)
            job.taken, filled = job.taken + reached - filled, reached
            data = copy_containers(recorded.inputs.data)
            if recorded.has_failed:
                break
            if any(map(count_nonzero, recorded.flags)):
                data = restart(data, recorded.stepped, job)
        self.replayed += filled
        self.patience.uses += filled
        if filled:
            rows.extend(recorded.hand_out(batch, filled))
        if not recorded.has_failed:
            return data, None
        self.recorded = None
        self.refusals = [_OUTDATED] if self.patience.uses < PAYBACK else []
        self.patience.begin_again()
        return data, recorded.finish_step()
