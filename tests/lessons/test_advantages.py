import pytest
import torch
from tensordict import TensorDict

import rlnb
from rlnb.benchmarks import advantages as workloads
from rlnb.lessons import advantages as lesson
from rlnb.lessons.exercises import advantages as exercises


@pytest.mark.parametrize("width", [0, 8])
def test_the_contenders_agree_on_episodes_that_end_in_both_ways(width):
    candidates = workloads.estimators(envs=3, steps=60, episode=10, width=width)
    comparison = rlnb.compare(candidates, check=workloads.close, seconds=0.01, rounds=1)
    assert comparison.agreed == ["torchrl loop", "torchrl vectorized", "rlnb"]
    following = workloads.make_batch(3, 600, episode=10)["next"]
    assert 0 < following["terminated"].sum() < following["done"].sum()


def test_the_solutions_on_cases_worked_by_hand():
    done, ones = torch.tensor([True, True, False]), torch.ones(3)
    terminated = torch.tensor([True, False, False])
    errors = exercises.errors_exercise.solution(ones, ones, 4 * ones, done, terminated, 0.5)
    assert errors.tolist() == [0, 2, 2]
    ratios, advantages = torch.tensor([2.0, 2.0]), torch.tensor([1.0, -1.0])
    assert exercises.gain_exercise.solution(ratios.log(), 0, advantages, 0.5) == pytest.approx(
        -0.25
    )
    assert exercises.returns_exercise.solution(ones, ~terminated & done).tolist() == [1, 2, 1]


def test_a_cumsum_is_a_right_answer_too():
    def by_cumsum(reward, done):
        total, steps = reward.cumsum(0), torch.arange(len(reward))
        first = (steps * done.roll(1)).cummax(0).values
        return total - (total - reward)[first]

    verdict = exercises.returns_exercise.race(by_cumsum, seconds=0.01)
    assert verdict.passed and len(verdict.race.agreed) == 3


def test_the_curve_places_each_episode_where_it_ended():
    following = {"done": torch.tensor([[False], [True], [False]])}
    following["episode_reward"] = torch.tensor([[1.0], [2.0], [1.0]])
    curve, batch = lesson.GrowingCurve(frames=6), TensorDict(next=following, batch_size=[3])
    curve.add(batch)
    curve.add(batch)
    assert (curve.ends, curve.returns) == ([1, 4], [2, 2])
