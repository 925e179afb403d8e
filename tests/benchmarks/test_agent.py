import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import rlnb
from rlnb.benchmarks.agents import ALL_TECHNIQUES, TECHNIQUES, make_agent, train
from rlnb.benchmarks.loops import weights
from rlnb.benchmarks.tasks import ALL_TASKS, DQN, PPO, RECURRENT
from tests.benchmarks.conftest import shorten


def state(agent):
    return {
        "loss": {k: v for k, v in agent.loss.state_dict().items() if torch.is_tensor(v)},
        "policy": dict(agent.policy.named_parameters()) | dict(agent.policy.named_buffers()),
        "optimizer": agent.optimizer.state_dict()["state"],
        "buffer": agent.buffer[:].to_dict(),
    }


def test_the_techniques_train_as_stock_torchrl_does(task):
    # The recurrent target differs by design, and is tested with the losses.
    use = set(ALL_TECHNIQUES) - ({"non_functional"} if task.name == RECURRENT.name else set())
    expected = state(train(make_agent(task), task.frames))
    actual = state(train(make_agent(task, use), task.frames))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_updates_start_after_the_random_frames(task):
    agent = train(make_agent(task), task.random_frames)
    assert not agent.optimizer.state
    train(agent, 2 * task.frames_per_batch)
    steps = {int(entry["step"]) for entry in agent.optimizer.state.values()}
    assert steps == {2 * task.updates_per_batch}
    assert agent.buffer[:].numel() == (task.frames_per_batch if task.on_policy else agent.frames)


def test_every_agent_is_on_the_fast_path(task):
    agent = train(make_agent(task, ALL_TECHNIQUES), task.frames + task.frames_for(6))
    for part in agent.update, agent.buffer:
        assert rlnb.explain(part).fast, rlnb.explain(part)


def test_ppo_sees_each_step_once_in_each_epoch():
    agent, seen = make_agent(replace(PPO, frames_per_batch=128, updates_per_batch=6)), []
    agent.update = lambda minibatch: seen.append(minibatch["advantage"])
    train(agent, 256)
    epochs = torch.cat(seen[6:]).view(agent.task.epochs, 128)
    assert (epochs.sort().values == agent.buffer[:]["advantage"].flatten().sort().values).all()
    assert not torch.equal(epochs[0], epochs[1])


def test_the_recurrent_actors_first_update_is_stock_torchrls():
    # It does not depend on the target, which is where the libraries differ.
    task = replace(RECURRENT, updates_per_batch=1)
    expected, actual = (train(make_agent(task, use), 1).policy for use in [(), TECHNIQUES])
    assert (weights(expected) - weights(make_agent(task).policy)).abs().mean() > 1e-3
    assert (weights(expected) - weights(actual)).abs().mean() < 1e-5


RESUME = """
import sys, torch
from rlnb.benchmarks.agents import train
torch.set_num_threads(1)
for path, frames in zip(sys.argv[1::2], sys.argv[2::2]):
    agent, random_state = torch.load(path, weights_only=False)
    torch.set_rng_state(random_state)
    torch.save(train(agent, int(frames)), path)
"""


def test_a_checkpointed_run_goes_on_exactly_in_a_new_process(tmp_path):
    # Far enough to cross the end of an episode, which draws from the env's own generator.
    more, expected, arguments = {"dqn": 80, "sac": 30, "recurrent": 640}, {}, []
    more["ppo"] = 64
    for name in more:
        task = ALL_TASKS[name]
        task = replace(task, random_frames=180, frames=184) if name == "sac" else shorten(task)
        agent = train(make_agent(task, set(ALL_TECHNIQUES) - {"Collector"}), task.frames)
        torch.save((agent, torch.get_rng_state()), tmp_path / name)
        expected[name] = state(train(agent, more[name]))
        assert agent.buffer[:]["next", "done"].flatten()[-more[name] : -1].any()
        arguments += [tmp_path / name, str(more[name])]

    subprocess.run([sys.executable, "-c", RESUME, *arguments], check=True)
    resumed = {name: state(torch.load(tmp_path / name, weights_only=False)) for name in more}
    torch.testing.assert_close(resumed, expected, atol=0, rtol=0)


def test_a_test_leaves_training_as_it_was(task):
    expected = state(train(make_agent(task), task.frames))
    agent = train(make_agent(task), task.frames - task.frames_per_batch)
    assert task.test(agent.policy) == task.test(agent.policy)
    train(agent, task.frames_per_batch)
    torch.testing.assert_close(state(agent), expected, atol=0, rtol=0)


@pytest.mark.parametrize("use", [(), *([name] for name in TECHNIQUES), TECHNIQUES])
def test_the_profile_advises_just_the_techniques_that_are_switched_off(use):
    agent = train(make_agent(DQN, use), 4)
    agent.frames = DQN.random_frames
    missing = set(TECHNIQUES) - set(use)
    with rlnb.profile(interval=0.0005) as p:
        while p.samples < 600:
            train(agent, 4)
    assert set(p.advice) & set(TECHNIQUES) == missing


@pytest.mark.parametrize("use", ["collect", ["colect"]])
def test_an_unknown_technique_is_refused(use):
    with pytest.raises(ValueError, match="non_functional"):
        make_agent(DQN, use)
