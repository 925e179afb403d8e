import torch

import rlnb
from rlnb.benchmarks.envs import Drift
from rlnb.lessons import rollouts as lesson
from rlnb.lessons.exercises.rollouts import number_trajectories


def test_the_proof_can_fail():
    assert lesson.agrees_with_torchrl(lesson.Tally(), None, 4)
    assert not lesson.agrees_with_torchrl(lesson.Tally(in_place=True), None, 4)


def test_the_solution_numbers_trajectories_as_collect_does():
    batch = next(rlnb.collect(Drift(4, hazard=0.3), frames_per_batch=80))
    ids = number_trajectories(batch["next", "done"].squeeze(-1))
    assert ids.max() > 10
    assert torch.equal(ids, batch["collector", "traj_ids"])
