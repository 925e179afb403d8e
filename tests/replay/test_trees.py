import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlnb.replay._trees import MinTree, SumTree

VALUES = st.sampled_from([0.0, 0.0, 0.25, 1.0, 3.0, 2.0**30])  # their sums are exact


@given(st.integers(1, 90), st.integers(2, 5), st.integers(1, 4), st.data())
def test_any_tree_agrees_with_a_running_sum(size, fan_out, top, data):
    sums, minima = SumTree(size, fan_out, top), MinTree(size, fan_out, top)
    plain = np.full(size, np.nan)
    changes = st.lists(st.tuples(st.integers(0, size - 1), VALUES), min_size=1, max_size=30)
    for _ in range(3):
        rows, values = map(np.array, zip(*data.draw(changes), strict=True))
        sums.set(rows, values), minima.set(rows, values)
        plain[rows] = values
        ends = np.nan_to_num(plain).cumsum()
        assert (sums.total(), minima.minimum()) == (ends[-1], np.nanmin(plain))
        if ends[-1]:
            fractions = np.arange(64) / 64
            expected = ends.searchsorted(fractions * ends[-1], side="right")
            assert sums.find(fractions).tolist() == expected.tolist()


@pytest.mark.parametrize("seed", range(20))
def test_rounding_never_finds_an_empty_row(seed):
    random = np.random.default_rng(seed)
    values = 10 ** random.uniform(-12, 12, 300) * (random.random(300) < 0.3)
    tree = SumTree(1000, 4, 3)
    tree.set(np.arange(300), values)
    borders = values.cumsum() / values.sum()
    fractions = np.concatenate(
        [[0, 1], borders, np.nextafter(borders, 0), np.nextafter(borders, 2)]
    )
    assert (tree.levels[0][tree.find(fractions)] > 0).all()
