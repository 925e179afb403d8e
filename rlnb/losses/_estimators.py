"""Value estimators that call their network twice instead of vmapping it over (root, next)."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from rlnb._internals.losses import ValuePair, split_into_chunks, without_nan_observations
from rlnb.losses._base import NonFunctional, derived_class
from rlnb.losses._networks import Network
from rlnb.losses._weights import weights_for


class NonFunctionalEstimator(NonFunctional, ValuePair):
    """Mixed in ahead of one of TorchRL's value estimators."""

    @contextmanager
    def prepared_for(self, batch: TensorDictBase) -> Iterator[TensorDictBase]:
        # TorchRL freezes the network for the call, and afterwards unfreezes all of it.
        parameters = [p for network in self.networks().values() for p in network.parameters()]
        frozen = [p for p in parameters if not p.requires_grad]
        try:
            with super().prepared_for(batch) as batch:
                yield batch
        finally:
            for parameter in frozen:
                if parameter.requires_grad:
                    parameter.requires_grad_(False)

    def value_pair(
        self,
        module: Any,
        batch: TensorDictBase,
        params: TensorDictBase | None,
        next_params: TensorDictBase | None,
        key: NestedKey,
    ) -> tuple[Tensor, Tensor]:
        """The values of the root and of "next", which are also written to ``batch``."""
        if (params is None) != (next_params is None):
            raise ValueError("Give both params and target_params, or neither.")
        batch = without_nan_observations(self, batch, module.in_keys)
        root = batch.select(*module.in_keys, key, strict=False)
        following = batch.get("next").select(*module.in_keys, key, strict=False)
        if "is_init" in root:
            following["is_init"] = following["is_init"] | root["is_init"]
        network = Network(module)
        value = self._value(network, params, root, key)
        next_value = self._value(network, next_params, following, key)
        batch.set(key, value)
        batch.set(("next", key), next_value)
        return value, next_value

    def _value(
        self: Any, network: Network, params: Any, data: TensorDictBase, key: NestedKey
    ) -> Tensor:
        if params is not None and network.opaque:
            params = params.apply(torch.clone)  # the estimate must not move running statistics
        weights = {} if params is None else weights_for(network.module, params)
        chunks = [network.run(weights, chunk)[key] for chunk in split_into_chunks(self, data)]
        return torch.cat(chunks, self.value_chunk_dim % data.ndim) if chunks[1:] else chunks[0]


def convert_estimator(estimator: Any) -> Any:
    if not isinstance(estimator, NonFunctional):
        kind: type = type(estimator)
        estimator.__class__ = derived_class(NonFunctionalEstimator, kind)
        estimator.finish_conversion()
    return estimator
