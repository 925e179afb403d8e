"""Lesson 2: the races that only the lesson runs."""

from functools import partial

import torch
from torchrl.data import (
    Bounded,
    Categorical,
    Composite,
)

from rlnb.benchmarks.specs import Candidates, Device, bounded, draws, one_hot


def composite(keys: int = 8, device: Device = "cpu") -> Candidates:
    """The floor draws all the numbers in one call."""
    spec = Composite({f"joint{i}": Bounded(-1, 1, (6,), device=device) for i in range(keys)})
    return draws(spec, 1, partial(torch.rand, (keys, 6), device=device))


def kinds(samples: int, spec: str, device: Device = "cpu") -> Candidates:
    """The race on a spec given by its name, for sweeps."""
    if spec == "Categorical(10)":
        return draws(Categorical(10, device=device), samples)
    if spec == "OneHot(10)":
        return one_hot(10, samples, device)
    return bounded(samples, device=device)


def memory(categories: int, samples: int) -> int:
    """Bytes for the matrices that TorchRL's masked draw holds at once."""
    return 32 * categories * samples
