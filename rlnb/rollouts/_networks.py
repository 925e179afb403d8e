"""A multilayer perceptron as the few tensor operations that it is.

Calling an ``nn.Module`` and fetching its weights takes as long as a small layer's arithmetic.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchrl.modules import MLP

from rlnb._internals import rollouts as private


def run_network(network: Any, x: Tensor) -> Any:
    """``network(x)``, given that no hook is registered for all modules."""
    kind = type(network)
    if kind not in _KNOWN or private.has_hooks(network):
        return network(x)
    if kind is nn.Linear:
        own = private.own_parameters(network)
        if "weight" in own and "bias" in own:  # not while tensordict has swapped others in
            return functional.linear(x, own["weight"], own["bias"])
    elif kind is nn.Tanh:
        return torch.tanh(x)
    elif kind is nn.Sequential or (kind is MLP and type(network.out_features) is int):
        for layer in private.layers(network):
            x = run_network(layer, x)
        return x
    return network.forward(x)


_KNOWN = frozenset({nn.Linear, nn.Tanh, nn.ReLU, nn.Sequential, MLP})
