import pytest
import torch
from torchrl.modules import TanhNormal

import rlnb
from rlnb.lessons.whole_loop import (
    BENCHMARKS,
    SAC,
    loop_candidates,
    make_agent,
    same_outcome,
    stint,
)
from rlnb.lessons.whole_loop._plain import PLAIN
from rlnb.lessons.whole_loop._sb3 import make_sb3


def count(parameters):
    return sum(parameter.numel() for parameter in parameters if parameter.requires_grad)


def updates(optimizer):
    return {int(entry["step"]) for entry in optimizer.state.values()}


def test_the_rows_have_their_names_and_targets():
    targets = {benchmark.name: benchmark.target for benchmark in BENCHMARKS}
    assert targets == {"loop/dqn": 1.7, "loop/sac": 1.6, "loop/recurrent": 1.8}


def test_every_candidate_runs_and_the_libraries_agree(task):
    comparison = rlnb.compare(loop_candidates(task, 2), check=same_outcome, seconds=0.01, rounds=1)
    assert not comparison.errors
    assert {"torchrl", "rlnb"} <= set(comparison.agreed)


def test_the_check_notices_other_weights():
    with pytest.raises(AssertionError):
        same_outcome([torch.zeros(3)], [torch.tensor([0, 0, 0.002])])


def test_the_floor_has_the_same_networks_and_makes_as_many_updates(task):
    plain = PLAIN[task.name](task)
    plain.train(task.random_frames + stint(task, 4))
    assert count(plain.sources + plain.others) == count(make_agent(task).loss.parameters())
    assert updates(plain.optimizer) == {4}
    assert len(plain.optimizer.state) == len(plain.sources + plain.others)


def test_the_floors_log_probability_is_torchrls():
    plain, observation = PLAIN["sac"](SAC), torch.randn(100, 3)
    action, log_probability = plain.draw(observation)
    policy = make_agent(SAC).policy
    with torch.no_grad():
        for own, other in zip(policy.parameters(), plain.actor.parameters(), strict=True):
            own.copy_(other)
    loc, scale = policy.module[0].module(observation)
    expected = TanhNormal(loc, scale, low=-2.0, high=2.0).log_prob(action)
    torch.testing.assert_close(log_probability[:, 0], expected, atol=0.02, rtol=0)


def test_stable_baselines_has_the_same_networks_and_makes_as_many_updates(task):
    pytest.importorskip("stable_baselines3")
    if task.name == "recurrent":
        assert "sb3" not in loop_candidates(task)
        return
    model, train = make_sb3(task)
    train(task.random_frames)
    train(stint(task, 4))
    networks = [model.q_net] if task.name == "dqn" else [model.actor, model.critic]
    own = sum(count(network.parameters()) for network in networks) + (task.name == "sac")
    assert own == count(make_agent(task).loss.parameters())
    assert model._n_updates == 4
