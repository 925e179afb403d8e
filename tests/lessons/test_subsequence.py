import pytest
import torch

from rlnb import select_subsequence
from rlnb.benchmarks import subsequence as workloads
from rlnb.lessons import subsequence as lesson
from rlnb.lessons.exercises import subsequence as exercises


@pytest.mark.parametrize("kept", [0.01, 0.5, 1])
def test_the_contenders_agree(kept):
    first, *others = (call() for call in workloads.part_of_a_chain(modules=4, kept=kept).values())
    assert all(torch.equal(first, other) for other in others)


def test_both_libraries_select_the_first_half():
    assert [call() for call in workloads.selecting(4).values()] == [["h1", "h2"]] * 2


def test_the_solution_keeps_what_rlnb_keeps():
    for seed in range(20):
        model = lesson.random_model(seed)
        lines, wanted = [(m.in_keys, m.out_keys) for m in model.module], model.out_keys[:1]
        kept = [model[index] for index in exercises.live_exercise.solution(lines, wanted)]
        assert kept == list(select_subsequence(model, out_keys=wanted).module)
