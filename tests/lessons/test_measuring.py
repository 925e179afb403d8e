import numpy as np
import pytest
import torch

import rlnb
from rlnb.lessons import measuring


@pytest.mark.parametrize(
    "returns",
    [measuring.returns_by_loop, measuring.returns_by_matrix, measuring.doubling_returns.solution],
)
def test_returns(returns):
    assert returns(torch.tensor([1.0, 0.0, 2.0]), 0.5).tolist() == [1.5, 1.0, 2.0]
    rewards = torch.rand(2, 1500)
    torch.testing.assert_close(returns(rewards, 0.9), measuring.returns_by_loop(rewards, 0.9))


def test_the_race_agrees_with_torchrl():
    result = rlnb.compare(measuring.candidates(steps=9), seconds=0.01)
    assert result.agreed == ["naive loop", "torchrl", "matrix"]


def test_other_right_answers_pass():
    def by_padding(rewards, gamma):
        for power in range(rewards.shape[-1].bit_length()):
            shifted = torch.nn.functional.pad(rewards, (0, 2**power))[..., 2**power :]
            rewards = rewards + gamma ** (2**power) * shifted
        return rewards

    assert measuring.paired_speedup.check(lambda old, new: np.median(np.divide(old, new))).passed
    assert measuring.doubling_returns.check(by_padding).passed
    assert measuring.amdahl.solution(0.5, 2) == pytest.approx(4 / 3)
