"""What stands in for vmap inside TorchRL's own loss code."""

from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase

from rlnb._internals.losses import torchrl_vmap
from rlnb.losses._networks import Network
from rlnb.losses._weights import lent, members, weights_for


def call_ensemble(
    module: Any,
    data: TensorDictBase,
    params: TensorDictBase,
    *,
    in_dim: int | None,
    method: str | None = None,
    one_by_one: bool = False,
) -> TensorDictBase:
    """What ``vmap(module, (in_dim, 0))(data, params)`` returns, by regular calls."""
    size = params.shape[0]
    weights = weights_for(module, params)
    shared = in_dim is None
    result = data.expand(size, *data.shape) if shared else data.copy()
    network = Network(module, one_by_one=one_by_one)
    if network.stacks and not network.recurrent and method is None:
        values = network.run_stacked(weights, None, result)
        return result.update({key: values[key] for key in module.out_keys if key != "_"})

    call = module if method is None else getattr(module, method)
    inputs = [data] * size if shared else data.unbind(0)
    outputs = []
    for own_weights, own_input in zip(members(weights, size), inputs, strict=True):
        with lent(own_weights):
            outputs.append(call(own_input.copy()))
    for key, value in outputs[0].items(True, True):
        if value is not inputs[0].get(key, None):
            result.set(key, torch.stack([output.get(key) for output in outputs]))
    return result


class MappedNetwork:
    """A class attribute that takes the place of one of a loss's vmapped networks.

    TorchRL stores each as a closure over the module, which can be neither pickled nor copied.
    This builds the call from the loss that asks for it, so a copy calls its own critic.
    """

    def __init__(self, network: str, in_dim: int | None, method: str | None) -> None:
        self.network, self.in_dim, self.method = network, in_dim, method

    def __get__(self, loss: Any, owner: type | None = None) -> Any:
        return self if loss is None else partial(self._call, loss)

    def __set__(self, loss: Any, closure: object) -> None:
        """TorchRL's constructors assign their closures here. They are not kept."""

    def _call(self, loss: Any, data: TensorDictBase, params: TensorDictBase) -> TensorDictBase:
        module = getattr(loss, self.network)
        if not params.ndim:  # IQL does not stack the weights of a single critic
            params = params.unsqueeze(0)
        loop = getattr(loss, "deactivate_vmap", False)
        # Only vmap can give every member the same random numbers.
        if loss.uses_vmap or loss.vmap_randomness == "same":
            options = {"randomness": loss.vmap_randomness, "pseudo_vmap": loop}
            return torchrl_vmap(module, (self.in_dim, 0), func=self.method, **options)(data, params)
        call = partial(
            call_ensemble,
            module,
            params=params,
            in_dim=self.in_dim,
            method=self.method,
            one_by_one=loop,
        )
        return loss.call_on_sequences(call, module, data)
