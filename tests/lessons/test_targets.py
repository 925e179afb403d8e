import pytest
import torch

from rlnb.lab import Disagreement, compare
from rlnb.lessons import targets as lesson
from rlnb.targets import SoftUpdate


@pytest.mark.parametrize(
    "benchmark", [b for b in lesson.BENCHMARKS if "1024" not in b.title], ids=lambda b: b.name
)
def test_all_contenders_agree(benchmark):
    result = compare(benchmark.make(), benchmark.baseline, benchmark.check, seconds=0.01, rounds=1)
    assert not result.errors
    assert result.speedup("rlnb") > 0


def test_the_race_notices_an_update_that_does_nothing(monkeypatch):
    monkeypatch.setattr(SoftUpdate, "step", lambda self: None)
    with pytest.raises(Disagreement, match="'rlnb' disagrees"):
        compare(lesson.candidates(8), seconds=0.01, rounds=1)


@torch.no_grad()
def averages_the_buffers(source, target, tau):
    for s, t in zip(source.state_dict().values(), target.state_dict().values(), strict=True):
        t.copy_((1 - tau) * t + tau * s)


def by_identity(targets, sources):
    return list(
        {id(t): (t, s) for t, s in zip(targets, sources, strict=True) if t is not s}.values()
    )


def by_value(targets, sources):
    return list(
        {t.item(): (t, s) for t, s in zip(targets, sources, strict=True) if t != s}.values()
    )


@pytest.mark.parametrize(
    ("exercise", "answer"),
    [
        (lesson.catching_up, lambda tau, every: tau * every),
        (lesson.with_buffers, lesson.naive_update),
        (lesson.with_buffers, averages_the_buffers),
        (lesson.tied_weights, by_identity),
        (lesson.tied_weights, by_value),
    ],
)
def test_plausible_wrong_answers_fail(exercise, answer):
    verdict = exercise.check(answer)
    assert verdict.summary.startswith("Wrong")
    assert "Got" in verdict.details


@pytest.mark.parametrize("exercise", lesson.EXERCISES)
def test_solutions_pass(exercise):
    assert exercise.check(exercise.solution).passed
