import numpy as np
import pytest
import torch

from rlnb.lessons import measuring
from rlnb.lessons.exercises import measuring as exercises


@pytest.mark.parametrize(
    "returns",
    [exercises.returns_by_loop, exercises.returns_by_matrix, exercises.doubling_returns.solution],
)
def test_returns(returns):
    assert returns(torch.tensor([1.0, 0.0, 2.0]), 0.5).tolist() == [1.5, 1.0, 2.0]
    rewards = torch.rand(2, 1500)
    torch.testing.assert_close(returns(rewards, 0.9), exercises.returns_by_loop(rewards, 0.9))


def test_the_race_agrees_with_torchrl():
    rewards = torch.rand(2, 9)
    expected = measuring.rivals(rewards, 0.9)["torchrl"]()
    torch.testing.assert_close(exercises.returns_by_loop(rewards, 0.9), expected)


def test_other_right_answers_pass():
    def by_padding(rewards, gamma):
        for power in range(rewards.shape[-1].bit_length()):
            shifted = torch.nn.functional.pad(rewards, (0, 2**power))[..., 2**power :]
            rewards = rewards + gamma ** (2**power) * shifted
        return rewards

    assert exercises.paired_speedup.check(lambda old, new: np.median(np.divide(old, new))).passed
    assert exercises.doubling_returns.check(by_padding).passed
    assert exercises.amdahl.solution(0.5, 2) == pytest.approx(4 / 3)
