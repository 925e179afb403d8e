"""The tensors inside a case's arguments: finding them, differentiating by them, showing them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pprint import pformat
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict
from torch import Tensor, nn

from rlnb.lab._agreement import Disagreement

_FLOATS = torch.float32, torch.float64
_LONGEST_VALUE = 900
_MOST_SHARED_GROUPS = 6


def contents(value: Any) -> Any:
    """Modules and TensorDicts as plain containers. They print their shapes, not their values."""
    if isinstance(value, LazyStackedTensorDict):
        return [contents(member) for member in value.tensordicts]
    if isinstance(value, TensorDict | Mapping):
        return {key: contents(entry) for key, entry in value.items()}
    if isinstance(value, nn.Module):
        return dict([*value.named_parameters(remove_duplicate=False), *value.named_buffers()])
    if type(value) in (list, tuple):
        return type(value)(map(contents, value))
    return value


def settings(module: nn.Module) -> dict[str, str]:
    """What an answer may switch in a module and forget to switch back."""
    return {
        "layers in eval mode": str([name for name, m in module.named_modules() if not m.training]),
        "frozen weights": str([n for n, p in module.named_parameters() if not p.requires_grad]),
    }


def condition(value: Any) -> Any:
    """All that must be the same afterwards, for `value` to be unchanged."""
    return contents(value) | settings(value) if isinstance(value, nn.Module) else contents(value)


def tensors_in(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    value = contents(value)
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, entry in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors_in(entry, f"{path}[{key!r}]")


def _named_tensors(arguments: dict[str, Any]) -> dict[str, Tensor]:
    return dict(pair for name, value in arguments.items() for pair in tensors_in(value, name))


def trainable(arguments: dict[str, Any]) -> dict[str, Tensor]:
    return {path: t for path, t in _named_tensors(arguments).items() if t.requires_grad}


def overwrite(arguments: dict[str, Any]) -> None:
    """Double the floats and reverse the flags, in place. Most inputs stay valid under that."""
    tensors = [t for t in _named_tensors(arguments).values() if t.layout == torch.strided]
    # Whole storages, so that two views of one sequence still agree.
    for tensor in {t.untyped_storage().data_ptr(): t for t in tensors}.values():
        memory = tensor.new_empty(0).set_(tensor.untyped_storage())
        if memory.is_floating_point():
            memory.mul_(2)
        elif memory.dtype == torch.bool:
            memory.copy_(memory.flip(0))
    for tensor in tensors:
        torch.autograd.graph.increment_version(tensor)


def gradients_of(result: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """The gradient of a weighted sum of the result, by each input. Zero where none arrives."""
    # Equal weights would hide an error that cancels in a sum, as after a normalisation.
    terms = [
        (output.flatten() * torch.arange(1, 1 + output.numel()).cos().to(output)).sum()
        for _, output in tensors_in(result, "")
        if output.requires_grad
    ]
    found = {path: torch.zeros_like(tensor) for path, tensor in inputs.items()}
    live = {path: tensor for path, tensor in inputs.items() if tensor.requires_grad}
    if terms and live:
        gradients = torch.autograd.grad(terms, list(live.values()), materialize_grads=True)
        found.update(zip(live, gradients, strict=True))
    return found


def without_rounding(expected: Any, actual: Any, path: str) -> Any:
    """`actual`, with the expected tensor in place of each that differs from it only by rounding.

    Rounding is measured against a tensor's largest entry, since large terms may cancel in another.
    """
    if isinstance(expected, Tensor) and isinstance(actual, np.ndarray):
        raise Disagreement(f"{path} is a NumPy array, not a tensor")
    if isinstance(expected, dict) and isinstance(actual, dict):
        return {
            k: without_rounding(expected.get(k), x, f"{path}[{k!r}]") for k, x in actual.items()
        }
    floats = all(isinstance(x, Tensor) and x.dtype in _FLOATS for x in (expected, actual))
    if floats and not actual.ndim:  # a mean of flags has no dtype to inherit
        actual = actual.to(expected.dtype)
    if (
        floats
        and actual.dtype == expected.dtype
        and actual.shape == expected.shape
        and actual.numel()
    ):
        largest = expected.detach().nan_to_num(0, 0, 0).abs().max().item()
        if torch.allclose(actual, expected, rtol=1e-4, atol=1e-5 * max(1, largest)):
            return expected
    return actual


def sharing(arguments: dict[str, Any]) -> str:
    """The tensors that share memory, in words. Empty if none do."""
    at_address = defaultdict(list)
    for path, tensor in _named_tensors(arguments).items():
        if tensor.numel() and tensor.layout == torch.strided:
            at_address[tensor.untyped_storage().data_ptr()].append(path)
    groups = [" and ".join(paths) for paths in at_address.values() if len(paths) > 1]
    return "; ".join(groups[:_MOST_SHARED_GROUPS])


def not_contiguous(arguments: dict[str, Any]) -> str:
    """Their names, since the printed values do not show it. Empty if there are none."""
    strided = {
        path: t for path, t in _named_tensors(arguments).items() if t.layout == torch.strided
    }
    return ", ".join(path for path, tensor in strided.items() if not tensor.is_contiguous())


def describe(value: Any) -> str:
    if isinstance(value, nn.Module):
        text = _describe_module(value)
    elif hasattr(value, "__code__"):
        text = f"the function {value.__name__}. {value.__doc__ or ''}".strip()
    else:
        text = pformat(contents(value), width=90, sort_dicts=False, compact=True)
        if isinstance(value, Tensor) and value.numel() > 6:
            text = f"shape {list(value.shape)}\n{text}"
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]} …"


def _describe_module(module: nn.Module) -> str:
    """For a module that declares its keys, what matters is the wiring. For a layer, its numbers."""
    members = [member for member in module.modules() if hasattr(member, "in_keys")]
    if members:
        steps = (f"{m.in_keys} → {m.out_keys}" for m in members[1:] or members)
        return "\n  ".join([type(module).__name__, *steps])
    values = {name: tensor.detach() for name, tensor in contents(module).items()}
    return f"{module}\n{pformat(values, width=90, sort_dicts=False)}"
