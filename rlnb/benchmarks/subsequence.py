"""Running a part of a chain of modules, and selecting that part."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from rlnb.networks import function_of
from rlnb.subsequence import select_subsequence

Device = torch.device | str


def chain(modules: int, width: int = 16, device: Device = "cpu") -> TensorDictSequential:
    """Linear layers from "h0" to "h1", from "h1" to "h2", and so on."""
    layers = (nn.Linear(width, width, device=device) for _ in range(modules))
    return TensorDictSequential(
        [TensorDictModule(layer, [f"h{i}"], [f"h{i + 1}"]) for i, layer in enumerate(layers)]
    )


def part_of_a_chain(
    modules: int = 64,
    width: int = 16,
    batch: int = 32,
    kept: float = 0.5,
    device: Device = "cpu",
    naive: Callable[..., Any] | None = None,
) -> dict[str, Any]:
    """Ways to get the key that lies the share ``kept`` along a chain, with gradients recorded."""
    model, length = chain(modules, width, device), max(1, round(kept * modules))
    key, x = f"h{length}", torch.randn(batch, width, device=device)
    data = TensorDict(h0=x, batch_size=[batch])
    layers = nn.Sequential(*(model[i].module for i in range(length)))

    def call(module: TensorDictSequential) -> torch.Tensor:
        return module(data.copy())[key]

    return {
        **({"naive whole model": partial(naive, model, data, key)} if naive else {}),
        "torchrl": partial(call, model.select_subsequence(out_keys=[key])),
        "rlnb": partial(call, select_subsequence(model, out_keys=[key])),
        "floor arithmetic": partial(function_of(layers), x),
    }


def selecting(modules: int) -> dict[str, Any]:
    """Ways to select the first half of a chain. Each returns the keys that its result writes."""
    model, wanted = chain(modules, width=1), [f"h{modules // 2}"]
    return {
        "torchrl": lambda: model.select_subsequence(out_keys=wanted).out_keys,
        "rlnb": lambda: select_subsequence(model, out_keys=wanted).out_keys,
    }
