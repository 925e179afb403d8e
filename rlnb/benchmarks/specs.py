"""Drawing from specs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchrl.data import (
    Bounded,
    Categorical,
    OneHot,
    TensorSpec,
)

from rlnb.lab import Candidate
from rlnb.specs import rand, sampler

Candidates = dict[str, Any]
Device = torch.device | str


def p_value(counts: Tensor) -> float:
    """Pearson's test: the chance that a fair die's counts are at least this uneven."""
    counts = counts.double().flatten()
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    freedom = counts.new_tensor(len(counts) - 1)
    return torch.special.gammaincc(freedom / 2, statistic / 2).item()


def same_distribution(expected: Tensor, actual: Tensor) -> None:
    """For large samples of indices: the same values occur, and each is as frequent as the next."""
    assert actual.shape == expected.shape, f"the shape is {list(actual.shape)}"
    assert actual.dtype == expected.dtype, f"the dtype is {actual.dtype}"
    wanted, (seen, counts) = expected.unique().tolist(), actual.unique(return_counts=True)
    assert seen.tolist() == wanted, f"the values are {seen.tolist()}, not {wanted}"
    assert len(seen) == 1 or p_value(counts) > 1e-6, f"the counts are uneven: {counts.tolist()}"


def _batch(samples: int) -> tuple[int, ...]:
    return () if samples == 1 else (samples,)


def draws(spec: TensorSpec, samples: int, floor: Callable[[], Any] | None = None) -> Candidates:
    shape = _batch(samples)
    libraries = {"torchrl": partial(spec.rand, shape), "rlnb": partial(sampler(spec), shape)}
    return {**libraries, "floor": Candidate(floor, check=False)} if floor else libraries


def one_hot(categories: int, samples: int = 1, device: Device = "cpu") -> Candidates:
    """The floor draws the indices, and writes no code."""
    floor = partial(torch.randint, categories, _batch(samples), device=device)
    return draws(OneHot(categories, device=device), samples, floor)


def bounded(samples: int = 1, device: Device = "cpu") -> Candidates:
    """Six floats in [-1, 1]. The floor draws the noise, and leaves it."""
    floor = partial(torch.rand, (*_batch(samples), 6), device=device)
    return draws(Bounded(-1.0, 1.0, (6,), device=device), samples, floor)


def masked(categories: int = 64, samples: int = 4096, device: Device = "cpu") -> Candidates:
    """One mask, which allows every other category. Compare with `same_distribution`."""
    mask = torch.arange(categories, device=device) % 2 == 0
    floor = partial(torch.randint, categories, (samples,), device=device)
    return draws(Categorical(categories, mask=mask, device=device), samples, floor)


def infinite_bounds() -> Candidates:
    """CartPole's observations, with no plan kept. TorchRL returns NaN, so check `same_shape`."""
    reach = torch.tensor([4.8, torch.inf, 0.42, torch.inf])
    spec = Bounded(-reach, reach)
    return {"torchrl": spec.rand, "rlnb": partial(rand, spec)}


def same_shape(expected: Tensor, actual: Tensor) -> bool:
    """For draws on which the two libraries differ by design."""
    return (expected.shape, expected.dtype) == (actual.shape, actual.dtype)
