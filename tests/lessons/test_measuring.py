import pytest
import torch

import rlnb
from rlnb.lessons import measuring


@pytest.mark.parametrize(
    "returns",
    [measuring.returns_by_loop, measuring.returns_by_matrix, measuring.returns_by_doubling],
)
def test_returns(returns):
    assert returns(torch.tensor([1.0, 0.0, 2.0]), 0.5).tolist() == [1.5, 1.0, 2.0]
    rewards = torch.rand(2, 1500)
    torch.testing.assert_close(returns(rewards, 0.9), measuring.returns_by_loop(rewards, 0.9))


def test_the_race_agrees_with_torchrl():
    result = rlnb.compare(measuring.candidates(steps=9), seconds=0.01)
    assert result.agreed == ["naive loop", "torchrl", "matrix"]


def test_plausible_wrong_answers_fail():
    assert not measuring.paired_speedup.check(lambda old, new: sum(old) / sum(new)).passed
    assert not measuring.amdahl.check(lambda share, gain: 1 - share + share * gain).passed
    assert measuring.overall_speedup(0.5, 2) == pytest.approx(4 / 3)
