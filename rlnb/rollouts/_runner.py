"""Many steps in a row."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from tensordict import TensorDictBase

from rlnb.rollouts._engine import Engine
from rlnb.rollouts._record import Recorder
from rlnb.rollouts._trajectories import NewIds, renumber

NO_LOCK = nullcontext()


class Runner:
    def __init__(self, engine: Engine, capture: bool | None) -> None:
        self.engine, self.capture = engine, capture

    def batch(
        self,
        data: TensorDictBase,
        steps: int,
        *,
        at_random: bool,
        expected: float,
        new_ids: NewIds | None,
        lock: AbstractContextManager[Any] = NO_LOCK,
    ) -> tuple[TensorDictBase, TensorDictBase]:
        engine, recorder = self.engine, Recorder(data.ndim)
        engine.copier.forget()
        for _ in range(steps):
            with lock:
                data = engine.act_at_random(data) if at_random else engine.act(data)
            row, data, ended = engine.step(data, resets=True)
            recorder.append(row)
            if new_ids is not None and (ended or engine.route.delegates):
                renumber(engine.env, data, row, new_ids)
        return recorder.result(), data
