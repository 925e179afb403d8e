"""The modules that turn a network's output into an action, and one step of a recurrent net.

Each function does the tensor operations of a TorchRL module, in the same order and with the same
random draws. When its input is not what it expects, it calls the module, before any draw.
"""

from functools import lru_cache
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import ProbabilisticTensorDictModule
from torch import Tensor
from torchrl.data import Composite
from torchrl.envs import ExplorationType, exploration_type
from torchrl.modules import EGreedyModule, GRUModule, LSTMModule, QValueModule, TanhNormal

from rlnb._internals import rollouts as private
from rlnb._internals.containers import batch_size_of, entries_of
from rlnb._internals.modules import children_of, keys_of, put


def accepts_greedy(module: QValueModule) -> bool:
    return module.action_mask_key is None and module.action_space in ("one_hot", "categorical")


def choose_greedily(module: QValueModule, data: TensorDict) -> TensorDictBase:
    values = entries_of(data).get(keys_of(module)[0][0])
    keys, specs = keys_of(module)[1], module.spec
    if type(values) is not Tensor or len(keys) != 3 or type(keys[0]) is not str:
        return module(data)
    if module.action_space == "one_hot":
        action = (values == values.amax(-1, keepdim=True)).long()
        chosen = (action * values).sum(-1, keepdim=True)
    else:
        action = values.argmax(-1)
        chosen = values.gather(-1, action.unsqueeze(-1))
    spec = specs.get(keys[0], None)
    if spec is not None and action.shape != values.shape[:-1] + spec.shape[specs.ndim :]:
        return module(data)  # it reshapes the action, or explains the mismatch
    for key, value in zip(keys, (action, values, chosen), strict=True):
        put(data, key, value)
    return data


def accepts_epsilon(module: EGreedyModule) -> bool:
    return (
        module.action_mask_key is None
        and type(module.action_key) is str
        and type(module.spec) is Composite
    )


def explore_at_random(module: EGreedyModule, data: TensorDict) -> TensorDictBase:
    if exploration_type() not in (ExplorationType.RANDOM, None):
        return data
    key, epsilon = module.action_key, module.eps
    action, spec = entries_of(data).get(key), module.spec[key]
    if type(action) is not Tensor or not (action.device == epsilon.device == spec.device):
        return module(data)
    leading = action.ndim - spec.ndim
    if action.shape[leading:] != spec.shape:
        return module(data)
    batch_size = batch_size_of(data)
    explores = torch.rand(batch_size, device=action.device) < epsilon
    if batch_size:
        explores = explores.view(*batch_size, *[1] * (action.ndim - len(batch_size)))
    entries_of(data)[key] = torch.where(explores, spec.rand(action.shape[:leading]), action)
    return data


def accepts_sampler(module: ProbabilisticTensorDictModule) -> bool:
    if module.return_log_prob or not private.draws_plainly(module):
        return False
    options, parameters = module.distribution_kwargs, list(module.dist_keys)
    if module.distribution_class is torch.distributions.Categorical:
        return parameters == ["logits"] and not list(options.keys())
    return (
        module.distribution_class is TanhNormal
        and parameters == ["loc", "scale"]
        and all(key in ("low", "high", "tanh_loc") for key in options.keys())  # noqa: SIM118
        and not options.get("tanh_loc", False)
    )


def draw(module: ProbabilisticTensorDictModule, data: TensorDict) -> TensorDictBase:
    is_normal = module.distribution_class is TanhNormal
    return (_draw_tanh_normal if is_normal else _draw_category)(module, data)


def _draw_category(module: ProbabilisticTensorDictModule, data: TensorDict) -> TensorDictBase:
    (key,), out_keys = keys_of(module)
    logits = entries_of(data).get(key)
    mode = exploration_type() or module.default_interaction_type
    if type(logits) is not Tensor or len(out_keys) != 1 or mode is not ExplorationType.RANDOM:
        return module(data)
    chances = (logits - logits.logsumexp(-1, keepdim=True)).softmax(-1)
    drawn = torch.multinomial(chances.reshape(-1, logits.shape[-1]), 1, replacement=True)
    return put(data, out_keys[0], drawn.view(logits.shape[:-1]))


