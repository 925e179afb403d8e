import pytest
from tensordict import lazy_stack

from rlnb.lessons import mdp
from rlnb.mdp import step_mdp


@pytest.mark.parametrize("exercise", mdp.EXERCISES)
def test_solutions_pass(exercise):
    assert exercise.check(exercise.solution).passed


def shares_lone_groups(old, new):
    both = {key for key in old.keys() & new.keys() if isinstance(old[key], dict)}
    return {**old, **new, **{key: shares_lone_groups(old[key], new[key]) for key in both}}


def reads_the_shared_keys(now, following):
    shared = list(following.keys())
    pairs = zip(now.tensordicts, following.tensordicts, strict=True)
    return lazy_stack([a.copy().update(b.select(*shared)) for a, b in pairs], now.stack_dim)


def centres_in_place(record, mean):
    result = step_mdp(record)
    result["obs"] -= mean
    return result


@pytest.mark.parametrize(
    ("exercise", "answer"),
    [
        (mdp.overlay_exercise, lambda old, new: {**old, **new}),
        (mdp.overlay_exercise, shares_lone_groups),
        (mdp.team_exercise, reads_the_shared_keys),
        (mdp.team_exercise, lambda now, following: now.update(following)),
        (mdp.centre_exercise, centres_in_place),
        (mdp.centre_exercise, lambda record, mean: centres_in_place(record.clone(), mean)),
    ],
)
def test_plausible_wrong_answers_fail(exercise, answer):
    verdict = exercise.check(answer)
    assert verdict.summary.startswith("Wrong")
    assert "Got" in verdict.details
