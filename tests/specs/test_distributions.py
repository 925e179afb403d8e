"""Seeded statistical tests. Each would reject a right sampler on one seed in a thousand."""

import numpy as np
import pytest
import torch
from scipy import stats
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    Choice,
    Composite,
    MultiCategorical,
    MultiOneHot,
    OneHot,
    Unbounded,
)
from torchrl.envs import GymEnv

import rlnb
from tests.specs.zoo import INF, OWN, T, flags

N = 20_000
LEVEL = 1e-3


def assert_uniform_over(rows, expected):
    """The rows take exactly the ``expected`` values, equally often."""
    seen, counts = np.unique(np.asarray(rows).reshape(len(rows), -1), axis=0, return_counts=True)
    assert seen.tolist() == [np.ravel(value).tolist() for value in expected]
    assert stats.chisquare(counts).pvalue > LEVEL


def assert_follows(values, distribution):
    assert stats.kstest(values.double().numpy(), distribution.cdf).pvalue > LEVEL


def pairs(first, second):
    return [(a, b) for a in first for b in second]


# Joint distributions, so that dependence between variables or rows shows too.
DISCRETE = {
    "categorical": (Categorical(7), range(7)),
    "binary": (Binary(2), pairs([0, 1], [0, 1])),
    "one-hot": (OneHot(3, (2, 3)), pairs(range(3), range(3))),
    "one-hot wide": (OneHot(100), range(100)),
    "multi one-hot": (MultiOneHot([4, 6]), pairs(range(4), range(6))),
    "multi categorical": (MultiCategorical([4, 6]), pairs(range(4), range(6))),
    "shared mask": (Categorical(5, (2,), mask=flags("10011")), pairs([0, 3, 4], [0, 3, 4])),
    "row masks": (Categorical(4, (2,), mask=flags("1001", "0111")), pairs([0, 3], [1, 2, 3])),
    "one-hot masks": (OneHot(3, (2, 3), mask=flags("101", "011")), pairs([0, 2], [1, 2])),
    "multi one-hot mask": (MultiOneHot([3, 3], mask=flags("101110")), pairs([0, 2], [0, 1])),
    "multi mask": (MultiCategorical([2, 4], mask=flags("110111")), pairs([0, 1], [1, 2, 3])),
    "integers": (Bounded(T([-1, 5]), T([1, 6]), dtype=torch.int8), pairs([-1, 0, 1], [5, 6])),
    "stack": (OWN["stack"](), pairs(range(2), range(5))),
}


@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_specs_are_jointly_uniform(name):
    spec, expected = DISCRETE[name]
    assert_uniform_over(rlnb.to_numpy(spec, rlnb.rand(spec, N)), expected)


def test_small_batches_of_several_variables_are_jointly_uniform():
    draw = rlnb.sampler(MultiCategorical([4, 6]))
    assert_uniform_over(torch.cat([draw(100) for _ in range(200)]), pairs(range(4), range(6)))


def test_the_test_rejects_a_biased_sampler():
    with pytest.raises(AssertionError):
        assert_uniform_over((torch.rand(N) * 6).round(), range(7))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_finite_bounds_are_uniform(dtype):
    values = rlnb.rand(Bounded(T([-1.0, 3.0]), T([1.0, 10.0]), dtype=dtype), N)
    assert_follows(values[:, 0], stats.uniform(-1, 2))
    assert_follows(values[:, 1], stats.uniform(3, 7))
    assert stats.pearsonr(values[:, 0], values[:, 1]).pvalue > LEVEL


def test_unbounded_is_standard_normal():
    assert_follows(rlnb.rand(Unbounded(()), N), stats.norm())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_infinite_bounds_are_normal_or_exponential(dtype):
    spec = Bounded(T([-1, -INF, 2, -INF]), T([1, INF, INF, -2]), dtype=dtype)
    finite, free, above, below = rlnb.rand(spec, N).unbind(-1)
    assert_follows(finite, stats.uniform(-1, 2))
    assert_follows(free, stats.norm())
    assert_follows(above, stats.expon(2))
    assert_follows(-below, stats.expon(2))


def test_cartpole_observations_are_finite_and_inside():
    spec = GymEnv("CartPole-v1").observation_spec
    assert spec["observation"].high.isinf().any()
    values = rlnb.rand(spec, N)
    assert values["observation"].isfinite().all() and spec.is_in(values)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_largest_bounds_spread_over_the_range(dtype):
    largest = torch.finfo(dtype).max
    values = rlnb.rand(Bounded(-largest, largest, (), dtype=dtype), N)
    assert_follows(values.double() / largest, stats.uniform(-1, 2))


@pytest.mark.parametrize(("low", "high"), [(-(2**63), 2**63 - 1), (-(2**63), 2**62), (5, 3 << 55)])
def test_huge_integer_ranges_are_uniform_in_high_and_low_bits(low, high):
    values = rlnb.rand(Bounded(low, high, (), dtype=torch.int64), N)
    assert low <= values.min().item() and values.max().item() <= high
    assert_follows(values, stats.uniform(float(low), float(high - low)))
    assert_uniform_over(values & 7, range(8))


@pytest.mark.parametrize("nested", [False, True])
def test_each_sample_makes_its_own_choice(nested):
    ranges = [Bounded(0, 1, (2,)), Bounded(10, 11, (2,))]
    spec = Choice([Composite(a=part) for part in ranges] if nested else ranges)
    values = rlnb.rand(spec, (1000,))
    values = values["a"] if nested else values
    second = values > 5
    assert torch.equal(second[:, 0], second[:, 1])
    assert_uniform_over(second[:, 0].reshape(-1, 2), pairs([False, True], [False, True]))
    assert_follows(values[:, 0] % 10, stats.uniform())


def test_choices_of_words_and_of_unlike_composites_are_uniform():
    assert_uniform_over(rlnb.rand(OWN["choice of words"](), 400).tolist(), ["left", "right"])
    samples = rlnb.rand(OWN["choice of unlike composites"](), 400).unbind(0)
    assert_uniform_over([list(sample.keys()) for sample in samples], ["a", "b"])