@lru_cache(maxsize=64)
def _interval_of_numbers(low: float, high: float, _default: torch.dtype) -> tuple[float, float]:
    """The middle and half the width, rounded as TanhNormal rounds them."""
    bottom, top = torch.as_tensor(low), torch.as_tensor(high)
    return ((top + bottom) / 2).item(), ((top - bottom) / 2).item()


def _interval(options: Any, loc: Tensor) -> tuple[Any, Any] | None:
    """The middle and half the width of valid bounds that suit ``loc``, or None."""
    low, high = options.get("low", -1.0), options.get("high", 1.0)
    if type(low) in (int, float) and type(high) in (int, float):
        return _interval_of_numbers(low, high, torch.get_default_dtype()) if low < high else None
    for bound in (low, high):
        if not isinstance(bound, Tensor) or bound.dtype != loc.dtype or bound.device != loc.device:
            return None
        if bound.requires_grad or bound.shape != loc.shape[loc.ndim - bound.ndim :]:
            return None
    return ((high + low) * 0.5, (high - low) * 0.5) if (high > low).all() else None


def _draw_tanh_normal(module: ProbabilisticTensorDictModule, data: TensorDict) -> TensorDictBase:
    (loc_key, scale_key), out_keys = keys_of(module)
    loc, scale = entries_of(data).get(loc_key), entries_of(data).get(scale_key)
    mode = exploration_type() or module.default_interaction_type
    if (
        type(loc) is not Tensor
        or type(scale) is not Tensor
        or loc.shape != scale.shape
        or loc.dtype not in (torch.float32, torch.float64)
        or loc.requires_grad  # TorchRL's tanh has a backward pass of its own
        or scale.requires_grad
        or len(out_keys) != 1
        or mode not in (ExplorationType.RANDOM, ExplorationType.DETERMINISTIC)
        or (interval := _interval(module.distribution_kwargs, loc)) is None
    ):
        return module(data)
    if mode is ExplorationType.RANDOM:
        loc = loc + torch.randn(loc.shape, dtype=loc.dtype, device=loc.device) * scale
    limit = 1.0 - torch.finfo(loc.dtype).resolution  # keeps atanh of the action finite
    middle, half_width = interval
    return put(data, out_keys[0], loc.tanh().clamp_(-limit, limit).mul_(half_width).add_(middle))


def accepts_recurrent(module: LSTMModule | GRUModule) -> bool:
    return not module.recurrent_mode


def step_recurrent(module: LSTMModule | GRUModule, data: TensorDict) -> TensorDictBase:
    in_keys, out_keys = keys_of(module)
    entries, batch_size = entries_of(data), batch_size_of(data)
    inputs: list[Any] = [entries.get(key) for key in in_keys]
    if in_keys[-1] != "is_init" or not all(type(value) is Tensor for value in inputs):
        return module(data)
    features, *states, is_init = inputs
    count, dims = batch_size.numel(), len(batch_size)
    if features.ndim != dims + 1 or is_init.numel() != count:
        return module(data)
    if any(state.ndim != dims + 2 for state in states) or len(out_keys) != len(states) + 1:
        return module(data)
    # The data holds states as [*batch, layer, unit]; the network takes [layer, batch, unit].
    starts = is_init.reshape(count, 1, 1)
    states = [state.reshape(count, *state.shape[dims:]).masked_fill(starts, 0) for state in states]
    states = [state.transpose(0, 1).contiguous() for state in states]
    features = features.reshape(count, 1, -1)
    if type(module) is LSTMModule:
        output, states = children_of(module)["lstm"](features, tuple(states))
    else:
        output, *states = children_of(module)["gru"](features, states[0])
    put(data, out_keys[0], output.reshape(*batch_size, -1))
    for key, state in zip(out_keys[1:], states, strict=True):
        data.set(key, state.transpose(0, 1).reshape(*batch_size, len(state), -1))
    return data
