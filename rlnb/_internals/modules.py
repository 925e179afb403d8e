"""Looking inside torch's and tensordict's modules, and running the plain ones directly.

Every ``TensorDictModule`` call asks again whether it was given tensors or a TensorDict, whether
``skip_existing`` is on, and how its keys are spelt. Every ``nn.Module`` call looks for hooks and
fetches its weights. Around a small layer, each of the two takes as long as the arithmetic.

Nothing is cached, so a hook, a weight or a layer may change between any two calls. These functions
run for each layer at each call, which is why they read ``__dict__`` directly.
"""

from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase, skip_existing
from torch import Tensor, nn
from torch.nn import Linear, Sequential
from torch.nn.functional import linear
from torch.nn.modules import module as torch_module
from torchrl.modules import MLP, Actor, SafeModule, ValueOperator

__all__ = [
    "WRAPPERS",
    "children_of",
    "deterministic_part",
    "has_any_hooks",
    "has_global_hooks",
    "has_hooks",
    "hides_outputs",
    "is_plain_wrapper",
    "keys_of",
    "members_of",
    "put",
    "run_layer",
    "shortcut",
    "shortcuts_allowed",
]

# These exact types only fetch tensors, call a function and store what it returns.
WRAPPERS = frozenset({TensorDictModule, SafeModule, Actor, ValueOperator})

_MODULE_CALL = nn.Module.__call__
_IN_PLACE = {nn.Tanh: torch.tanh_, nn.ReLU: torch.relu_}


def children_of(module: nn.Module) -> dict[str, Any]:
    """The live dict of children. Unlike ``children()``, it lists a repeated child every time."""
    return module._modules


def members_of(sequence: TensorDictModuleBase) -> dict[str, Any]:
    """A sequence's members by name, repeated ones included. A list names them "0", "1"..."""
    return sequence._modules["module"]._modules


def keys_of(module: TensorDictModuleBase) -> tuple[list[Any], list[Any]]:
    """The keys that it reads, and all that it writes."""
    return module._in_keys, module._out_keys


def hides_outputs(sequence: TensorDictModuleBase) -> bool:
    """Whether it has ``selected_out_keys``."""
    return sequence._select_before_return


def deterministic_part(actor: TensorDictModuleBase) -> TensorDictModuleBase:
    """The members of a probabilistic sequence that come before its distribution."""
    return actor._det_part


def has_hooks(module: nn.Module) -> bool:
    """Whether it has a hook, a ``forward`` or a compiled call of its own."""
    own = module.__dict__
    return bool(
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or "forward" in own
        or own.get("_compiled_call_impl")
    )


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def has_any_hooks(module: nn.Module) -> bool:
    """Whether calling ``module`` does anything but run its class's ``forward``."""
    return has_hooks(module) or has_global_hooks()


def shortcuts_allowed() -> bool:
    """Whether no global mode is on. Ask once, before any number of calls to the functions below."""
    return not (skip_existing() or has_global_hooks())


def is_plain_wrapper(module: Any) -> bool:
    """Whether all it does is call a function on its inputs, in order, and store the result."""
    if type(module) not in WRAPPERS or has_hooks(module):
        return False
    own = module.__dict__
    return (
        own["inplace"] is True
        and own["_kwargs"] is None
        and own["method"] is None
        and not (own["method_kwargs"] or own["_get_kwargs"])
    )


def shortcut(module: Any, data: TensorDictBase) -> bool:
    """Do what ``module(data)`` does and return True, or do nothing and return False."""
    if type(data) is not TensorDict or not is_plain_wrapper(module):
        return False
    own, inputs = module.__dict__, []
    for key in own["_in_keys"]:
        value = data._tensordict.get(key) if type(key) is str else data.get(key, None)
        if type(value) is not Tensor:
            return False
        inputs.append(value)
    layer = own["module"] if "module" in own else own["_modules"]["module"]
    result = run_layer(layer, inputs[0]) if len(inputs) == 1 else layer(*inputs)
    keys = own["_out_keys"]
    if type(result) is Tensor and len(keys) == 1 and keys[0] != "_":
        put(data, keys[0], result)
    else:
        module._write_to_tensordict(data, _as_tuple(result, keys))
    return True


def _as_tuple(result: Any, keys: list[NestedKey]) -> tuple[Any, ...]:
    if isinstance(result, tuple):
        return result
    if isinstance(result, dict | TensorDictBase) and all(key in result for key in keys):
        return tuple(result.get(key) for key in keys)
    return () if result is None else (result,)


def put(data: TensorDictBase, key: NestedKey, value: Any) -> TensorDictBase:
    """``data.set(key, value)`` with every check, but without parsing a key that is a string."""
    if type(data) is TensorDict and type(key) is str:
        return data._set_str(key, value, inplace=False, validated=False)
    return data.set(key, value)


def run_layer(layer: Any, x: Any) -> Any:
    """``layer(x)``. A multilayer perceptron runs as the few tensor operations that it is."""
    kind = type(layer)
    if kind.__call__ is not _MODULE_CALL or has_hooks(layer):
        return layer(x)
    is_chain = kind is Sequential or (kind is MLP and type(layer.out_features) is int)
    if not is_chain and kind is not Linear:
        return layer.forward(x)
    is_fresh = False  # whether x was made here, so that nobody else holds it
    for child in layer._modules.values() if is_chain else (layer,):
        kind = type(child)
        if kind is Linear and not has_hooks(child):
            own = child._parameters
            # They are not there while tensordict has swapped others in.
            is_fresh = "weight" in own and "bias" in own
            x = linear(x, own["weight"], own["bias"]) if is_fresh else child.forward(x)
        elif is_fresh and kind in _IN_PLACE and type(x) is Tensor and not has_hooks(child):
            x, is_fresh = _IN_PLACE[kind](x), False
        else:
            x, is_fresh = run_layer(child, x), False
    return x
