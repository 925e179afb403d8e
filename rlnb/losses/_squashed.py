"""Drawing an action with its log-probability, without building a distribution object."""

import math
from typing import Any

import torch
from tensordict.nn import set_composite_lp_aggregate
from torch import Tensor
from torch.nn.functional import softplus
from torchrl.modules import TanhNormal
from torchrl.modules.distributions.utils import rsample_and_log_prob

_OPTIONS = {"low", "high", "tanh_loc", "upscale", "event_dims", "safe_tanh"}
_LOG_CONSTANT = 0.5 * math.log(2 * math.pi) + 2 * math.log(2)


def draw(head: Any, inputs: dict[Any, Any]) -> tuple[Tensor, Tensor]:
    """A reparameterised sample of the distribution that ``head`` makes, and its log-probability."""
    if _is_squashed_normal(head, inputs):
        return squashed_normal(*inputs.values(), **head.distribution_kwargs)
    with set_composite_lp_aggregate(True):
        return rsample_and_log_prob(head.get_dist(inputs))


def squashed_normal(
    loc: Tensor, scale: Tensor, low: Any = -1.0, high: Any = 1.0, **_: Any
) -> tuple[Tensor, Tensor]:
    """a = tanh(x) with x = loc + scale·ε, stretched to [low, high], and log p(a).

    log p(a) = log N(ε) − log scale − log(1 − tanh² x) − log((high − low) / 2), summed over the last
    dimension, where log(1 − tanh² x) = 2·(log 2 − x − softplus(−2x)) stays finite for any x.
    """
    noise = torch.randn(loc.shape, dtype=loc.dtype, device=loc.device)
    x = torch.addcmul(loc, noise, scale)
    limit = 1 - torch.finfo(x.dtype).resolution
    action = x.tanh().clamp(-limit, limit)
    constant = noise.square().mul_(-0.5).sub_(_LOG_CONSTANT)
    if isinstance(low, Tensor) or isinstance(high, Tensor) or (low, high) != (-1, 1):
        low, high = torch.as_tensor(low, device=x.device), torch.as_tensor(high, device=x.device)
        radius = (high - low) / 2
        if not torch.compiler.is_compiling() and not _capturing(x) and not radius.min().item() > 0:
            raise RuntimeError("TanhNormal's high must be greater than its low. Check its bounds.")
        action = torch.addcmul(low + radius, radius, action)
        constant = constant - radius.log()
    # softplus(x, beta=−2) is −softplus(−2x) / 2.
    log_prob = (constant - scale.log()).add(x.sub(softplus(x, beta=-2), alpha=2), alpha=2)
    return action, log_prob.sum(-1)


def _capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _is_squashed_normal(head: Any, inputs: dict[Any, Any]) -> bool:
    options = head.distribution_kwargs
    if head.distribution_class is not TanhNormal or type(options) is not dict:
        return False
    if tuple(head.dist_keys) != ("loc", "scale") or len(inputs) != 2:
        return False
    loc, scale = inputs.values()
    return (
        type(loc) is type(scale) is Tensor
        and loc.shape == scale.shape
        and loc.ndim > 0
        and loc.dtype in (torch.float32, torch.float64)
        and options.keys() <= _OPTIONS
        and not options.get("tanh_loc")
        and options.get("safe_tanh", True)
        and options.get("event_dims") in (None, 1)
        and all(_is_bound(options.get(name, 0), loc) for name in ("low", "high"))
    )


def _is_bound(value: Any, loc: Tensor) -> bool:
    if isinstance(value, Tensor):
        return value.dtype == loc.dtype and value.shape == loc.shape[loc.ndim - value.ndim :]
    return isinstance(value, int | float)
