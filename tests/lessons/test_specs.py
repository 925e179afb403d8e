import pytest
import torch

from rlnb.lessons import specs


def test_the_p_value_is_pearsons():
    # Two categories: a statistic of 4 on one degree of freedom is two standard deviations.
    assert specs.p_value(torch.tensor([60, 40])) == pytest.approx(0.0455, abs=1e-4)
    assert specs.p_value(torch.tensor([5, 5, 5])) == 1


def test_the_naive_sampler_has_the_distribution_that_the_race_does_not_check():
    indices = specs.gumbel_one_hot(5, (5000,)).nonzero()[:, 1]
    specs.same_distribution(torch.randint(5, (5000,)), indices)


def test_another_right_answer_passes():
    def by_search(mask):
        seen = mask.float().cumsum(-1)
        return torch.searchsorted(seen, torch.rand(len(mask), 1) * seen[:, -1:], right=True)[:, 0]

    assert specs.speed_exercise.check(by_search).passed
