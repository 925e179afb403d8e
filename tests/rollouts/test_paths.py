"""`explain` says what happens, and no fast path skips the user's code."""

import pytest
import torch
from torchrl.envs import GymWrapper, RewardSum, StepCounter, TransformedEnv

import rlnb
from tests.rollouts.support import (
    FreshGymCount,
    Walk,
    assert_rollouts_agree,
    mlp_policy,
    pendulum,
    seeded,
)
from tests.rollouts.zoo import ZOO


def test_the_report():
    assert str(rlnb.explain(*seeded(ZOO["normalised"]))).splitlines() == [
        "TransformedEnv takes the fast path.",
        "  each step calls: Gymnasium's step, without TorchRL's wrapper",
    ]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("frame skip", "it skips frames"),
        ("info", "it reads the info dict"),
        ("nested observations", "nested"),
        ("frames", "CatFrames has its own inverse"),
        ("type checks", "run_type_checks"),
        ("own step", "OwnStep has its own step"),
        ("own reset rule", "OwnRule has its own maybe_reset"),
        ("native auto-reset", "resets itself"),
    ],
)
def test_the_reason_for_a_slower_path(name, words):
    assert words in str(rlnb.explain(*seeded(ZOO[name])))


def test_a_hook_is_a_reason():
    policy = mlp_policy(None)
    policy.register_forward_pre_hook(lambda *_: None)
    assert [reason.where for reason in rlnb.explain(pendulum(), policy).reasons] == ["<lambda>"]
    assert rlnb.explain(pendulum(), policy, capture=True).fast


def test_asking_draws_no_random_number():
    env, policy = seeded(ZOO["pendulum, tanh-normal"])
    state = torch.get_rng_state()
    rlnb.explain(env, policy)
    assert torch.equal(torch.get_rng_state(), state)


class Generous(GymWrapper):
    def read_reward(self, reward):
        return super().read_reward(reward + 1)


class CountingInTwos(StepCounter):
    def _step(self, tensordict, next_tensordict):
        return next_tensordict.set("step_count", tensordict["step_count"] + 2)


class OwnRandomAction(Walk):
    def rand_action(self, tensordict=None):
        return tensordict.set("action", torch.ones(1))


class OwnReset(Walk):
    def reset(self, *args, **kwargs):
        return super().reset(*args, **kwargs).set("observation", torch.ones(3))


def patched_reader():
    env = pendulum()
    env.read_action = lambda action: -action.numpy()
    return env


def patched_transform():
    transform = RewardSum()
    transform._step = lambda _, outcome: outcome.set("episode_reward", torch.ones(1))
    return TransformedEnv(pendulum(), transform)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Generous(FreshGymCount(4)),
        lambda: TransformedEnv(pendulum(), CountingInTwos()),
        OwnRandomAction,
        lambda: TransformedEnv(OwnRandomAction(), StepCounter()),
        OwnReset,
        patched_reader,
        patched_transform,
    ],
)
def test_subclasses_and_patches_are_honoured(make):
    assert_rollouts_agree(make, break_when_any_done=False)
