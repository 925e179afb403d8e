"""Naive samplers, and the workloads that race them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.distributions import Uniform
from torch.nn.functional import gumbel_softmax
from torchrl.data import (
    Bounded,
    Categorical,
    Choice,
    Composite,
    MultiCategorical,
    OneHot,
    TensorSpec,
    Unbounded,
)

from rlnb.lab import Benchmark, Candidate
from rlnb.specs import rand, sampler, to_numpy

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


def gumbel_one_hot(n: int, shape: tuple[int, ...], device: Device = "cpu") -> Tensor:
    return gumbel_softmax(torch.zeros(*shape, n, device=device), hard=True).bool()


def _naive_bounded(spec: Bounded, shape: tuple[int, ...]) -> Tensor:
    return Uniform(spec.low, spec.high).sample(shape)


def _batch(samples: int) -> tuple[int, ...]:
    return () if samples == 1 else (samples,)


def _race(
    spec: TensorSpec,
    samples: int,
    naive: Callable[[], Any] | Candidate | None = None,
    floor: Callable[[], Any] | None = None,
) -> Candidates:
    shape = _batch(samples)
    candidates = {
        "naive": naive,
        "torchrl": partial(spec.rand, shape),
        "rlnb": partial(sampler(spec), shape),
        "floor": floor and Candidate(floor, check=False),
    }
    return {name: call for name, call in candidates.items() if call is not None}


def one_hot(categories: int, samples: int = 1, device: Device = "cpu") -> Candidates:
    """The floor draws the indices, and writes no code."""
    shape = _batch(samples)
    # Gumbel noise gives the same distribution from other random numbers.
    naive = Candidate(partial(gumbel_one_hot, categories, shape, device), check=False)
    floor = partial(torch.randint, categories, shape, device=device)
    return _race(OneHot(categories, device=device), samples, naive, floor)


def bounded(samples: int = 1, alike: bool = True, device: Device = "cpu") -> Candidates:
    """Six floats, in one range or in a range each. The floor draws the noise, and leaves it."""
    reach = 1.0 if alike else torch.linspace(0.4, 2.5, 6)
    spec, shape = Bounded(-reach, reach, (6,), device=device), _batch(samples)
    floor = partial(torch.rand, (*shape, 6), device=device)
    return _race(spec, samples, partial(_naive_bounded, spec, shape), floor)


def composite(keys: int = 8, device: Device = "cpu") -> Candidates:
    spec = Composite({f"joint{i}": Bounded(-1, 1, (6,), device=device) for i in range(keys)})

    def naive() -> TensorDict:
        return TensorDict({key: _naive_bounded(leaf, ()) for key, leaf in spec.items()})

    return _race(spec, 1, naive, partial(torch.rand, (keys, 6), device=device))


def masked(categories: int = 64, samples: int = 4096, device: Device = "cpu") -> Candidates:
    """One mask, which allows every other category. Compare with `same_distribution`."""
    mask = torch.arange(categories, device=device) % 2 == 0
    logits = mask.float().log().expand(samples, -1)
    return _race(
        Categorical(categories, mask=mask, device=device),
        samples,
        naive=lambda: gumbel_softmax(logits).argmax(-1),
        floor=partial(torch.randint, categories, (samples,), device=device),
    )


def _own_masks(rows: int = 4096, categories: int = 64) -> Candidates:
    mask = torch.rand(rows, categories).argsort(-1) < categories // 2
    return _race(Categorical(categories, (rows,), mask=mask), 1)


def kinds(samples: int, spec: str, device: Device = "cpu") -> Candidates:
    """The race on a spec given by its name, for sweeps."""
    if spec == "Categorical(10)":
        return _race(Categorical(10, device=device), samples)
    if spec == "OneHot(10)":
        return one_hot(10, samples, device)
    return bounded(samples, device=device)


def memory(categories: int, samples: int) -> int:
    """Bytes for the float matrices that Gumbel-softmax holds at once."""
    return 32 * categories * samples


def _unplanned(make: Callable[[], TensorSpec], samples: int = 1) -> Candidates:
    spec, shape = make(), _batch(samples)
    return {"torchrl": partial(spec.rand, shape), "rlnb": partial(rand, spec, shape)}


def _conversion(make: Callable[[], TensorSpec], samples: int, safe: bool | None) -> Candidates:
    spec = make()
    value = rand(spec, _batch(samples))
    return {
        "torchrl": partial(spec.to_numpy, value, safe),
        "rlnb": partial(to_numpy, spec, value, safe),
    }


def _same_shape(expected: Tensor, actual: Tensor) -> bool:
    """For draws on which the two libraries differ by design."""
    return (expected.shape, expected.dtype) == (actual.shape, actual.dtype)


def _torque() -> Bounded:
    return Bounded(-1, 1, (6,))


def _cartpole() -> Bounded:
    reach = torch.tensor([4.8, torch.inf, 0.42, torch.inf])
    return Bounded(-reach, reach)


def _two_ranges() -> Choice:
    return Choice([Bounded(0, 1, (6,)), Bounded(10, 11, (6,))])


def _row(name: str, title: str, make: Callable[[], Candidates], **options: Any) -> Benchmark:
    return Benchmark(f"specs/{name}", title, make, seconds=1.0, **options)


BENCHMARKS = [
    _row("one-hot-10", "sampler, OneHot(10), one", partial(one_hot, 10), target=1.5),
    _row(
        "one-hot-10x100000",
        "sampler, OneHot(10) × 100,000",
        partial(one_hot, 10, 100_000),
        target=1.8,
    ),
    _row(
        "one-hot-1000x1024", "sampler, OneHot(1000) × 1,024", partial(one_hot, 1000, 1024), target=4
    ),
    _row("bounded", "sampler, Bounded (6,), one", bounded, target=3),
    _row("bounded-x4096", "sampler, Bounded (6,) × 4,096", partial(bounded, 4096), target=2),
    _row("composite-8", "sampler, Composite of 8 Bounded (6,), one", composite, target=3),
    _row(
        "masked-64x4096",
        "sampler, Categorical(64) with one mask × 4,096",
        masked,
        target=30,
        check=same_distribution,
    ),
    _row(
        "masked-rows",
        "sampler, 4,096 rows of Categorical(64), a mask each",
        _own_masks,
        check=same_distribution,
    ),
    _row(
        "bounded-ranges", "sampler, Bounded (6,) with six ranges, one", partial(bounded, 1, False)
    ),
    _row(
        "bounded-ranges-x4096",
        "sampler, Bounded (6,) with six ranges × 4,096",
        partial(bounded, 4096, alike=False),
    ),
    _row(
        "multi-categorical",
        "sampler, MultiCategorical of 3 variables in 32 envs, one",
        lambda: _race(MultiCategorical([3, 4, 5], (32, 3)), 1),
    ),
    _row(
        "categorical-x100000",
        "sampler, Categorical(10) × 100,000",
        partial(kinds, 100_000, "Categorical(10)"),
    ),
    _row(
        "choice-x1000",
        "sampler, Choice of two ranges × 1,000 (TorchRL chooses once for all)",
        lambda: _race(_two_ranges(), 1000),
        check=_same_shape,
    ),
    _row("rand-bounded", "rand, Bounded (6,), one", partial(_unplanned, _torque)),
    _row(
        "rand-categorical",
        "rand, Categorical(10), one",
        partial(_unplanned, lambda: Categorical(10)),
    ),
    _row("rand-unbounded", "rand, Unbounded (6,), one", partial(_unplanned, lambda: Unbounded(6))),
    _row(
        "rand-infinite-bounds",
        "rand, CartPole's bounds, one (TorchRL returns NaN)",
        partial(_unplanned, _cartpole),
        check=_same_shape,
    ),
    _row("to-numpy", "to_numpy, Bounded (6,), one", partial(_conversion, _torque, 1, None)),
    _row(
        "to-numpy-safe",
        "to_numpy with safe=True, Bounded (6,), one",
        partial(_conversion, _torque, 1, True),
    ),
]
