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


def rounds_to_the_nearest(low, high, samples):
    return (low + torch.rand(samples) * (high - low)).round().long()


def truncates_towards_zero(low, high, samples):
    return (low + torch.rand(samples) * (high - low + 1)).long()


def forgets_the_offsets(indices, sizes):
    codes = torch.zeros(*indices.shape[:-1], sum(sizes), dtype=torch.bool)
    return codes.scatter_(-1, indices, True)


def takes_the_first_allowed(mask):
    return mask.long().argmax(-1)


@pytest.mark.parametrize(
    ("exercise", "answer"),
    [
        (specs.integer_range, rounds_to_the_nearest),
        (specs.integer_range, truncates_towards_zero),
        (specs.multi_one_hot, forgets_the_offsets),
        (specs.masked_rows, takes_the_first_allowed),
        (specs.masked_rows, lambda mask: torch.randint(mask.shape[1], mask.shape[:1])),
    ],
)
def test_plausible_wrong_answers_fail(exercise, answer):
    verdict = exercise.check(answer)
    assert verdict.summary.startswith("Wrong")
    assert "Got" in verdict.details


def test_another_right_answer_passes():
    assert specs.masked_rows.check(lambda mask: mask.float().multinomial(1)[:, 0]).passed
