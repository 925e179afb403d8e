"""Value estimators that call their network twice instead of vmapping it over (root, next)."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from rlnb._internals.losses import ValuePair, split_into_chunks, without_nan_observations
from rlnb.boundaries import cut_flags, lent_under_next
from rlnb.losses._base import NonFunctional, derived_class
from rlnb.losses._layers import mend_layers, restore
from rlnb.losses._switch import unchanged
from rlnb.networks import Program, Weights, lower
from rlnb.versions import untried


class NonFunctionalEstimator(NonFunctional, ValuePair):
    """Mixed in ahead of one of TorchRL's value estimators."""

    @contextmanager
    def prepared_for(self, batch: TensorDictBase) -> Iterator[TensorDictBase]:
        # TorchRL freezes the network for the call, and afterwards unfreezes all of it.
        parameters = [p for network in self.networks().values() for p in network.parameters()]
        frozen = [p for p in parameters if not p.requires_grad]
        undo = mend_layers(self.networks().values(), batch, noise=False)
        try:
            with self._with_flags(batch) as batch, super().prepared_for(batch) as batch:
                yield batch
        finally:
            restore(undo)
            for parameter in frozen:
                if parameter.requires_grad:
                    parameter.requires_grad_(False)

    def _with_flags(self: Any, batch: TensorDictBase) -> AbstractContextManager[TensorDictBase]:
        following = batch.get("next", None)
        if following is None:
            return unchanged(batch)
        return lent_under_next(batch, cut_flags(following, self.tensor_keys, None))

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
        program = lower(module)
        weights, next_weights = (_weights(program, each) for each in (params, next_params))
        if params is None and program.opaque and self._maps_both_at_once():
            # vmap would call the network once, so what state it has, such as a spectral norm's,
            # is the same for both and moves once. The second call gets a copy of it.
            lowered = [layer for step in program.steps for layer in step.layers]
            next_weights = {
                layer: {name: buffer.clone() for name, buffer in layer.named_buffers(recurse=False)}
                for layer in module.modules()
                if layer not in lowered
            }
        value = self._value(program, weights, root, key)
        next_value = self._value(program, next_weights, following, key)
        batch.set(key, value)
        batch.set(("next", key), next_value)
        return value, next_value

    def _maps_both_at_once(self: Any) -> bool:
        return not self.deactivate_vmap and self.value_chunk_size is self.num_chunks is None

    def _value(
        self: Any, program: Program, weights: Weights, data: TensorDictBase, key: NestedKey
    ) -> Tensor:
        chunks = [program(weights, chunk)[key] for chunk in split_into_chunks(self, data)]
        return torch.cat(chunks, self.value_chunk_dim % data.ndim) if chunks[1:] else chunks[0]


def _weights(program: Program, params: TensorDictBase | None) -> Weights:
    if params is None:
        return {}
    # The estimate must not move running statistics.
    return program.weights(params.apply(torch.clone) if program.opaque else params)


def convert_estimator(estimator: Any) -> Any:
    if not isinstance(estimator, NonFunctional) and not untried():
        kind: type = type(estimator)
        estimator.__class__ = derived_class(NonFunctionalEstimator, kind)
        estimator.finish_conversion()
    return estimator
