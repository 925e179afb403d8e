"""A seeded share of `differential.py`: each transform in its plainest case, and some mixtures."""

import pytest

from tests.rollouts.differential import TRANSFORMS, compare

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_transform(name):
    assert compare(name, seed=0) in ("replayed", "eager")


def test_mixtures():
    outcomes = [compare(name, seed) for seed, name in enumerate(list(TRANSFORMS)[::4], 1)]
    assert outcomes.count("replayed") >= len(outcomes) // 3
