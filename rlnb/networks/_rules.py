"""The table of what rlnb knows. To teach it a layer, write a function and add a row to `RULES`.

A rule's function returns what `layer(*inputs)` would if the layer held the given weights. The
rule of a module that reads keys may return NotImplemented, to have the module called after all.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from tensordict.nn import (
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
    biased_softplus,
)
from torch import Tensor, nn
from torch.nn import functional
from torchrl import modules
from torchrl.modules.models.utils import SquashDims

from rlnb._internals import modules as private
from rlnb._internals.methods import Methods
from rlnb._internals.modules import children_of, has_global_hooks, has_hooks, parameters_of
from rlnb.networks._distributions import act
from rlnb.networks._running import Weights

Class = TypeVar("Class", bound=type)


class Rule(NamedTuple):
    function: Callable[..., Any]  # (layer, weights, *inputs)
    stacks: bool = True  # whether it also takes weights and inputs with a row for each member
    has_parts: bool = False  # if so, the function first takes the functions of the layer's children
    covers: Callable[[Any], bool] | None = None  # whether it is right for this layer's options
    is_random: Callable[[Any], bool] | None = None
    after_linear: Callable[..., Any] | None = None  # a function that may overwrite its input


def _weight_and_bias(layer: Any, weights: Weights) -> tuple[Any, Any]:
    if (own := weights.get(layer)) is not None:
        return own["weight"], own.get("bias")
    return layer.weight, layer.bias


def _weightless(layer: nn.Module, weights: Weights, x: Tensor) -> Any:
    return layer.forward(x)


def _overwriting_tanh(weights: Weights, x: Tensor) -> Tensor:
    return x.tanh() if x.requires_grad else x.tanh_()


def _overwriting_relu(weights: Weights, x: Tensor) -> Tensor:
    return x.relu() if x.requires_grad else x.relu_()


def _linear(layer: nn.Linear, weights: Weights, x: Tensor) -> Tensor:
    # A policy's call. The parameters are not there while tensordict has swapped others in.
    if not weights and len(own := parameters_of(layer)) == 2:
        return functional.linear(x, own["weight"], own["bias"])
    weight, bias = _weight_and_bias(layer, weights)
    if weight.ndim == 2:
        return functional.linear(x, weight, bias)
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


def _group_norm(layer: nn.GroupNorm, weights: Weights, x: Tensor) -> Tensor:
    return functional.group_norm(x, layer.num_groups, *_weight_and_bias(layer, weights), layer.eps)


def _convolution(layer: Any, weights: Weights, x: Tensor) -> Tensor:
    convolve = (torch.conv1d, torch.conv2d, torch.conv3d)[len(layer.stride) - 1]
    options = layer.stride, layer.padding, layer.dilation, layer.groups
    return convolve(x, *_weight_and_bias(layer, weights), *options)


def _sequential(parts: list[Any], layer: nn.Module, weights: Weights, x: Tensor) -> Any:
    for part in parts:
        x = part(weights, x)
    return x


def _mlp(parts: list[Any], layer: modules.MLP, weights: Weights, *inputs: Tensor) -> Any:
    y = _sequential(parts, layer, weights, inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1))
    shape = layer.out_features
    return y.view(*y.shape[:-1], *shape) if isinstance(shape, (tuple, list)) else y


def _conv_net(parts: list[Any], layer: modules.ConvNet, weights: Weights, x: Tensor) -> Tensor:
    if x.ndim <= 4:
        return _sequential(parts, layer, weights, x)
    return _sequential(parts, layer, weights, x.flatten(0, -4)).unflatten(0, x.shape[:-3])


def _tanh(module: modules.TanhModule, weights: Weights, *inputs: Tensor) -> tuple[Tensor, ...]:
    bounds, outputs = weights.get(module) or dict(module.named_buffers()), []
    for key, x in zip(module.out_keys, inputs, strict=True):
        name = key if isinstance(key, str) else "_".join(key)
        low, high, y = bounds[f"{name}_low"], bounds[f"{name}_high"], x.tanh()
        if module.clamp:
            limit = 1 - torch.finfo(y.dtype).resolution
            y = y.clamp(-limit, limit)
        outputs.append(low + (high - low) * (y + 1) / 2 if module.non_trivial else y)
    return tuple(outputs)


def _greedy(module: modules.QValueModule, weights: Weights, *inputs: Tensor) -> Any:
    """The best action, the values of all the allowed ones, and the value of the best."""
    q = inputs[0].where(inputs[1], torch.finfo(inputs[0].dtype).min) if inputs[1:] else inputs[0]
    if (space := module.action_space) == "categorical":
        chosen, best = q.max(-1, keepdim=True)
        action = best.squeeze(-1)
    else:
        action = module.action_func_mapping[space](q)
        choose = module.action_value_func_mapping.get(space)
        chosen = choose(q, action) if choose else (q * action).sum(-1, keepdim=True)
    key, specs = module.out_keys[0], module.spec
    if (spec := specs.get(key, None)) is not None:
        group = specs if isinstance(key, str) else specs[key[:-1]]
        if spec.shape[len(group.shape) :] != action.shape[q.ndim - 1 :]:
            return NotImplemented  # the module knows whether to reshape the action or to refuse it
    return (action, q, chosen)[: len(module.out_keys)]


def _has_stock_scale(layer: NormalParamExtractor) -> bool:
    """A mapping of the user's own may have weights."""
    return all(type(child) is biased_softplus for child in children_of(layer).values())


