"""Lesson 4, sub-sequences: the naive versions, the workloads and the exercises."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from random import Random
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from rlnb._internals.modules import is_plain_wrapper, run_layer, shortcut
from rlnb.lab import Benchmark, Exercise
from rlnb.subsequence import select_subsequence
from rlnb.subsequence._passes import needed_steps
from rlnb.subsequence._running import run_directly

__all__ = [
    "BENCHMARKS",
    "EXERCISES",
    "candidates",
    "chain",
    "is_plain_wrapper",
    "live_exercise",
    "memory",
    "needed_steps",
    "random_model",
    "rerun_exercise",
    "run_directly",
    "selecting",
    "shortcut",
    "target_exercise",
]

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
        "floor arithmetic": partial(run_layer, layers, x),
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


def _random_lines(seed: int, length: int) -> list[Line]:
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
    lines = _random_lines(seed, length)
    return TensorDictSequential([TensorDictModule(_Blend(len(r), len(w)), r, w) for r, w in lines])


def live_modules(lines: list[Line], wanted: list[str]) -> list[int]:
    needed, kept = set(wanted), []
    for index, (reads, writes) in reversed(list(enumerate(lines))):
        if needed & set(writes):
            kept.append(index)
            needed = (needed - set(writes)) | set(reads)  # subtract first: x → x still needs x
    return kept[::-1]


def _live_cases() -> Iterator[tuple[list[Line], list[str]]]:
    yield [(["a"], ["b"]), (["b"], ["c"]), (["a"], ["d"])], ["c"]
    yield [(["a"], ["y"]), (["b"], ["y"])], ["y"]
    yield [(["x"], ["h"]), (["h"], ["h"])], ["h"]
    for seed in range(30):
        lines = _random_lines(seed, 3 + seed // 5)
        yield lines, lines[-1][1]


def affected_modules(lines: list[Line], changed: list[str]) -> list[int]:
    dirty, affected = set(changed), []
    for index, (reads, writes) in enumerate(lines):
        if dirty & set(reads):
            affected.append(index)
            dirty |= set(writes)
        else:
            dirty -= set(writes)  # overwritten by a value that has not changed
    return affected


def _rerun_cases() -> Iterator[tuple[list[Line], list[str]]]:
    yield [(["x"], ["h"]), (["h", "goal"], ["y"]), (["y"], ["z"]), (["h"], ["v"])], ["goal"]
    yield [(["a"], ["y"]), (["b"], ["y"]), (["y"], ["z"])], ["a"]
    for seed in range(30):
        lines = _random_lines(seed, 3 + seed // 5)
        yield lines, lines[0][0][:1]


def frozen_part(model: TensorDictSequential, key: str) -> TensorDictSequential:
    # Select first, to copy less. Copy before freezing, or the parent would freeze too.
    return deepcopy(select_subsequence(model, out_keys=[key])).requires_grad_(False)


def _target_cases() -> Iterator[tuple[TensorDictSequential, str]]:
    for modules, key in [(2, "h1"), (4, "h2"), (4, "h4")]:
        yield chain(modules, width=2), key


def _run_target(function: Callable[..., Any], model: TensorDictSequential, key: str) -> Any:
    part = function(model, key)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 1
    return {
        "output after the model was updated": part(TensorDict(h0=torch.ones(2)))[key],
        "its weights need gradients": [p.requires_grad for p in part.parameters()],
        "the model's weights need gradients": [p.requires_grad for p in model.parameters()],
    }


live_exercise = Exercise(live_modules, _live_cases)
rerun_exercise = Exercise(affected_modules, _rerun_cases)
target_exercise = Exercise(frozen_part, _target_cases, run=_run_target)
EXERCISES = [live_exercise, rerun_exercise, target_exercise]
