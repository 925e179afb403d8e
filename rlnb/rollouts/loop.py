"""The one loop over steps, behind `rollout`, `collect` and `Collector`."""

from typing import Any

import torch
from tensordict import TensorDictBase

from rlnb._internals import rollouts as private
from rlnb.rollouts.batches.layout import has_new_entries
from rlnb.rollouts.batches.rows import Rows
from rlnb.rollouts.batches.trajectories import renumber
from rlnb.rollouts.recorded.replayer import Replayer
from rlnb.rollouts.stepping.engine import Engine, move
from rlnb.rollouts.stepping.job import Job


class Loop:
    """Takes each step from a recording if the replayer has one, and else with the engine."""

    def __init__(self, engine: Engine, capture: bool | None) -> None:
        self.engine, self.replayer = engine, Replayer(engine, capture)
        self.steps = 0  # taken in all jobs
        self._route = engine.route
        self._running: torch.Tensor | None = None  # a mask, once some member has been stopped
        self._last_row: Any = None

    def run(
        self, data: TensorDictBase, job: Job, replays: bool = True
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """The job's steps from the input `data` on, stacked, and the input of the next step."""
        rows = Rows(data.ndim, job.dense, self.engine.is_watched)
        self.engine.copier.forget()  # other code has run since, and may have used the env
        self._running = self._last_row = None
        while job.taken < job.steps:
            following = self.replayer.take(data, job, rows, self._restart) if replays else None
            data = self._step(data, job, rows) if following is None else following
        self.steps += job.taken
        return rows.stacked(), data

    def _step(self, data: TensorDictBase, job: Job, rows: Rows) -> TensorDictBase:
        engine = self.engine
        with job.lock:
            data = engine.act_at_random(data) if job.at_random else engine.act(data)
        job.taken += 1
        row, data, ended = engine.step(data, job.resets_now)
        if job.until == "all":
            row = self._hold_finished(row, data, ended, job)
        elif ended or engine.route.delegates:
            self._note_end(data, row, job)
        rows.append(row if job.device is None else move(row, job.device))
        if job.callback is not None and job.taken < job.steps:
            job.callback(engine.env, row if job.resets else data)  # as TorchRL chooses
        return data

    def _restart(self, data: TensorDictBase, row: TensorDictBase, job: Job) -> TensorDictBase:
        """The input that follows a replayed `row` in which an episode has ended."""
        if job.resets_now:
            data = self.engine.restart(data)
        self._note_end(data, row, job)
        return data

    def _note_end(self, data: TensorDictBase, row: TensorDictBase, job: Job) -> None:
        if job.new_ids is not None:
            renumber(self.engine.env, data, row, job.new_ids)
        # One agent's flag does not end an episode that has a flag of its own at a higher level.
        if job.until == "any" and private.is_finished(self.engine.env, data):
            job.steps = job.taken
        self.engine.follow_env()  # a reset may rebuild it

    def _hold_finished(
        self, row: TensorDictBase, data: TensorDictBase, ended: bool, job: Job
    ) -> TensorDictBase:
        """A member that has finished repeats its last row, and is left out of the next step."""
        running = self._running
        if running is not None:
            row.pop("_step", None)
            row = torch.where(running.view(row.shape), row, self._last_row)
        if ended and (finished := private.finished_members(self.engine.env, data)) is not None:
            running = ~finished if running is None else running & ~finished
        if running is not None:
            data.set("_step", running)
            if not running.any():
                job.steps = job.taken
        self._running, self._last_row = running, row
        return row

    def needs_reset(self, data: TensorDictBase | None) -> bool:
        """Follow any change of the env. Say whether `data` now lacks what only a reset gives."""
        self.engine.follow_env()
        is_changed, self._route = self.engine.route is not self._route, self.engine.route
        return is_changed and data is not None and has_new_entries(self.engine.env, data)
