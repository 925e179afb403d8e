"""Rollouts and collection, with the env, the policy or the storage on a second device."""

import pytest
import torch
from torchrl.collectors import Collector
from torchrl.envs import RewardSum, StepCounter, TransformedEnv

import rlnb
from rlnb.benchmarks.envs import Drift
from tests.rollouts.support import (
    assert_collections_agree,
    assert_rollouts_agree,
    assert_same,
    cartpole,
    dqn_policy,
    mlp_policy,
    pendulum,
    sac_policy,
    seeded,
)


def counted(env):
    return TransformedEnv(env, StepCounter()).append_transform(RewardSum())


SET_UPS = {
    "torch env": (lambda device: Drift(4, hazard=0.2, device=device), mlp_policy),
    "tanh-normal": (lambda device: counted(pendulum(device=device)), sac_policy),
    "greedy": (lambda device: counted(cartpole(device=device)), dqn_policy),
}


def all_on(device, name):
    make_env, make_policy = SET_UPS[name]
    return lambda: ((env := make_env(device)), make_policy(env).to(device))


@pytest.mark.parametrize("name", SET_UPS)
@pytest.mark.parametrize("storing_device", [None, "cpu"])
def test_rollouts_with_everything_on_the_device(device, name, storing_device):
    make = all_on(device, name)
    assert_rollouts_agree(make, break_when_any_done=False, storing_device=storing_device)


@pytest.mark.parametrize("name", SET_UPS)
def test_collect_with_everything_on_the_device(device, name):
    assert_collections_agree(all_on(device, name), frames_per_batch=8, total_frames=24)


@pytest.mark.parametrize("stored_there", [False, True])
def test_a_policy_on_the_device(device, stored_there):
    assert_rollouts_agree(
        lambda: (pendulum(device="cpu"), mlp_policy(None).to(device)),
        auto_cast_to_device=True,
        storing_device=device if stored_there else None,
    )


@pytest.mark.parametrize("how", ["rollout", "collect"])
def test_a_policy_on_the_device_and_an_env_that_names_none(device, how):
    def run(where):
        env, policy = seeded(lambda: (counted(pendulum()), mlp_policy(None).to(where)))
        if how == "collect":
            return next(rlnb.collect(env, policy, frames_per_batch=14, auto_cast_to_device=True))
        return rlnb.rollout(env, 14, policy, auto_cast_to_device=True, break_when_any_done=False)

    expected, actual = run("cpu"), run(device)
    assert len({leaf.device for leaf in actual.values(True, True)}) == 1
    torch.testing.assert_close(actual.cpu().to_dict(), expected.to_dict())


@pytest.mark.parametrize("name", SET_UPS)
@pytest.mark.parametrize(("env_there", "stored_there"), [(True, True), (False, False)])
def test_the_collector(device, name, env_there, stored_there):
    make_env, make_policy = SET_UPS[name]
    env_device = device if env_there else torch.device("cpu")
    devices = {
        "env_device": env_device,
        "policy_device": device,
        "storing_device": device if stored_there else "cpu",
    }

    def batches(collector):
        env, policy = seeded(lambda: (make_env(env_device), make_policy(make_env(device))))
        return list(
            collector(env, policy.to(device), frames_per_batch=40, total_frames=80, **devices)
        )

    for pair in zip(batches(Collector), batches(rlnb.Collector), strict=True):
        assert_same(*pair)
