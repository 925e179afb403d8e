import pytest

from rlnb import lab
from rlnb.lessons import recurrent as lesson


@pytest.mark.parametrize("resets", [0.0, 0.2, 1.0])
@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
def test_every_way_across_resets_agrees_with_torchrl(cell, resets):
    candidates = lesson.across_resets(resets, width=4, rows=3, steps=20, cell=cell)
    comparison = lab.compare(candidates, rounds=1, seconds=1e-6)
    assert comparison.agreed == [name for name in candidates if not name.startswith("floor")]


def test_the_slices_are_marked_at_the_root_only():
    _, batch = lesson.dqn_on_slices(slices=3, length=4)
    assert batch["is_init"].flatten().nonzero().flatten().tolist() == [0, 4, 8]
    assert not batch["next", "is_init"].any()
