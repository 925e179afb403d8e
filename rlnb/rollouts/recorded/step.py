"""Recording one step, and connecting what it left behind to ``replay_steps``.

A step has up to three parts: the policy, a Gymnasium simulator, and the rest of the env. The first
and the last are recorded, and each reads its inputs where the part before left them. The functions
that are recorded close over no object of the engine that changes, since a recording holds only
while all that it saw stays as it was.
"""

from math import nan
from typing import Any

import numpy as np
from tensordict import TensorDict, TensorDictBase

from rlnb._internals.containers import copy_containers
from rlnb._internals.tensors import edit_count
from rlnb.explaining import Reason
from rlnb.rollouts.batches.copies import deep_copy
from rlnb.rollouts.recorded.memory import Inputs, is_like, is_plain, lay_out, leaves
from rlnb.rollouts.recorded.obstacles import runs_foreign_simulator
from rlnb.rollouts.recorded.parts import Part
from rlnb.rollouts.stepping.engine import Engine, Transition
from rlnb.rollouts.stepping.job import NO_LOCK
from rlnb.rollouts.stepping.random_actions import Policy

_SMALL_BYTES = 1 << 16
_CHANGING = Reason("the data", "Its keys, shapes or dtypes differ from one step to the next.")


def _act(policy: Policy, data: TensorDictBase) -> Any:
    data = copy_containers(data)
    result = policy(data)
    return data if result is data else data.update(result)


def _versions(data: TensorDictBase) -> dict[Any, float]:
    return {path: edit_count(value, nan) for path, value in leaves(data).items() if is_plain(value)}


class RecordedStep:
    """The policy and the env. Making one takes a real step, which is then in ``first``."""

    def __init__(self, engine: Engine, policy: Policy, data: TensorDictBase) -> None:
        assert engine.direct is not None
        self.engine, self.direct = engine, engine.direct
        self.lock, self.has_failed = NO_LOCK, False
        self.small_batch: tuple[TensorDict, list[Any], list[Any]] | None = None
        self.inputs = Inputs(data)
        direct, before = self.direct, self.inputs.data

        def act() -> tuple[Any, ...]:
            acted = _act(policy, before)
            return (acted, direct.invert(acted)) if direct.gym and direct.inverses else (acted,)

        self.acting = Part(act, before)
        acted, given = self.acting.results[0], self.acting.results[-1]
        inputs, versions = engine.copier.save(acted), _versions(acted)
        raw = deep_copy(direct.gym(given)) if direct.gym else None

        def finish() -> tuple[Any]:
            if raw is None:
                return (direct.step(copy_containers(acted)),)
            return (direct.finish(*map(copy_containers, (acted, given, raw))),)

        is_bare = raw is not None and direct.inner is direct.env  # nothing is left to compute
        self.stepping = None if is_bare else Part(finish, acted, given, raw)
        (self.stepped,) = finish() if self.stepping is None else self.stepping.results
        row, following, ended = self._conclude(self.stepped, inputs)
        self.first = row, deep_copy(following), ended

        self.parts = [self.acting] if self.stepping is None else [self.acting, self.stepping]
        self.reasons = [reason for part in self.parts for reason in part.reasons]
        if _versions(acted) != versions:
            cause = "Its step writes into the tensors that it is given."
            self.reasons.append(Reason(type(direct.inner).__name__, cause, "Return new tensors."))
        if not self.reasons:
            self._connect(leaves(following))
            self.simulate = direct.gym.bind(given, raw) if direct.gym else None

    def _conclude(self, stepped: TensorDictBase, inputs: Any) -> Transition:
        row, ended = self.engine.copier.row(stepped, inputs)
        self.engine.copier.forget()
        return row, self.engine.advance.successor(stepped), ended

    def _connect(self, following: dict[Any, Any]) -> None:
        row, own = list(leaves(self.stepped).values()), self.inputs.tensors
        places = {id(tensor): place for place, tensor in enumerate(row)}
        if following.keys() != own.keys() or not all(
            id(value) in places and is_like(value, own[path]) for path, value in following.items()
        ):
            self.reasons.append(_CHANGING)
            return
        self.values = [tensor.numpy() for tensor in row]
        self.carried = [
            (self.inputs.arrays[path], places[id(value)])
            for path, value in following.items()
            if value is not own[path]
        ]
        flags = (self.stepped.get("next").get(key) for key in self.engine.env.done_keys)
        self.flags = [flag.numpy() for flag in {id(flag): flag for flag in flags}.values()]
        self.is_suspicious = runs_foreign_simulator(self.engine.env)
        if self.stepping is not None:
            # Such as VecNorm's, whose statistics several processes may share.
            locks = [vars(each).get("lock") for each in self.engine.route.transforms]
            self.stepping.locks = list({id(lock): lock for lock in locks if lock}.values())

    def is_current(self) -> bool:
        return self.engine.direct is self.direct and all(part.is_current() for part in self.parts)

    def resume_from(self, data: TensorDictBase) -> bool:
        """Get ready to replay from ``data``, after other code has run."""
        self.has_failed = not (self.is_current() and self.inputs.load(data))
        return not self.has_failed

    def lay_out(self, steps: int) -> tuple[TensorDict, list[Any], list[Any]]:
        """An unwritten batch, and the ``row`` and ``carried`` that ``replay_steps`` takes."""
        if self.small_batch is not None and self.small_batch[0].shape[-1] == steps:
            return self.small_batch
        columns: list[np.ndarray] = []
        batch = lay_out(self.stepped, self.stepped.ndim, steps, columns)
        carried = [(value, columns[place]) for value, place in self.carried]
        made = batch, list(zip(self.values, columns, strict=True)), carried
        # Copying a small batch costs less than laying out another, so its memory is used again.
        self.small_batch = made if sum(each.nbytes for each in columns) < _SMALL_BYTES else None
        return made

    def hand_out(self, batch: TensorDict, steps: int) -> TensorDictBase:
        """The first ``steps`` of ``batch``, in memory that will not be written again."""
        filled = batch if steps == batch.shape[-1] else batch[..., :steps]
        return filled if self.small_batch is None else deep_copy(filled)

    def step(self) -> bool:
        """One more step in the same memory, or False if a recording does not hold for it."""
        self.has_failed = True
        if self.is_suspicious and not self.is_current():
            return False
        with self.lock:
            if not self.acting.replay():
                return False
        if self.simulate is not None:
            self.simulate()
        self.has_failed = self.stepping is not None and not self.stepping.replay()
        return not self.has_failed

    def finish_step(self) -> Transition | None:
        """Complete the step in which a part gave something that does not fit, if one did."""
        if self.acting.misfits:
            acted = deep_copy(self.acting.misfits[0])
            inputs = self.engine.copier.save(acted)
            return self._conclude(self.direct.step(acted), inputs)
        if self.stepping is not None and self.stepping.misfits:
            return self._conclude(deep_copy(self.stepping.misfits[0]), {})
        return None
