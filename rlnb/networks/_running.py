"""Running a network's steps with given weights: alone, or for a whole ensemble at once.

`step(weights, values)` reads the tensors that `step.reads` names, and returns a dict of new ones.
"""

from typing import Any

import torch
from torch import nn

Weights = dict[nn.Module, dict[str, Any]]  # for each layer, its tensors by name


def run(steps: list[Any], weights: Weights, values: Any) -> Any:
    for step in steps:
        values.update(step(weights, values))
    return values


def run_ensemble(steps: list[Any], weights: Weights, size: int, values: Any) -> Any:
    """The same, where every weight and every value has a row for each of `size` members."""
    for step in steps:
        if step.stacks:  # as linear layers do: one batched product serves all the members
            values.update(step(weights, values))
            continue
        # A fused RNN kernel takes one set of weights, so each member gets a regular call.
        own = {layer: weights[layer] for layer in step.layers if layer in weights}
        inputs = rows({key: values[key] for key in step.reads}, size)
        outputs = [step(*member) for member in zip(members(own, size), inputs, strict=True)]
        values.update({key: torch.stack([one[key] for one in outputs]) for key in outputs[0]})
    return values


def members(weights: Weights, size: int) -> list[Weights]:
    """Each member's own weights."""
    split = {layer: rows(tensors, size) for layer, tensors in weights.items()}
    return [{layer: split[layer][k] for layer in split} for k in range(size)]


def rows(stacked: dict[Any, Any], size: int) -> list[dict[Any, Any]]:
    """A row is a view: it copies nothing, and its gradient flows back to the stack."""
    views = {name: tensor.unbind(0) for name, tensor in stacked.items()}
    return [{name: views[name][k] for name in views} for k in range(size)]
