"""New episodes for the members of a batch that have finished.

In a large batch some member finishes at nearly every step, so this costs as much as the step.
"""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, TransformedEnv

from rlnb._internals import rollouts as private
from rlnb._internals.containers import batch_size_of, device_of, entries_of, new_like
from rlnb.rollouts.batches.copies import deep_copy
from rlnb.rollouts.stepping.direct import ShapeCheck


class Reset:
    """Stands in for ``env.maybe_reset``."""

    def __init__(self, env: EnvBase) -> None:
        self.env = env
        self.done_keys = env.done_keys
        self.has_flags = ShapeCheck(env.full_done_spec).passes
        base = TransformedEnv if type(env) is TransformedEnv else EnvBase
        self.is_fast = (
            all(type(key) is str for key in self.done_keys)
            and {"done", "terminated"} <= set(self.done_keys)
            and not private.overridden(env, base, private.RESET_METHODS + private.RULE_METHODS)
        )

    def __call__(self, data: TensorDictBase) -> TensorDictBase:
        # The members that go on keep their values, even if the reset overwrites a shared buffer.
        data = deep_copy(data)
        if not self.is_fast or type(data) is not TensorDict:
            return self.env.maybe_reset(data)
        finished = entries_of(data)["done"]
        if not finished.any():
            return data
        request = new_like(data, {"_reset": finished.clone()})
        fresh = private.own_reset(self.env, request)
        if not isinstance(fresh, TensorDictBase):
            raise TypeError(f"{type(self.env).__name__}._reset must return a TensorDict.")
        if type(fresh) is TensorDict and entries_of(fresh).keys().isdisjoint(self.done_keys):
            flags = {key: torch.zeros_like(entries_of(data)[key]) for key in self.done_keys}
            fresh = new_like(fresh, entries_of(fresh) | flags)
        else:
            if not self.has_flags(fresh):
                private.complete_flags(self.env, fresh)
            self._check_started(fresh, finished)
        if "_reset" in fresh.keys():  # noqa: SIM118
            fresh = fresh.exclude("_reset")
        if finished.all():
            return data.update(fresh, update_batch_size=True)
        return _merge(data, fresh, finished.reshape(*batch_size_of(data), -1).any(-1))

    def _check_started(self, fresh: TensorDictBase, finished: Tensor) -> None:
        for key in self.done_keys:
            if (fresh.get(key) & finished).any() and not private.allows_done_after_reset(self.env):
                raise RuntimeError(
                    f"{key!r} is set right after a reset. Clear it in the env's _reset, or build "
                    "the env with allow_done_after_reset=True."
                )


def _merge(data: TensorDict, fresh: TensorDictBase, finished: Tensor) -> TensorDictBase:
    """``fresh`` for the finished members and ``data`` for the rest; zero for a missing entry."""
    old = entries_of(data)
    new = entries_of(fresh) if type(fresh) is TensorDict else None
    if (
        new is None
        or not new.keys() <= old.keys()
        or device_of(data) not in (None, device_of(fresh))
        or any(type(value) is not Tensor for value in new.values())
        or any(type(value) not in (Tensor, TensorDict) for value in old.values())
    ):
        return data.where(~finished, other=fresh, out=data, pad=0, update_batch_size=True)
    for key, value in old.items():
        if type(value) is TensorDict:
            _merge(value, new_like(value, {}), finished)
            continue
        mask = finished.view(*finished.shape, *[1] * (value.ndim - finished.ndim))
        old[key] = torch.where(mask, new[key], value) if key in new else value.masked_fill(mask, 0)
    return data
