"""Chains and randomly wired models, and the ways to run a part of one."""

from functools import partial
from random import Random
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from rlnb.lab import Benchmark
from rlnb.networks import function_of
from rlnb.subsequence import select_subsequence

Device = torch.device | str
Line = tuple[list[str], list[str]]


def chain(modules: int, width: int = 16, device: Device = "cpu") -> TensorDictSequential:
    """Linear layers from "h0" to "h1", from "h1" to "h2", and so on."""
    layers = (nn.Linear(width, width, device=device) for _ in range(modules))
    return TensorDictSequential(
        [TensorDictModule(layer, [f"h{i}"], [f"h{i + 1}"]) for i, layer in enumerate(layers)]
    )


def candidates(
    modules: int = 64, width: int = 16, batch: int = 32, kept: float = 0.5, device: Device = "cpu"
) -> dict[str, Any]:
    """Ways to get the key that lies the share ``kept`` along a chain, with gradients recorded."""
    model, length = chain(modules, width, device), max(1, round(kept * modules))
    key, x = f"h{length}", torch.randn(batch, width, device=device)
    data = TensorDict(h0=x, batch_size=[batch])
    layers = nn.Sequential(*(model[i].module for i in range(length)))

    def call(module: TensorDictSequential) -> torch.Tensor:
        return module(data.copy())[key]

    return {
        "naive whole model": partial(call, model),
        "torchrl": partial(call, model.select_subsequence(out_keys=[key])),
        "rlnb": partial(call, select_subsequence(model, out_keys=[key])),
        "floor arithmetic": partial(function_of(layers), x),
    }


def memory(modules: int = 64, width: int = 16, batch: int = 32, kept: float = 0.5) -> int:
    """Bytes for the weights, and for the activations of four contenders."""
    return 4 * modules * width * (width + 4 * batch)


def selecting(modules: int) -> dict[str, Any]:
    """Ways to select the first half of a chain. Each returns the keys that its result writes."""
    model, wanted = chain(modules, width=1), [f"h{modules // 2}"]
    return {
        "torchrl": lambda: model.select_subsequence(out_keys=wanted).out_keys,
        "rlnb": lambda: select_subsequence(model, out_keys=wanted).out_keys,
    }


BENCHMARKS = [
    Benchmark("subsequence/half-64", "Half of a chain of 64 Linear(16, 16)", candidates, 1.6),
    Benchmark(
        "subsequence/half-8-wide",
        "Half of a chain of 8 Linear(512, 512)",
        partial(candidates, modules=8, width=512),
    ),
    Benchmark("subsequence/select-64", "Selecting among 64 modules", partial(selecting, 64)),
    Benchmark(
        "subsequence/select-5000",
        "Selecting among 5,000 modules",
        partial(selecting, 5000),
        rounds=15,
    ),
]


def random_lines(seed: int, length: int) -> list[Line]:
    """The reads and writes of modules that share five keys, and so often overwrite them."""
    draw = Random(seed)

    def some() -> list[str]:
        return sorted({"abcde"[int(5 * draw.random())] for _ in range(2)})

    return [(some(), some()[:1] if draw.random() < 0.7 else some()) for _ in range(length)]


class _Blend(nn.Module):
    """A layer with any number of inputs and outputs, each of them one number wide."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.linear(torch.cat(inputs, -1)).tanh().split(1, -1)


def random_model(seed: int, length: int = 8) -> TensorDictSequential:
    """A sequence wired at random over the keys "a" to "e"."""
    lines = random_lines(seed, length)
    return TensorDictSequential([TensorDictModule(_Blend(len(r), len(w)), r, w) for r, w in lines])
