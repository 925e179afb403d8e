"""The private names by which rlnb looks inside torch's and tensordict's modules.

These functions run for each layer at each call, which is why they read ``__dict__`` directly.
"""

from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase, TensorDictParams
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def set_parameters(module: nn.Module, parameters: dict[str, Any]) -> None:
    module.__dict__["_parameters"] = parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def slots_of(module: nn.Module, name: str) -> dict[str, Any]:
    """The live dict in which ``module`` looks ``name`` up."""
    if name in module._parameters:
        return module._parameters
    # While tensordict has swapped a plain tensor in, it is an ordinary attribute.
    return module._buffers if name in module._buffers else module.__dict__


def tree_entries(params: TensorDictBase) -> Any:
    """The name and value of each direct entry of a parameter TensorDict."""
    if type(params) is TensorDictParams:
        params = params._param_td
    return params._tensordict.items() if type(params) is TensorDict else params.items()


def flat_weight_names(rnn: nn.RNNBase) -> list[str]:
    """The names of the weights, in the order that `torch.lstm` and `torch.gru` take them."""
    return rnn._flat_weights_names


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


def hooks_of(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """The live dicts of its hooks."""
    forward = module._forward_hooks, module._forward_pre_hooks
    return *forward, module._backward_hooks, module._backward_pre_hooks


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


def runs_every_member(sequence: Any) -> bool:
    """Whether a ``TensorDictSequential`` runs every member in place, and hides nothing."""
    own = sequence.__dict__
    return not (own["partial_tolerant"] or hides_outputs(sequence)) and sequence.inplace is None


def layer_in(wrapper: Any) -> Any:
    """A ``TensorDictModule``'s layer or function, if all it does is call that on its inputs."""
    own = wrapper.__dict__
    if own["inplace"] is not True or own["_kwargs"] is not None or own["method"] is not None:
        return None
    if own["method_kwargs"] or own["_get_kwargs"]:
        return None
    if "_call_module" in own or "_write_to_tensordict" in own:  # replaced on the object
        return None
    return own["module"] if "module" in own else own["_modules"]["module"]


def store(wrapper: Any, data: TensorDictBase, result: Any) -> TensorDictBase:
    """Writes what a ``TensorDictModule``'s layer returned, by tensordict's rules."""
    keys = wrapper._out_keys
    if isinstance(result, dict | TensorDictBase) and all(key in result for key in keys):
        result = tuple(result.get(key) for key in keys)
    elif not isinstance(result, tuple):
        result = () if result is None else (result,)
    if len(result) == len(keys) and all(type(value) is torch.Tensor for value in result):
        for key, value in zip(keys, result, strict=True):
            data = data if key == "_" else put(data, key, value)
        return data
    return wrapper._write_to_tensordict(data, result)


def put(data: TensorDictBase, key: NestedKey, value: Any) -> TensorDictBase:
    """``data.set(key, value)`` with every check, but without parsing a key that is a string."""
    if type(data) is TensorDict and type(key) is str:
        return data._set_str(key, value, inplace=False, validated=False)
    return data.set(key, value)


def draws_sample(sequence: TensorDictModuleBase) -> bool:
    """False for a probabilistic sequence whose last member scores a sample made before it."""
    return sequence.__dict__.get("_requires_sample", True)


def draws_plainly(sampler: TensorDictModuleBase) -> bool:
    """Whether it writes one sample from the global generator, with no check or warning."""
    return (
        sampler._generator is sampler._generator_key is sampler.num_samples is None
        and len(sampler._out_keys) == 1
        and sampler._out_keys != ["_"]
        and not validates_arguments()
    )


def validates_arguments() -> bool:
    """Whether distributions check their arguments. Importing TorchRL turns that off."""
    return torch.distributions.Distribution._validate_args


def in_backward_pass() -> bool:
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def suspend_weight_cache() -> list[Any]:
    """`parametrize.cached()` keeps one weight for a layer, whichever set of weights it came from.

    Returns the functions that turn the cache on again.
    """
    if not (depth := parametrize._cache_enabled):
        return []
    parametrize._cache_enabled = 0
    return [lambda: setattr(parametrize, "_cache_enabled", depth)]
