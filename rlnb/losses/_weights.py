"""Weights as plain dicts, apart from the modules that use them.

A TorchRL loss keeps one copy of the critic's modules and several sets of weights for it: those of
each member of the ensemble, stacked on a first dimension, and their targets.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictParams
from torch import Tensor, nn

from rlnb._internals.losses import buffers_of, slots_of, tree_entries
from rlnb._internals.modules import children_of

# For each layer, its tensors by name. A layer that is not listed uses its own.
Weights = dict[nn.Module, dict[str, Any]]


def weights_for(module: nn.Module, params: TensorDictBase) -> Weights:
    """Pairs each layer of ``module`` with its tensors in ``params``, which mirrors the module."""
    weights: Weights = {}
    _collect(module, params, weights)
    return weights


def _collect(module: nn.Module, params: TensorDictBase, weights: Weights) -> None:
    own = {}
    for name, value in tree_entries(params):
        child = None if isinstance(value, Tensor) else children_of(module).get(name)
        if child is None or type(child) is TensorDictParams:
            own[name] = value
        else:
            _collect(child, value, weights)
    if own and module not in weights:  # a layer used twice keeps its first set, as in TorchRL
        weights[module] = own


def detached(weights: Weights) -> Weights:
    return {
        layer: {name: tensor.detach() for name, tensor in own.items()}
        for layer, own in weights.items()
    }


def members(weights: Weights, size: int) -> list[Weights]:
    """Splits stacked weights into views, one set for each member. Gradients flow to the stack."""
    result: list[Weights] = [{layer: {} for layer in weights} for _ in range(size)]
    for layer, own in weights.items():
        for name, stacked in own.items():
            for member, view in zip(result, stacked.unbind(0), strict=True):
                member[layer][name] = view
    return result


@contextmanager
def lent(weights: Weights) -> Iterator[None]:
    """Makes each layer use the given tensors as its own, for modules that are called as such."""
    loans = []
    try:
        for layer, own in weights.items():
            for name, tensor in own.items():
                slots = slots_of(layer, name) if isinstance(tensor, Tensor) else children_of(layer)
                if slots.get(name) is tensor:
                    continue
                if isinstance(layer, nn.RNNBase):
                    # cuDNN moves an RNN's weights into one buffer, which a view must not undergo.
                    tensor = tensor.clone()
                loans.append((layer, slots, name, slots[name], tensor))
                slots[name] = tensor
        yield
    finally:
        for layer, slots, name, original, tensor in loans:
            used, slots[name] = slots[name], original
            if used is not tensor and slots is buffers_of(layer):
                tensor.data.copy_(used)  # the layer assigned to its buffer, not updated it in place
