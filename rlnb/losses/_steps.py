"""The steps of a TensorDict network, as functions over a plain dict of tensors."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, unravel_key
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.modules import (
    QValueActor,
    QValueModule,
    SafeSequential,
    TanhModule,
)

from rlnb._internals.losses import runs_every_step
from rlnb._internals.modules import (
    WRAPPERS,
    children_of,
    has_any_hooks,
    has_global_hooks,
    is_plain_wrapper,
    members_of,
)
from rlnb.losses._layers import is_known, run_layer
from rlnb.losses._weights import Weights
from rlnb.losses.recurrent import fusable
from rlnb.subsequence._sequences import Subsequence

CHAINS = frozenset({TensorDictSequential, SafeSequential, QValueActor, Subsequence})


class Values(dict[NestedKey, Tensor]):
    """What the steps of one network have read and written so far."""

    def __missing__(self, key: NestedKey) -> Tensor:
        if (plain := unravel_key(key)) in self:  # ("action",) is another way to write "action"
            return self[plain]
        raise KeyError(
            f"{key!r} is neither in the batch nor written by the network, which has {list(self)}. "
            "Add it to the batch, or name the right key with the loss's set_keys."
        )


class Opaque:
    """A step whose layer rlnb cannot look into. It is called as it is, on plain tensors."""

    def __init__(self, wrapper: Any) -> None:
        self.layer, self.in_keys, self.out_keys = wrapper.module, wrapper.in_keys, wrapper.out_keys


def steps_of(module: Any) -> list[Any] | None:
    """The steps of ``module`` in order, or None if a part of it needs a TensorDict."""
    kind = type(module)
    if kind in WRAPPERS:
        if not is_plain_wrapper(module) or has_global_hooks():
            return None
        layer = children_of(module).get("module")
        # An Identity may be passing a TensorDict along.
        return [module if type(layer) is not nn.Identity and is_known(layer) else Opaque(module)]
    if kind in CHAINS:
        if has_any_hooks(module) or not runs_every_step(module):
            return None
        steps = []
        for child in members_of(module).values():
            if (found := steps_of(child)) is None:
                return None
            steps += found
        return steps
    if kind in STEP_RULES:
        return None if has_any_hooks(module) else [module]
    return [module] if fusable(module) else None


def only_passes_on(step: Any, key: NestedKey) -> bool:
    """Whether ``step`` writes ``key`` just as it read it, so that it adds nothing to that entry."""
    return (
        type(step) is QValueModule
        and step.action_mask_key is None
        and step.in_keys[0] == step.out_keys[1] == key
    )


def _wrapper(step: Any, weights: Weights, values: Values) -> None:
    inputs = [values[key] for key in step.in_keys]
    result = run_layer(children_of(step)["module"], weights, *inputs)
    values.update(zip(step.out_keys, result if type(result) is tuple else (result,), strict=True))


def _opaque(step: Opaque, weights: Weights, values: Values) -> None:
    """The caller has lent the layer its weights."""
    result = step.layer(*[values[key] for key in step.in_keys])
    outputs = result if type(result) is tuple else (result,)
    if len(outputs) == len(step.out_keys) and all(type(output) is Tensor for output in outputs):
        values.update(zip(step.out_keys, outputs, strict=True))
        return
    # tensordict has rules for a dict, a TensorDict or any other result.
    written = TensorDictModule(lambda: result, [], step.out_keys)(TensorDict())
    values.update({key: written[key] for key in written.keys(True)})


def _tanh(step: TanhModule, weights: Weights, values: Values) -> None:
    bounds = weights.get(step) or dict(step.named_buffers())
    inputs = [values[key] for key in step.in_keys]
    for key, x in zip(step.out_keys, inputs, strict=True):
        name = key if isinstance(key, str) else "_".join(key)
        low, high = bounds[f"{name}_low"], bounds[f"{name}_high"]
        y = x.tanh()
        if step.clamp:
            limit = 1 - torch.finfo(y.dtype).resolution
            y = y.clamp(-limit, limit)
        values[key] = low + (high - low) * (y + 1) / 2


def _greedy(step: QValueModule, weights: Weights, values: Values) -> None:
    q = values[step.in_keys[0]]
    if step.action_mask_key is not None:
        q = q.where(values[step.in_keys[1]], torch.finfo(q.dtype).min)
    action = step.action_func_mapping[step.action_space](q)
    if not _fits_spec(step, action.shape[q.ndim - 1 :]):
        # The module knows whether to reshape such an action or to refuse it.
        result = step(TensorDict({key: values[key] for key in step.in_keys}))
        values.update({key: result[key] for key in step.out_keys})
        return
    choose = step.action_value_func_mapping.get(step.action_space)
    chosen = choose(q, action) if choose else (q * action).sum(-1, keepdim=True)
    values.update(zip(step.out_keys, (action, q, chosen), strict=False))


def _fits_spec(step: QValueModule, shape: torch.Size) -> bool:
    key, specs = step.out_keys[0], step.spec
    spec = specs.get(key, None)
    if spec is None:
        return True
    group = specs if isinstance(key, str) else specs[key[:-1]]
    return spec.shape[len(group.shape) :] == shape


STEP_RULES: dict[type, Callable[[Any, Weights, Values], None]] = {
    **dict.fromkeys(WRAPPERS, _wrapper),
    Opaque: _opaque,
    TanhModule: _tanh,
    QValueModule: _greedy,
}
