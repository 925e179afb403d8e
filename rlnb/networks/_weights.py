"""Weights as plain dicts, apart from the modules that use them.

A TorchRL loss keeps one copy of the critic's modules and several sets of weights for it: those of
each member of the ensemble, stacked on a first dimension, and their targets.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictParams
from torch import Tensor, nn

from rlnb._internals import modules as private
from rlnb._internals.modules import children_of, tree_entries
from rlnb.networks._running import Weights


def collect_weights(module: nn.Module, params: TensorDictBase, weights: Weights) -> Weights:
    """Adds to ``weights`` each layer's tensors in ``params``, which mirrors ``module``."""
    own = {}
    for name, value in tree_entries(params):
        child = None if isinstance(value, Tensor) else children_of(module).get(name)
        if child is None or type(child) is TensorDictParams:
            own[name] = value
        else:
            collect_weights(child, value, weights)
    if own and module not in weights:  # a layer used twice keeps its first set, as in TorchRL
        weights[module] = own
    return weights


def detached(weights: Weights) -> Weights:
    return {
        layer: {name: tensor.detach() for name, tensor in own.items()}
        for layer, own in weights.items()
    }


@contextmanager
def lent(weights: Weights) -> Iterator[list[nn.Module]]:
    """Makes layers use the given tensors as their own. Yields those that borrow a parameter."""
    loans, resumes = [], private.suspend_weight_cache() if weights else []
    try:
        for layer, own in weights.items():
            for name, tensor in own.items():
                is_tensor = isinstance(tensor, Tensor)
                slots = private.slots_of(layer, name) if is_tensor else children_of(layer)
                original = slots.get(name)
                if original is tensor:
                    continue
                if isinstance(layer, nn.RNNBase):
                    # cuDNN moves an RNN's weights into one buffer, which a view must not undergo.
                    tensor = tensor.clone()
                loans.append((layer, slots, name, original, tensor))
                slots[name] = tensor
        yield [layer for layer, slots, *_ in loans if slots is private.parameters_of(layer)]
    finally:
        for resume in resumes:
            resume()
        for layer, slots, name, original, tensor in loans:
            used, slots[name] = slots.get(name), original
            if used is not tensor and slots is private.buffers_of(layer):
                tensor.data.copy_(used)  # the layer assigned to its buffer, not updated it in place


def guard_backward(borrowers: list[nn.Module], outputs: Any) -> None:
    """The backward pass comes after the loan has ended. Make it an error to read weights then."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return
    unguarded = [layer for layer in borrowers if type(private.parameters_of(layer)) is not _Guarded]
    if unguarded and any(getattr(value, "requires_grad", False) for value in outputs.values()):
        for layer in unguarded:
            private.set_parameters(layer, _Guarded(private.parameters_of(layer)))


class _Guarded(dict[str, Any]):
    """A layer's own parameters, which are not those that its part of the graph was made with."""

    def __getitem__(self, name: str) -> Any:
        value = dict.__getitem__(self, name)
        if isinstance(value, nn.Parameter) and private.in_backward_pass():
            raise RuntimeError(
                f"A layer read its {name!r} during the backward pass, as torch.utils.checkpoint "
                "makes it do. The loss lent it a critic's or a target's weights for the forward "
                "pass only, so the gradient would be wrong. Remove the checkpoint, or give it "
                "the weights as arguments."
            )
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())  # a copy has borrowed nothing
