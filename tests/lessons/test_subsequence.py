from copy import deepcopy

import pytest
import torch

from rlnb import select_subsequence
from rlnb.lessons import subsequence as lesson


@pytest.mark.parametrize("kept", [0.01, 0.5, 1])
def test_the_contenders_agree(kept):
    first, *others = (call() for call in lesson.candidates(modules=4, kept=kept).values())
    assert all(torch.equal(first, other) for other in others)


def test_both_libraries_select_the_first_half():
    assert [call() for call in lesson.selecting(4).values()] == [["h1", "h2"]] * 2


def test_the_solution_keeps_what_rlnb_keeps():
    for seed in range(20):
        model = lesson.random_model(seed)
        lines, wanted = [(m.in_keys, m.out_keys) for m in model.module], model.out_keys[:1]
        kept = [model[index] for index in lesson.live_modules(lines, wanted)]
        assert kept == list(select_subsequence(model, out_keys=wanted).module)


def never_forgets(lines, wanted):
    needed, kept = set(wanted), []
    for index, (reads, writes) in reversed(list(enumerate(lines))):
        if needed & set(writes):
            kept.insert(0, index)
            needed |= set(reads)
    return kept


def direct_readers(lines, changed):
    return [index for index, (reads, _) in enumerate(lines) if set(reads) & set(changed)]


@pytest.mark.parametrize(
    ("exercise", "answer"),
    [
        (lesson.live_exercise, never_forgets),
        (lesson.rerun_exercise, direct_readers),
        (
            lesson.target_exercise,
            lambda m, k: select_subsequence(m, None, [k]).requires_grad_(False),
        ),
        (lesson.target_exercise, lambda m, k: deepcopy(m).requires_grad_(False)),
    ],
)
def test_a_tempting_answer_fails(exercise, answer):
    assert exercise.check(exercise.solution).passed
    assert not exercise.check(answer).passed
