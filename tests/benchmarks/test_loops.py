import pytest
import torch
from torchrl.modules import TanhNormal

import rlnb
from rlnb.benchmarks.agents import TECHNIQUES, make_agent, train
from rlnb.benchmarks.loops import loop_candidates, same_outcome, weights
from rlnb.benchmarks.peers import make_sb3, make_sbx
from rlnb.benchmarks.plain_loops import PLAIN
from rlnb.benchmarks.tasks import DQN, PPO, RECURRENT, SAC
from rlnb.lessons.whole_loop import (
    dqn_candidates,
    one_at_a_time,
    speedups_alone,
)
from tests.benchmarks.conftest import shorten


def count(parameters):
    return sum(parameter.numel() for parameter in parameters if parameter.requires_grad)


def updates(optimizer):
    return {int(entry["step"]) for entry in optimizer.state.values()}


def test_every_candidate_runs_and_the_libraries_agree(task):
    comparison = rlnb.compare(loop_candidates(task, 2), check=same_outcome, seconds=0.01, rounds=1)
    assert not comparison.errors
    assert {"torchrl", "rlnb"} <= set(comparison.agreed)


def test_the_check_notices_one_update_too_few():
    agent = train(make_agent(task := shorten(DQN)), task.frames)
    before = weights(agent.policy)
    assert not same_outcome(before, weights(train(agent, task.frames_per_batch).policy))


def test_each_technique_is_timed_alone_and_added_to_the_others():
    assert tuple(speedups_alone(DQN)) == TECHNIQUES
    assert one_at_a_time(DQN).agreed == ["torchrl", *TECHNIQUES]


def test_the_explorers_settings_reach_the_agent():
    agent = dqn_candidates(width=8, batch_size=5, steps_per_update=3)["rlnb"].run()
    assert len(weights(agent.policy)) == 5 * 8 + 9 * 8 + 9 * 2
    assert len(agent.buffer.sample()) == 5
    assert (agent.frames, updates(agent.optimizer)) == (6, {1})


def test_the_floor_has_the_same_networks_and_makes_as_many_updates(task):
    plain = PLAIN[task.name](task)
    plain.train(task.random_frames + task.frames_for(4))
    (group,) = plain.optimizer.param_groups
    assert count(group["params"]) == count(make_agent(task).loss.parameters())
    assert updates(plain.optimizer) == {4}
    assert len(plain.optimizer.state) == len(group["params"])


def test_the_recurrent_floor_learns():
    plain = PLAIN["recurrent"](RECURRENT)
    plain.train(RECURRENT.frames)
    assert plain.collect()[:, -1, -1].mean() > 0.9


def test_the_ppo_floor_has_torchrls_loss():
    agent, plain = make_agent(task := shorten(PPO)), PLAIN["ppo"](task)
    batch = agent.advantage(next(agent.batches))
    batch["action_log_prob"] += torch.randn(32) / 3  # so that some ratios are clipped
    torch.nn.utils.vector_to_parameters(weights(agent.policy), plain.actor.parameters())
    critic = agent.advantage.value_network
    torch.nn.utils.vector_to_parameters(weights(critic), plain.critic.parameters())
    keys = "observation", "action", "action_log_prob", "advantage", "value_target"
    rows = torch.cat([batch[key].view(32, -1) for key in keys], 1)
    expected = sum(value for key, value in agent.loss(batch).items() if key.startswith("loss"))
    torch.testing.assert_close(plain.loss(rows), expected)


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
    model, train_sb3 = make_sb3(task)
    train_sb3(task.random_frames)
    train_sb3(task.frames_for(4))
    names = {"dqn": ["q_net"], "sac": ["actor", "critic"], "ppo": ["policy"]}[task.name]
    own = sum(count(getattr(model, name).parameters()) for name in names) + (task.name == "sac")
    assert own == count(make_agent(task).loss.parameters())
    assert updates(getattr(model, "actor", model.policy).optimizer) == {4}


def test_sbx_has_the_same_networks_and_makes_as_many_updates(task):
    pytest.importorskip("sbx")
    if task.name == "recurrent":
        pytest.skip("SBX has no such agent")
    import jax

    model, train_sbx = make_sbx(task)
    train_sbx(task.random_frames)
    train_sbx(task.frames_for(4))
    states = [state for name, state in vars(model.policy).items() if name.endswith("_state")]
    own = sum(leaf.size for state in states for leaf in jax.tree.leaves(state.params))
    assert own + (task.name == "sac") == count(make_agent(task).loss.parameters())
    assert {int(state.step) for state in states} == {4}
