import pytest
import torch

import rlnb
from rlnb.lab._agreement import require_agreement
from rlnb.lab._timing import as_candidates
from rlnb.lessons import rollouts as lesson
from rlnb.lessons.rollouts._exercises import number_trajectories


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "benchmark",
    # tests/rollouts/test_collector.py starts worker processes.
    [b for b in lesson.BENCHMARKS if b.device == "cpu" and "workers" not in b.name],
    ids=lambda b: b.name,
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
