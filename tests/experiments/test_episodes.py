import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import GymEnv, PendulumEnv, SerialEnv, StepCounter

import rlnb
from rlnb.experiments import _episodes
from rlnb.seeding import seed_everything


def pendulum(steps=5, seed=None):
    env = GymEnv("Pendulum-v1").append_transform(StepCounter(steps))
    if seed is not None:
        env.set_seed(seed)
    return env


def actor():
    network = nn.Sequential(nn.Linear(3, 1), nn.Dropout(), nn.Dropout().eval())
    return TensorDictModule(network, ["observation"], ["action"])


def test_the_returns_are_torchrls_in_eval_mode_and_each_mode_comes_back():
    policy = actor()
    modes = [module.training for module in policy.modules()]
    returns = rlnb.evaluate(pendulum(seed=0), policy, episodes=3)
    assert [module.training for module in policy.modules()] == modes
    env = pendulum(seed=0)
    expected = [env.rollout(99, policy.eval())["next", "reward"].sum().item() for _ in range(3)]
    assert returns.tolist() == pytest.approx(expected)
    assert not returns.requires_grad


def test_training_draws_as_if_there_had_been_no_evaluation_and_a_seed_fixes_it():
    def after(evaluations):
        seed_everything(0)
        returns = [rlnb.evaluate(pendulum(), None, 2).tolist() for _ in range(evaluations)]
        return returns, (torch.rand(()).item(), np.random.random(), random.random())

    assert after(1) == after(1)
    assert after(1)[1] == after(0)[1]


@pytest.mark.parametrize(("max_steps", "lengths"), [(None, [2, 40, 2]), (17, [2, 17, 2])])
def test_short_episodes_of_a_batched_env_do_not_crowd_out_long_ones(max_steps, lengths):
    def paying_one(steps):
        return pendulum(steps).append_transform(
            lambda data: data.set("reward", torch.ones(1)) if "reward" in data else data
        )

    env = SerialEnv(2, [lambda: paying_one(2), lambda: paying_one(40)])
    assert rlnb.evaluate(env, actor(), 3, max_steps=max_steps).tolist() == lengths


def test_an_env_that_never_ends_needs_max_steps(monkeypatch):
    monkeypatch.setattr(_episodes, "_ENDLESS", 20)
    with pytest.raises(RuntimeError, match="max_steps"):
        rlnb.evaluate(PendulumEnv(), None)
    assert rlnb.evaluate(PendulumEnv(), None, 2, max_steps=3).shape == (2,)


def batch(reward, done):
    after = {"reward": reward[..., None], "done": done[..., None]}
    return TensorDict({"next": after}, reward.shape)


@settings(deadline=None, derandomize=True, max_examples=50)
@given(st.integers(1, 3), st.lists(st.integers(1, 9), max_size=5), st.integers(1, 6), st.integers())
def test_episode_returns_are_those_of_a_plain_loop(envs, lengths, window, seed):
    torch.manual_seed(seed % 2**32)
    returns, running, ended = rlnb.EpisodeReturns(window), [0.0] * envs, []
    for length in lengths:
        reward, done = torch.randn(envs, length), torch.rand(envs, length) < 0.3
        for time, env in np.ndindex(length, envs):
            running[env] += reward[env, time].item()
            if done[env, time]:
                ended.append(running[env])
                running[env] = 0.0
        expected = np.mean(ended[-window:]) if ended else math.nan
        found = returns.update(batch(reward, done).squeeze(0)).item()
        assert found == pytest.approx(expected, abs=1e-5, nan_ok=True)
        assert returns.episodes == len(ended)


def test_episode_returns_work_under_vmap():
    def twice(reward, done):
        returns = rlnb.EpisodeReturns(3)
        return torch.stack([returns.update(batch(reward, done)) for _ in range(2)])

    torch.manual_seed(0)
    reward, done = torch.randn(4, 2, 6), torch.rand(4, 2, 6) < 0.3
    expected = torch.stack(list(map(twice, reward, done)))
    torch.testing.assert_close(torch.vmap(twice)(reward, done), expected, equal_nan=True)


def test_an_abandoned_episode_adds_nothing_to_the_next():
    returns = rlnb.EpisodeReturns()
    for number, ends in enumerate([False, True]):
        steps = batch(torch.ones(2), torch.tensor([False, ends]))
        mean = returns.update(steps.set(("collector", "traj_ids"), torch.full([2], number)))
    assert mean == 2
    with pytest.raises(ValueError, match="envs"):
        returns.update(batch(torch.ones(3, 2), torch.ones(3, 2, dtype=torch.bool)))
