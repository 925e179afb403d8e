"""Giving every batch of a collection the same keys and dtypes.

A replay buffer takes its layout from the first batch. If that batch was played at random, it lacks
what the policy writes beside the action, and the buffer would refuse or drop those entries later.
So the layout is found in advance, and missing entries are filled with zeros.
"""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Composite
from torchrl.envs import EnvBase

from rlnb._internals import rollouts as private
from rlnb._internals.containers import (
    batch_size_of,
    entries_of,
    is_plain_stack,
    names_of,
    new_stack_like,
    new_tensordict,
)
from rlnb.rollouts.stepping.engine import Engine, move


def layout_of_step(engine: Engine, first: TensorDictBase) -> TensorDictBase | None:
    """One step with every entry that a batch holds; None if shapes may change between steps.

    The policy is tried once on ``first`` unless its spec lists all its outputs. A ``Collector``
    does the same, so the random draws that follow are the same too.
    """
    env, policy = engine.env, engine.policy
    out_keys = getattr(policy, "out_keys", ())
    if private.has_dynamic_specs(env):
        if not out_keys:
            engine.act(first.clone())
        return None
    layout = env.fake_tensordict().clear_device_()
    unlisted = first.exclude(*layout.keys(True, True)).filter_empty_()
    layout.update(unlisted.clone())
    spec = getattr(policy, "spec", None)
    if spec is None or any(leaf is None for leaf in spec.values(True, True)):
        layout.update(engine.act(first.clone()))
    else:
        for key, leaf in spec.items(True, True):
            if key not in layout.keys(True):
                layout.set(key, leaf.zero(layout.batch_size if spec.ndim < layout.ndim else ()))
        if unspecified := [key for key in out_keys if key not in spec.keys(True, True)]:
            layout.update(engine.act(first.clone()).select(*unspecified, strict=False))
    # An entry that no spec lists advances like any other, so its next value is kept too.
    layout.get("next").update(unlisted.exclude("collector").clone())
    return without_private(layout)


def has_new_entries(env: EnvBase, data: TensorDictBase) -> bool:
    """Whether ``env`` has gained or reshaped an observation since it made ``data``."""
    specs = env.full_observation_spec
    if type(data) is not TensorDict or type(specs) is not Composite:
        return False
    for key, spec in specs.items():
        value = entries_of(data).get(key)
        if value is None or (
            type(value) is Tensor and -1 not in spec.shape and value.numel() != spec.shape.numel()
        ):
            return True
    return False


def without_private(data: TensorDictBase) -> TensorDictBase:
    """Drop the entries whose names begin with an underscore."""
    names = [(key,) if isinstance(key, str) else key for key in data.keys(True)]
    return data.exclude(*[key for key in names if key[-1].startswith("_")])


def conform(batch: TensorDictBase, layout: TensorDictBase | None) -> TensorDictBase:
    """``batch`` with the keys and dtypes of ``layout``, and with its device or with none."""
    if layout is None or type(batch) is not TensorDict:
        return move(without_private(batch), None if layout is None else layout.device)
    return _conform(batch, layout, batch.ndim - 1, layout.device, ())


def _conform(batch: Any, layout: Any, dim: int, device: Any, path: tuple[str, ...]) -> Any:
    if type(batch) is TensorDict and type(layout) is TensorDict:
        entries, given = {}, entries_of(batch)
        for key, model in entries_of(layout).items():
            value = given.get(key)
            if value is None:
                value = _zeros(model, dim, batch_size_of(batch)[dim])
            elif type(value) is not Tensor:
                value = _conform(value, model, dim, device, (*path, key))
            elif value.dtype != model.dtype:
                value = _cast(value, model.dtype, (*path, key))
            elif key == "traj_ids":  # they have been to the env's device, and are stored here
                value = value.to(device or "cpu")
            entries[key] = value
        return new_tensordict(entries, batch_size_of(batch), device, names_of(batch))
    if is_plain_stack(batch) and is_plain_stack(layout) and batch.stack_dim > dim:
        pairs = zip(batch.tensordicts, layout.tensordicts, strict=True)
        return new_stack_like(batch, [_conform(*pair, dim, device, path) for pair in pairs])
    if isinstance(batch, TensorDictBase):
        return move(without_private(batch), device)
    return batch


def _zeros(model: Any, dim: int, steps: int) -> Any:
    shape = (*model.shape[:dim], steps, *model.shape[dim:])
    if isinstance(model, Tensor):
        return model.new_zeros(shape)
    return model.unsqueeze(dim).expand(shape).clone().zero_()


def _cast(value: Tensor, dtype: torch.dtype, path: tuple[str, ...]) -> Tensor:
    if not torch.can_cast(value.dtype, dtype):
        raise TypeError(
            f"{path} was written as {value.dtype}, which does not fit the {dtype} of its spec. "
            "Change one of them so that they agree."
        )
    return value.to(dtype)
