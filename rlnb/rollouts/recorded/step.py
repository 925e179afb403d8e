"""A step in fixed memory, and its connection to `replay_steps`.

A step has up to three parts: the policy, a Gymnasium simulator, and the rest of the env. The first
and the last are recorded, and each reads its inputs where the part before left them. The functions
that are recorded close over no object of the engine that changes, since a tape holds only while
all that it saw stays as it was.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from tensordict import TensorDict, TensorDictBase

from rlnb.explaining import Reason
from rlnb.recording.cache import Cache
from rlnb.rollouts.batches.copies import deep_copy
from rlnb.rollouts.recorded.memory import Inputs, is_like, lay_out, leaves
from rlnb.rollouts.recorded.obstacles import runs_foreign_simulator
from rlnb.rollouts.recorded.parts import Part
from rlnb.rollouts.stepping.direct import DirectStep
from rlnb.rollouts.stepping.engine import Engine, Transition
from rlnb.rollouts.stepping.job import NO_LOCK
from rlnb.rollouts.stepping.random_actions import Policy

_SMALL_BYTES = 1 << 16
CHANGING = Reason("the data", "Its keys, shapes or dtypes differ from one step to the next.")


def _parts_of(policy: Policy, direct: DirectStep) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def act(data: Any) -> tuple[Any, ...]:
        result = policy(data)
        acted = data if result is data else data.update(result)
        return (acted, direct.invert(acted)) if direct.gym and direct.inverses else (acted,)

    def finish(acted: Any, *given_and_outcome: Any) -> tuple[Any]:
        return (direct.finish(acted, *given_and_outcome) if direct.gym else direct.step(acted),)

    return act, finish


class RecordedStep:
    """The policy and the env. Making one takes a real step, which is then in `first`.

    Attributes:
        reasons: Why no further step can be taken in this memory, if none can.
        misfit: Set by a step whose results did not fit, to the function that completes it.
    """

    def __init__(self, engine: Engine, policy: Policy, data: TensorDictBase, payback: int) -> None:
        assert engine.direct is not None
        self.engine, self.direct, self.lock = engine, engine.direct, NO_LOCK
        self.small_batch: tuple[TensorDict, list[Any], list[Any]] | None = None
        self.misfit: Callable[[], Transition] | None = None
        self.is_pausing = False  # a part's cache has backed off, so the engine is quicker for now
        self.inputs, direct = Inputs(data), self.direct
        act, finish = _parts_of(policy, direct)
        acting = Part(act, (self.inputs.data,), payback)
        self.reasons = acting.reasons
        if self.reasons:
            self.first = self._finish_from(acting.first[0])
            return
        self.acted, self.given = acting.results[0], acting.results[-1]
        self.outcome = deep_copy(direct.gym(self.given)) if direct.gym else None
        inputs = (self.acted, self.given, self.outcome) if direct.gym else (self.acted,)
        self.caches: list[Cache] = [acting.cache]
        if direct.gym and direct.inner is direct.env:  # nothing is left to compute
            (self.stepped,) = finish(self.acted.copy(), *inputs[1:])
        else:
            stepping = Part(finish, inputs, payback)
            self.reasons = stepping.reasons
            if stepping.edits_inputs:
                cause = "Its step writes into the tensors that it is given."
                self.reasons += [Reason(type(direct.inner).__name__, cause, "Return new tensors.")]
            if self.reasons:
                self.first = self._conclude(stepping.first[0])
                return
            (self.stepped,) = stepping.results
            self.caches.append(stepping.cache)
        self.first = self._conclude(deep_copy(self.stepped))
        self._connect(leaves(engine.advance.successor(self.stepped)))

    def _finish_from(self, acted: TensorDictBase) -> Transition:
        saved = self.engine.copier.save(acted)
        return self._conclude(self.direct.step(acted), saved)

    def _conclude(self, stepped: TensorDictBase, saved: Any = None) -> Transition:
        """The env may have written to its copy of the inputs, which the row takes from `acted`."""
        copier, following = self.engine.copier, self.engine.advance.successor(stepped)
        if saved is None:
            stepped = stepped.copy().update(self.acted.exclude("next"))
        row, ended = copier.row(stepped, saved or {})
        copier.forget()
        return row, following, ended

    def _connect(self, following: dict[Any, Any]) -> None:
        row, own = list(leaves(self.stepped).values()), self.inputs.tensors
        places = {id(tensor): place for place, tensor in enumerate(row)}
        if following.keys() != own.keys() or not all(
            id(value) in places and is_like(value, own[path]) for path, value in following.items()
        ):
            self.reasons.append(CHANGING)
            return
        moving = (path for path, value in following.items() if value is not own[path])
        self.sources = {path: places[id(following[path])] for path in moving}  # in the row
        self.done_keys = self.engine.env.done_keys
        self.is_suspicious = runs_foreign_simulator(self.engine.env)
        self.view_as_arrays()

    def view_as_arrays(self) -> None:
        """Whoever moves the tensors to other memory must call this again."""
        self.inputs.view_as_arrays()
        self.values = [tensor.numpy() for tensor in leaves(self.stepped).values()]
        self.carried = [(self.inputs.arrays[path], place) for path, place in self.sources.items()]
        flags = map(self.stepped.get("next").get, self.done_keys)
        self.flags = [flag.numpy() for flag in {id(flag): flag for flag in flags}.values()]
        self.simulate, self.small_batch = self._simulator(), None

    def _simulator(self) -> Callable[[], None] | None:
        return self.direct.gym.bind(self.given, self.outcome) if self.direct.gym else None

    def resume_from(self, data: TensorDictBase) -> bool:
        """Get ready to go on from `data`, after other code has run. False if this cannot."""
        self._distrust()
        self.is_pausing = False
        return self.engine.direct is self.direct and self.inputs.load(data)

    def _distrust(self, but: Cache | None = None) -> None:
        for cache in self.caches:
            cache.trusted = cache.trusted if cache is but else None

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
        """One more step in the same memory. False if none was taken, or it left a `misfit`."""
        if self.is_pausing:
            return False
        if self.is_suspicious:
            self._distrust()
        with self.lock:
            results = self._run(self.caches[0])
        if results is not None:
            self.misfit = lambda: self._finish_from(results[0])
            return False
        if self.simulate is not None:
            self.simulate()
        if len(self.caches) > 1 and (results := self._run(self.caches[1])) is not None:
            self.misfit = lambda: self._conclude(results[0])
            return False
        return True

    def _run(self, cache: Cache) -> Any:
        results = cache.repeat()
        if cache.trusted is None or cache.trusted[2].changes_python:
            self._distrust(but=cache)
            self.is_pausing = self.is_pausing or cache.is_pausing()
        return results
