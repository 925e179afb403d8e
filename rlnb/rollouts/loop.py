"""Many steps in a row: by the engine at first, and from a recording as soon as that pays."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from numpy import count_nonzero
from tensordict import TensorDictBase

from rlnb._internals import rollouts as private
from rlnb._internals.containers import copy_containers
from rlnb.explaining import Explanation, Reason
from rlnb.rollouts.batches.rows import Recorder
from rlnb.rollouts.batches.trajectories import NewIds, renumber
from rlnb.rollouts.recorded.memory import data_obstacles
from rlnb.rollouts.recorded.obstacles import env_obstacles, policy_obstacles
from rlnb.rollouts.recorded.replaying import replay_steps
from rlnb.rollouts.recorded.step import NO_LOCK, RecordedPolicy, RecordedStep, Step
from rlnb.rollouts.stepping.engine import Engine, move
from rlnb.rollouts.stepping.random_actions import Policy

WARM_UP = 3  # steps before a recording, in which lazy modules and caches settle
PAYBACK = 400  # the steps that it takes a recording to save what it cost
BARE = 8  # times as many if the policy runs as bare tensor operations even without one
_FIRST_PIECE = 256  # steps

_OUTDATED = Reason(
    "the recording",
    "Something that it depends on changed soon after it was made.",
    "Keep changing values in tensors, and update those in place.",
)


@dataclass
class Job:
    """The steps of one batch or one rollout."""

    steps: int
    later: float = 0  # how many more will follow in other jobs
    at_random: bool = False
    resets: bool = True  # whether finished episodes are replaced; if not, the first end stops it
    resets_last: bool = True  # whether they do after the last step too
    follows_reset: bool = False  # if so, its first input lacks what the policy wrote before
    new_ids: NewIds | None = None
    lock: AbstractContextManager[Any] = NO_LOCK  # held while the policy runs
    taken: int = 0

    @property
    def resets_now(self) -> bool:
        return self.resets and (self.resets_last or self.taken < self.steps)

    @property
    def expected(self) -> float:
        """The steps to come. An episode that has lasted long is guessed to go on long."""
        left = self.steps - self.taken
        return self.later + (left if self.resets else min(left, 4 * self.taken))


class Patience:
    """When to try recording. Each attempt that does not pay puts the next one further off."""

    def __init__(self, payback: int) -> None:
        self.payback = payback
        self.wait = self.gap = WARM_UP
        self.uses = 0  # of the present recording

    def has_run_out(self, job: Job) -> bool:
        self.wait -= 1
        return self.wait < 0 and job.expected >= self.payback

    def begin_again(self) -> None:
        self.gap = WARM_UP if self.uses >= PAYBACK else max(PAYBACK // 4, 4 * self.gap)
        self.wait, self.uses = self.gap, 0


class Runner:
    """Decides when to record, and takes each step in the fastest way that holds for it.

    Attributes:
        refusals: why the last recording of a whole step could not be used.
        steps: how many it has taken.
        replayed: how many of them were replayed whole.
    """

    def __init__(self, engine: Engine, capture: bool | None) -> None:
        self.engine, self.capture = engine, capture
        self.steps = self.replayed = 0
        self._begin(at_random=False)

    def _begin(self, at_random: bool) -> None:
        self.at_random = at_random
        self.recorded_step: RecordedStep | None = None
        self.recorded_policy: RecordedPolicy | None = None
        call = self.engine.call_policy
        self.is_bare = at_random or call is None or call.program.is_bare
        self.for_step = Patience(PAYBACK * BARE if self.is_bare and not self.capture else PAYBACK)
        self.for_policy = Patience(PAYBACK)
        self.refusals: list[Reason] = []

    def obstacles(self, data: TensorDictBase | None) -> list[Reason]:
        """What is known, without trying, to keep a whole step from being recorded."""
        found = policy_obstacles(self.engine, self.capture) + env_obstacles(
            self.engine, self.capture
        )
        return list(dict.fromkeys(found + ([] if data is None else data_obstacles(data))))

    def explanation(self, subject: Any, data: TensorDictBase | None) -> Explanation:
        reasons = tuple(dict.fromkeys(self.obstacles(data) + self.refusals))
        facts: dict[str, Any] = {"each step calls": self.engine.route.calls}
        if subject is not self.engine.env:
            is_recorded = self.recorded_step or self.recorded_policy
            facts["the policy is"] = "replayed" if is_recorded else "called"
            facts["steps replayed whole"] = self.replayed
        return Explanation(type(subject).__name__, not reasons, reasons, facts)

    def run(self, data: TensorDictBase, job: Job, recorder: Recorder) -> TensorDictBase:
        """Add the job's steps to ``recorder``, and return the input of the step after them."""
        engine = self.engine
        engine.copier.forget()  # other code has run since, and may have used the env
        if job.at_random != self.at_random:
            self._begin(job.at_random)
        while job.taken < job.steps:
            if job.follows_reset and not job.taken:
                data = self._step(engine.act(data), job, recorder)
            elif self.recorded_step is not None:
                data = self._replay(self.recorded_step, data, job, recorder)
            elif self.for_step.has_run_out(job) and (first := self._record_step(data, job)):
                data = self._complete(first, job, recorder)
            else:
                with job.lock:
                    data = self._act(data, job)
                data = self._step(data, job, recorder)
        self.steps += job.taken
        return data

    def _step(self, acted: TensorDictBase, job: Job, recorder: Recorder) -> TensorDictBase:
        job.taken += 1
        row, data, ended = self.engine.step(acted, job.resets_now)
        recorder.append(row)
        if ended or self.engine.route.delegates:
            self._note_end(data, row, job)
        return data

    def _record_step(self, data: TensorDictBase, job: Job) -> Step | None:
        """Take a step while recording it, unless that is known to be of no use."""
        engine = self.engine
        if self.obstacles(data):
            self.for_step.begin_again()
            return None
        if job.resets and engine.device is not None:
            data = move(data, engine.device)
        with job.lock:
            recorded = RecordedStep(engine, self._policy(), data)
        self.refusals = recorded.reasons
        if recorded.reasons:
            self.for_step.begin_again()
        else:
            self.recorded_step, self.recorded_policy = recorded, None
        return recorded.first

    def _policy(self) -> Policy:
        engine = self.engine
        return engine.act_at_random if self.at_random or engine.policy is None else engine.policy

    def _act(self, data: TensorDictBase, job: Job) -> TensorDictBase:
        engine, patience = self.engine, self.for_policy
        if self.at_random:
            return engine.act_at_random(data)
        if self.recorded_policy is not None:
            acted = self.recorded_policy.act(data)
            patience.uses += 1
            if self.recorded_policy.has_failed:
                self.recorded_policy = None
                patience.begin_again()
            if acted is not None:
                return acted
        elif patience.has_run_out(job):
            is_possible = not (policy_obstacles(engine, self.capture) or data_obstacles(data))
            if is_possible and not self.is_bare:
                recorded = RecordedPolicy(self._policy(), data)
                if recorded.reasons:
                    self.refusals = recorded.reasons
                    patience.begin_again()
                else:
                    self.recorded_policy = recorded
                return recorded.first
            patience.begin_again()
        return engine.act(data)

    def _replay(
        self, recorded: RecordedStep, data: TensorDictBase, job: Job, recorder: Recorder
    ) -> TensorDictBase:
        """Replay into one batch, for as long as the recording holds."""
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
                data = self._restart(data, recorded.stepped, job)
        self.replayed += filled
        self.for_step.uses += filled
        if filled:
            recorder.extend(recorded.hand_out(batch, filled))
        if recorded.has_failed:
            self.recorded_step = None
            self.refusals = [_OUTDATED] if self.for_step.uses < PAYBACK else []
            self.for_step.begin_again()
            if step := recorded.finish_step():
                return self._complete(step, job, recorder)
        return data

    def _complete(self, step: Step, job: Job, recorder: Recorder) -> TensorDictBase:
        """Store a step after which nothing has been reset yet."""
        row, data, ended = step
        job.taken += 1
        recorder.append(row)
        return self._restart(data, row, job) if ended else data

    def _restart(self, data: TensorDictBase, row: TensorDictBase, job: Job) -> TensorDictBase:
        if job.resets_now:
            data = self.engine.restart(data)
        self._note_end(data, row, job)
        return data

    def _note_end(self, data: TensorDictBase, row: TensorDictBase, job: Job) -> None:
        if job.new_ids is not None:
            renumber(self.engine.env, data, row, job.new_ids)
        # One agent's flag does not end an episode that has a flag of its own at a higher level.
        if not job.resets and private.is_finished(self.engine.env, data):
            job.steps = job.taken
        self.engine.follow_env()  # a reset may rebuild it
