import pytest
import torch
from tensordict import TensorDict

from rlnb.batching import loop_map, vmap
from rlnb.lessons import batching


@pytest.mark.parametrize("exercise", batching.EXERCISES)
def test_solutions_pass(exercise):
    assert exercise.check(exercise.solution).passed


def test_the_shape_exercise_describes_vmap():
    for batch, feature, in_dim, out_dim in batching.shape_exercise.cases():
        data = TensorDict(x=torch.empty(batch + feature), batch_size=batch)
        shape = vmap(lambda row: row, in_dim, out_dim)(data)["x"].shape
        assert list(shape) == batching.mapped_shape(batch, feature, in_dim, out_dim)


def counts_feature_dimensions(batch, feature, in_dim, out_dim):
    return list(torch.empty(batch + feature).movedim(in_dim, out_dim).shape)


def loops(q, states, actions):
    return loop_map(loop_map(q, (None, 0)), (0, None))(states, actions)


def transposed(q, states, actions):
    return vmap(vmap(q, (0, None)), (None, 0))(states, actions)


def forgets_the_factor_two(weight, batch):
    return (batch["obs"] @ weight - batch["target"]).abs() * batch["obs"].norm(dim=1)


@pytest.mark.parametrize(
    ("exercise", "answer"),
    [
        (batching.shape_exercise, counts_feature_dimensions),
        (batching.pairs_exercise, loops),
        (batching.pairs_exercise, transposed),
        (batching.gradient_exercise, forgets_the_factor_two),
    ],
)
def test_plausible_wrong_answers_fail(exercise, answer):
    verdict = exercise.check(answer)
    assert verdict.summary.startswith("Wrong")
    assert "Got" in verdict.details
