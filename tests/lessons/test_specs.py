import pytest
import torch

from rlnb.benchmarks import specs
from rlnb.lessons.exercises import specs as exercises


def test_the_p_value_is_pearsons():
    # Two categories: a statistic of 4 on one degree of freedom is two standard deviations.
    assert specs.p_value(torch.tensor([60, 40])) == pytest.approx(0.0455, abs=1e-4)
    assert specs.p_value(torch.tensor([5, 5, 5])) == 1


def test_another_right_answer_passes():
    def by_search(mask):
        seen = mask.float().cumsum(-1)
        return torch.searchsorted(seen, torch.rand(len(mask), 1) * seen[:, -1:], right=True)[:, 0]

    assert exercises.masked_rows.check(by_search).passed
