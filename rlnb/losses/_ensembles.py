"""What stands in for vmap inside TorchRL's own loss code."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from rlnb._internals.losses import builds_own_vmap, torchrl_vmap
from rlnb.losses._networks import Network
from rlnb.losses._steps import Values
from rlnb.losses._weights import Weights, lent, members, weights_for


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
    result = data.expand(size, *data.shape) if in_dim is None else data.copy()
    network = Network(module, one_by_one=one_by_one)
    values = network.inputs(result)
    if method is not None or not network.takes(values):
        call = module if method is None else getattr(module, method)
        inputs = [data] * size if in_dim is None else data.unbind(0)
        return result.update(_on_tensordicts(call, members(weights, size), inputs))
    if network.stacks:
        outputs = network.run_stacked(weights, None, values)
    else:
        outputs = _on_tensors(network, members(weights, size), values)
    written = [key for key in module.out_keys if key in outputs and key != "_"]
    return result.update({key: outputs[key] for key in written})


def _on_tensors(network: Network, each: list[Weights], values: Values) -> Values:
    """The tensors that the members write, stacked. ``values`` has a row for each member."""
    rows = {key: value.unbind(0) for key, value in values.items()}
    outputs = [
        network.run(weights, Values({key: row[index] for key, row in rows.items()}))
        for index, weights in enumerate(each)
    ]
    written = [key for key in network.module.out_keys if isinstance(outputs[0].get(key), Tensor)]
    return Values({key: torch.stack([output[key] for output in outputs]) for key in written})


def _on_tensordicts(
    call: Callable[..., TensorDictBase], each: list[Weights], inputs: Sequence[TensorDictBase]
) -> dict[NestedKey, Tensor]:
    """The same, for a network that needs a TensorDict."""
    outputs = []
    for weights, data in zip(each, inputs, strict=True):
        with lent(weights):
            outputs.append(call(data.copy()))
    entries = outputs[0].items(True, True)
    written = [key for key, value in entries if value is not inputs[0].get(key, None)]
    return {key: torch.stack([output.get(key) for output in outputs]) for key in written}


class MappedNetwork:
    """A class attribute that takes the place of one of a loss's vmapped networks.

    TorchRL stores each as a closure over the module, which can be neither pickled nor copied.
    This builds the call from the loss that asks for it, so a copy calls its own critic.
    """

    def __init__(self, name: str, network: str, in_dim: int | None, method: str | None) -> None:
        self.name, self.network, self.in_dim, self.method = name, network, in_dim, method

    def __get__(self, loss: Any, owner: type | None = None) -> Any:
        if loss is None:
            return self
        return vars(loss)[self.name] if self.name in vars(loss) else partial(self._call, loss)

    def __set__(self, loss: Any, closure: object) -> None:
        """TorchRL's constructors assign their closures here. Only a user's own are kept."""
        if builds_own_vmap(loss):
            vars(loss)[self.name] = closure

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
