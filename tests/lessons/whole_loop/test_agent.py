import pytest
import torch

import rlnb
from rlnb.lessons.whole_loop import (
    DQN,
    RECURRENT,
    TECHNIQUES,
    evaluate,
    load_checkpoint,
    make_agent,
    save_checkpoint,
    train,
)


def state(agent):
    return {
        "loss": {k: v for k, v in agent.loss.state_dict().items() if torch.is_tensor(v)},
        "policy": dict(agent.policy.named_parameters()) | dict(agent.policy.named_buffers()),
        "optimizer": agent.optimizer.state_dict()["state"],
        "buffer": agent.buffer[:].to_dict(),
    }


def test_the_techniques_train_as_stock_torchrl_does(task):
    # The recurrent target differs by design, and is tested with the losses.
    use = ["SoftUpdate", "collect"] if task.name == RECURRENT.name else TECHNIQUES
    expected = state(train(make_agent(task), task.frames))
    actual = state(train(make_agent(task, use), task.frames))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_updates_start_after_the_random_frames(task):
    agent = train(make_agent(task), task.random_frames)
    assert not agent.optimizer.state
    train(agent, 2 * task.frames_per_batch)
    steps = {int(entry["step"]) for entry in agent.optimizer.state.values()}
    assert steps == {2 * task.updates_per_batch}
    assert agent.buffer[:].numel() == agent.frames


def test_a_checkpointed_run_goes_on_exactly(task, tmp_path):
    agent = train(make_agent(task, TECHNIQUES), task.frames)
    save_checkpoint(agent, tmp_path / "run.pt")
    # Far enough to cross the end of an episode, which draws from the env's own generator.
    more = {"dqn": 80, "sac": 185, "recurrent": 640}[task.name]
    expected = state(train(agent, more))
    assert agent.buffer[:]["next", "done"].flatten()[-more:-1].any()

    torch.manual_seed(123)
    resumed = train(load_checkpoint(tmp_path / "run.pt"), more)
    torch.testing.assert_close(state(resumed), expected, atol=0, rtol=0)


def test_a_test_leaves_training_as_it_was(task):
    expected = state(train(make_agent(task), task.frames))
    agent = train(make_agent(task), task.frames - task.frames_per_batch)
    assert evaluate(agent) == evaluate(agent)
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
    assert set(p.advice) == missing


@pytest.mark.parametrize("use", ["collect", ["colect"]])
def test_an_unknown_technique_is_refused(use):
    with pytest.raises(ValueError, match="non_functional"):
        make_agent(DQN, use)
