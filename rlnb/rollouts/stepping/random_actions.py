"""Random actions: those of ``env.rand_action``, and never one that a mask forbids."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import BoundedContinuous, Composite, TensorSpec
from torchrl.envs import ActionMask, EnvBase, TransformedEnv

from rlnb._internals import rollouts as private
from rlnb._internals.methods import is_original
from rlnb._internals.modules import put
from rlnb._internals.specs import specs_of, stored_bounds
from rlnb.rollouts.stepping.routes import masks_of
from rlnb.versions import untried

Policy = Callable[[TensorDictBase], TensorDictBase]


def _draw_from(spec: TensorSpec) -> Tensor:
    """``spec.rand()``, bit for bit. A box of floats takes half as many operations."""
    is_stock = "rand" not in vars(spec) and is_original(BoundedContinuous, "rand")
    if type(spec) is BoundedContinuous and spec.dtype is torch.float32 and is_stock:
        low, high = stored_bounds(spec)
        is_alike = (
            low.dtype is high.dtype is spec.dtype and low.device == high.device == spec.device
        )
        if is_alike and -1 not in spec.shape:
            unit = torch.rand(spec.shape, dtype=spec.dtype, device=spec.device)
            return unit.mul_(high - low).add_(low).clamp_(low, high)
    return spec.rand(torch.Size())


def followed_policy(policy: Any, env: EnvBase, draws_from_env: bool) -> Any:
    """A collector's policy. None stands for a `RandomPolicy` that would keep the first mask."""
    return None if draws_from_env and masks_of(env) else policy


def random_policy(env: EnvBase) -> Policy:
    act, masks = _unmasked_policy(env), masks_of(env)
    if not masks:
        return act

    def act_within_masks(data: TensorDictBase) -> TensorDictBase:
        # The spec holds the last mask that the transform saw. After a partial reset, or outside a
        # SerialEnv, that is not the mask of this step.
        for action_key, mask_key in masks.items():
            spec, mask = env.full_action_spec.get(action_key, None), data.get(mask_key, None)
            if mask is not None and isinstance(spec, ActionMask.ACCEPTED_SPECS):
                spec.update_mask(mask.to(spec.device))
        return act(data)

    return act_within_masks


def _unmasked_policy(env: EnvBase) -> Policy:
    """``env.rand_action``, with the same draws but no TensorDict built to hold them."""
    inner = env.base_env if type(env) is TransformedEnv else env
    if (
        untried()
        or "rand_action" in vars(env)
        or private.overridden(inner, EnvBase, ["rand_action"])
    ):
        return env.rand_action
    spec = env.full_action_spec
    is_flat = type(spec) is Composite and all(type(key) is str for key in env.action_keys)
    if not is_flat or not env.batch_locked or any(leaf is None for leaf in spec.values()):
        return env.rand_action

    def act(data: TensorDictBase) -> TensorDictBase:
        # Read anew at each step, since a mask may have replaced it.
        for key, leaf in specs_of(env.full_action_spec).items():
            put(data, key, _draw_from(leaf))
        return data

    return act
