import pytest
import torch

import rlnb
from rlnb.lab._agreement import require_agreement
from rlnb.lab._timing import as_candidates
from rlnb.lessons import rollouts as lesson
from rlnb.lessons.rollouts._exercises import number_trajectories


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "benchmark", [b for b in lesson.BENCHMARKS if b.device == "cpu"], ids=lambda b: b.name
)
def test_the_contenders_run_and_agree(benchmark):
    results = {}
    for name, candidate in as_candidates(benchmark.make()).items():
        call = candidate.prepare()
        torch.manual_seed(0)
        result = call()
        if candidate.check:
            results[name] = result
    assert {"torchrl", "rlnb"} <= results.keys()
    for result in results.values():
        require_agreement(results["torchrl"], result, None)


def test_the_proof_can_fail():
    assert lesson.agrees_with_torchrl(lesson.Tally(), None, 4)
    assert not lesson.agrees_with_torchrl(lesson.Tally(in_place=True), None, 4)


def test_the_solution_numbers_trajectories_as_collect_does():
    batch = next(rlnb.collect(lesson.Drift(4, hazard=0.3), frames_per_batch=80))
    ids = number_trajectories(batch["next", "done"].squeeze(-1))
    assert ids.max() > 10
    assert torch.equal(ids, batch["collector", "traj_ids"])


def without_copies(step, steps):
    rows = [{key: torch.as_tensor(array) for key, array in step().items()} for _ in range(steps)]
    return {key: torch.stack([row[key] for row in rows]) for key in rows[0]}


def in_place(state, fresh, done):
    state[done] = fresh[done]
    return state


@pytest.mark.parametrize(
    ("exercise", "answer"),
    [
        (lesson.safe_record, without_copies),
        (lesson.partial_reset, lambda state, fresh, done: torch.where(done, fresh, state)),
        (lesson.partial_reset, in_place),
        (lesson.trajectory_ids, lambda done: done.cumsum(1) - done.long()),
    ],
)
def test_plausible_wrong_answers_fail(exercise, answer):
    assert exercise.check(exercise.solution).passed
    assert exercise.check(answer).summary.startswith("Wrong")
