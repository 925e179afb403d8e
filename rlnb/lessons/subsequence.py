"""Lesson 4: models that are wired at random."""

from random import Random

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

Line = tuple[list[str], list[str]]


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


def memory(modules: int = 64, width: int = 16, batch: int = 32, kept: float = 0.5) -> int:
    """Bytes for the weights, and for the activations of four contenders."""
    return 4 * modules * width * (width + 4 * batch)
