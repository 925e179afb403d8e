"""Actions and their probabilities, without building a distribution object.

`head` is the last module of a stochastic actor, and `inputs` has the parameters that it reads.
"""

import math
from functools import lru_cache
from typing import Any

import torch
from tensordict.nn import InteractionType, set_composite_lp_aggregate
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor
from torch.distributions import Categorical
from torch.nn.functional import softplus
from torchrl.modules import OneHotCategorical, TanhNormal
from torchrl.modules.distributions import utils as distribution_utils

from rlnb._internals.modules import validates_arguments
from rlnb._internals.tensors import edit_count

_OPTIONS = {"low", "high", "tanh_loc", "upscale", "event_dims", "safe_tanh"}
_LOG_CONSTANT = 0.5 * math.log(2 * math.pi) + 2 * math.log(2)
# Its exponential is zero in every floating-point type. Unlike −∞, it can be multiplied by zero.
LOG_ZERO = -1000.0


def draw(head: Any, inputs: dict[Any, Any]) -> tuple[Tensor, Tensor]:
    """A reparameterised sample, and its log-probability.

    For a = tanh(x) with x = loc + scale·ε, stretched by `radius`, that is the sum over the last
    dimension of log N(ε) − log scale − log radius − log(1 − tanh² x). The last term is written
    as 2·(log 2 − x − softplus(−2x)), which stays finite for any x.
    """
    if not _is_tanh_normal(head, *inputs.values()):
        with set_composite_lp_aggregate(True):
            return distribution_utils.rsample_and_log_prob(head.get_dist(inputs))
    loc, scale = inputs.values()
    noise = torch.randn(loc.shape, dtype=loc.dtype, device=loc.device)
    x = torch.addcmul(loc, noise, scale)
    action, radius = _squash(x, **head.distribution_kwargs)
    constant = noise.square().mul_(-0.5).sub_(_LOG_CONSTANT)
    if radius is not None:
        constant = constant - radius.log()
    # softplus(x, beta=−2) is −softplus(−2x) / 2.
    log_prob = (constant - scale.log()).add(x.sub(softplus(x, beta=-2), alpha=2), alpha=2)
    return action, log_prob.sum(-1)


def probabilities(head: Any, inputs: dict[Any, Any]) -> tuple[Tensor, Tensor]:
    """π and log π for each discrete action. An impossible action has `LOG_ZERO`."""
    if not _is_categorical(head, *inputs.values()):
        distribution = head.get_dist(inputs)
        return distribution.probs, distribution.logits.clamp(min=LOG_ZERO)
    (logits,) = inputs.values()
    log_probs = logits.log_softmax(-1).clamp(min=LOG_ZERO)
    return log_probs.exp(), log_probs


def act(head: Any, weights: Any, *inputs: Tensor) -> Any:
    """The action that `head` would write, bit for bit, or NotImplemented before any draw."""
    mode, first = interaction_type() or head.default_interaction_type, inputs[0]
    if head.distribution_class is Categorical:
        if mode is not InteractionType.RANDOM or not _is_categorical(head, *inputs):
            return NotImplemented
        logits = first - first.logsumexp(-1, keepdim=True)  # rounded as Categorical rounds them
        chances = logits.softmax(-1).reshape(-1, first.shape[-1])
        return torch.multinomial(chances, 1, replacement=True).view(first.shape[:-1])
    # TorchRL's tanh has a backward pass of its own.
    if not _is_tanh_normal(head, *inputs) or first.requires_grad or inputs[1].requires_grad:
        return NotImplemented
    if mode is InteractionType.RANDOM:
        first = first + torch.randn(first.shape, dtype=first.dtype, device=first.device) * inputs[1]
    elif mode is not InteractionType.DETERMINISTIC:
        return NotImplemented
    return _squash(first, **head.distribution_kwargs)[0]


def _squash(x: Tensor, low: Any = -1.0, high: Any = 1.0, **_: Any) -> tuple[Tensor, Tensor | None]:
    """tanh(x), stretched to [low, high]; and the radius, if it is stretched at all."""
    limit = 1 - torch.finfo(x.dtype).resolution  # keeps atanh of the action finite
    action = x.tanh().clamp(-limit, limit)
    if not isinstance(low, Tensor) and not isinstance(high, Tensor) and (low, high) == (-1, 1):
        return action, None
    if not torch.compiler.is_compiling():
        _check_bounds(low, high, *(edit_count(b) for b in (low, high) if isinstance(b, Tensor)))
    low, high = torch.as_tensor(low, device=x.device), torch.as_tensor(high, device=x.device)
    radius = (high - low) / 2
    return action * radius + (high + low) / 2, radius


@lru_cache(maxsize=16)  # reading a value makes Python wait for the device, so it is done once
def _check_bounds(low: Any, high: Any, *edits: int) -> None:
    if not torch.as_tensor(high > low).all():
        raise RuntimeError("TanhNormal's high must be greater than its low. Check its bounds.")


def _is_categorical(head: Any, logits: Any, *others: Any) -> bool:
    return (
        head.distribution_class in (Categorical, OneHotCategorical)
        and tuple(head.dist_keys) == ("logits",)
        and not (len(head.distribution_kwargs) or validates_arguments())
        and type(logits) is Tensor
        and logits.ndim > 0
        and logits.shape[-1] > 1
    )


def _is_tanh_normal(head: Any, loc: Any, scale: Any = None, *others: Any) -> bool:
    options = head.distribution_kwargs
    return (
        head.distribution_class is TanhNormal
        and tuple(head.dist_keys) == ("loc", "scale")
        and type(loc) is type(scale) is Tensor
        and loc.shape == scale.shape
        and loc.ndim > 0
        and loc.dtype in (torch.float32, torch.float64)
        and type(options) is dict
        and options.keys() <= _OPTIONS
        and not options.get("tanh_loc")
        and options.get("safe_tanh", True)
        and options.get("event_dims") in (None, 1)
        and _is_bound(options.get("low", 0), loc)
        and _is_bound(options.get("high", 0), loc)
    )


def _is_bound(value: Any, loc: Tensor) -> bool:
    if isinstance(value, Tensor):
        fits = value.dtype == loc.dtype and value.shape == loc.shape[loc.ndim - value.ndim :]
        return fits and not value.requires_grad
    return isinstance(value, (int, float))