def _pads_with_zeros(layer: Any) -> bool:
    return layer.padding_mode == "zeros" and not any(map(callable, vars(layer).values()))


def _only_draws(module: Any) -> bool:
    """Whether it writes one sample of a distribution that `act` knows, and nothing else."""
    known = module.distribution_class in (modules.TanhNormal, torch.distributions.Categorical)
    return known and not module.return_log_prob and private.draws_plainly(module)


ACTIVATIONS = (
    *(nn.CELU, nn.ELU, nn.GELU, nn.Hardswish, nn.Hardtanh, nn.Identity, nn.LeakyReLU, nn.Mish),
    *(nn.ReLU, nn.ReLU6, nn.SELU, nn.SiLU, nn.Sigmoid, nn.Softplus, nn.Softsign, nn.Tanh),
)
SAMPLERS = ProbabilisticTensorDictModule, modules.SafeProbabilisticModule
_POOLS = nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d
_RESHAPES = nn.Flatten, SquashDims, modules.Squeeze2dLayer

# Exact types: a subclass may compute anything.
RULES: dict[type, Rule] = {
    **dict.fromkeys(ACTIVATIONS, Rule(_weightless)),
    nn.Tanh: Rule(_weightless, after_linear=_overwriting_tanh),
    nn.ReLU: Rule(_weightless, after_linear=_overwriting_relu),
    nn.Dropout: Rule(_weightless, is_random=lambda layer: layer.training and layer.p > 0),
    NormalParamExtractor: Rule(_weightless, covers=_has_stock_scale),
    nn.Linear: Rule(_linear),
    nn.LayerNorm: Rule(_layer_norm),
    nn.Sequential: Rule(_sequential, has_parts=True),
    modules.MLP: Rule(_mlp, has_parts=True),
    **dict.fromkeys(
        (nn.Conv1d, nn.Conv2d, nn.Conv3d), Rule(_convolution, stacks=False, covers=_pads_with_zeros)
    ),
    **dict.fromkeys((*_POOLS, *_RESHAPES), Rule(_weightless, stacks=False)),
    nn.GroupNorm: Rule(_group_norm, stacks=False),
    modules.ConvNet: Rule(_conv_net, stacks=False, has_parts=True),
    modules.TanhModule: Rule(_tanh, stacks=False),
    modules.QValueModule: Rule(_greedy, stacks=False),
    **dict.fromkeys(
        SAMPLERS, Rule(act, stacks=False, covers=_only_draws, is_random=lambda module: True)
    ),
}

# The modules that read and write a TensorDict, by what they do.
KINDS: dict[type, str] = {
    **dict.fromkeys(
        (TensorDictModule, modules.SafeModule, modules.Actor, modules.ValueOperator), "wrapper"
    ),
    **dict.fromkeys((TensorDictSequential, modules.SafeSequential), "sequence"),
    modules.QValueActor: "sequence",
    **dict.fromkeys((modules.TanhModule, modules.QValueModule, *SAMPLERS), "rule"),
    **dict.fromkeys((modules.LSTMModule, modules.GRUModule), "recurrent"),
    **dict.fromkeys((ProbabilisticTensorDictSequential, modules.ProbabilisticActor), "actor"),
    modules.SafeProbabilisticTensorDictSequential: "actor",
}

# What the rules, and the walk over the modules, do in place of calling it.
STOOD_IN_FOR = Methods(
    {kind: "forward" for kind, rule in RULES.items() if rule.function is not _weightless}
    | dict.fromkeys((*KINDS, nn.Tanh, nn.ReLU, nn.LSTM, nn.GRU), "forward")
    | dict.fromkeys((*SAMPLERS, modules.ProbabilisticActor), "forward get_dist")
    | {TensorDictModule: "forward _call_module _write_to_tensordict"}
    | {modules.TanhNormal: "__init__ update sample rsample log_prob"}
    | {torch.distributions.Categorical: "__init__ sample", modules.OneHotCategorical: "__init__"}
)


def lowers_like(known: type) -> Callable[[Class], Class]:
    """Declares that a subclass of a TensorDict module computes just what `known` does."""

    def declare(subclass: Class) -> Class:
        KINDS[subclass] = KINDS[known]
        return subclass

    return declare


def core_of(module: modules.LSTMModule | modules.GRUModule) -> nn.RNNBase:
    """The `nn.LSTM` or `nn.GRU` inside."""
    return module.lstm if isinstance(module, modules.LSTMModule) else module.gru


def fusable(module: nn.Module) -> bool:
    """Whether one call of PyTorch's fused RNN kernel gives just what calling `module` would."""
    if KINDS.get(type(module)) != "recurrent":
        return False
    core = core_of(module)
    return (
        type(core) in (nn.LSTM, nn.GRU, modules.LSTM, modules.GRU)
        and module.recurrent_backend in ("pad", "auto")
        and not (core.bidirectional or (core.dropout and core.num_layers > 1))
        and not (has_hooks(module) or has_hooks(core) or has_global_hooks())
    )
