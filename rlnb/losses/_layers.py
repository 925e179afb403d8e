"""Common layers as functions of their weights.

Given weights stacked on a first dimension, and inputs that start with that dimension too, each
function computes every member of an ensemble at once.
"""

from collections.abc import Callable
from typing import Any

import torch
from tensordict.nn import NormalParamExtractor, biased_softplus
from torch import Tensor, nn
from torch.nn import functional
from torchrl.modules import MLP

from rlnb._internals.modules import children_of, has_any_hooks
from rlnb.losses._weights import Weights

# These have no weights and treat each row alone, so their own `forward` serves an ensemble too.
WEIGHTLESS = frozenset(
    {
        nn.CELU,
        nn.Dropout,
        nn.ELU,
        nn.GELU,
        nn.Hardswish,
        nn.Hardtanh,
        nn.Identity,
        nn.LeakyReLU,
        nn.Mish,
        nn.ReLU,
        nn.ReLU6,
        nn.SELU,
        nn.SiLU,
        nn.Sigmoid,
        nn.Softplus,
        nn.Softsign,
        nn.Tanh,
        NormalParamExtractor,
    }
)


def run_layer(layer: Any, weights: Weights, *inputs: Tensor) -> Any:
    """What ``layer(*inputs)`` would return if it held ``weights``. It must be ``is_known``."""
    rule = RULES.get(type(layer))
    return layer.forward(*inputs) if rule is None else rule(layer, weights, *inputs)


def is_known(layer: Any) -> bool:
    """Whether ``run_layer`` can stand in for a call of ``layer``: exact types, without hooks."""
    kind = type(layer)
    if (kind not in RULES and kind not in WEIGHTLESS) or has_any_hooks(layer):
        return False
    if kind is NormalParamExtractor:  # the user's own mapping may have weights
        return all(type(child) is biased_softplus for child in children_of(layer).values())
    return all(map(is_known, children_of(layer).values())) if kind in _CHAINS else True


def _weight_and_bias(layer: Any, weights: Weights) -> tuple[Any, Any]:
    own = weights.get(layer)
    return (layer.weight, layer.bias) if own is None else (own["weight"], own.get("bias"))


def _linear(layer: nn.Linear, weights: Weights, x: Tensor) -> Tensor:
    weight, bias = _weight_and_bias(layer, weights)
    if weight.ndim == 2:
        # An RNN's output is a transposed view, for which `linear` takes a slower route.
        return functional.linear(x.contiguous(), weight, bias)
    rows = x if x.ndim == 3 else x.reshape(x.shape[0], x.shape[1:-1].numel(), x.shape[-1])
    y = rows.bmm(weight.mT) if bias is None else torch.baddbmm(bias.unsqueeze(1), rows, weight.mT)
    return y if rows is x else y.view(*x.shape[:-1], y.shape[-1])


def _layer_norm(layer: nn.LayerNorm, weights: Weights, x: Tensor) -> Tensor:
    weight, bias = _weight_and_bias(layer, weights)
    features = layer.normalized_shape
    if weight is None or weight.ndim == len(features):
        return functional.layer_norm(x, features, weight, bias, layer.eps)
    shape = (x.shape[0], *[1] * (x.ndim - weight.ndim), *features)
    y = functional.layer_norm(x, features, eps=layer.eps) * weight.view(shape)
    return y if bias is None else y + bias.view(shape)


def _sequential(layer: nn.Sequential, weights: Weights, x: Tensor) -> Any:
    for child in children_of(layer).values():
        x = run_layer(child, weights, x)
    return x


def _mlp(layer: MLP, weights: Weights, *inputs: Tensor) -> Any:
    y = _sequential(layer, weights, torch.cat(inputs, -1) if len(inputs) > 1 else inputs[0])
    shape = layer.out_features
    return y.view(*y.shape[:-1], *shape) if isinstance(shape, tuple | list) else y


_CHAINS = (nn.Sequential, MLP)

RULES: dict[type, Callable[..., Any]] = {
    nn.Linear: _linear,
    nn.LayerNorm: _layer_norm,
    nn.Sequential: _sequential,
    MLP: _mlp,
}
