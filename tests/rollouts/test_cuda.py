from functools import partial

import pytest
import torch

import rlnb
from rlnb.benchmarks.envs import Drift
from tests.rollouts.support import (
    assert_collections_agree,
    assert_rollouts_agree,
    assert_same,
    mlp_policy,
    pendulum,
    seeded,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def all_on_the_gpu():
    return Drift(4, hazard=0.2, device="cuda:0"), mlp_policy(None).cuda()


def policy_on_the_gpu():
    return pendulum(device="cpu"), mlp_policy(None).cuda()


@pytest.mark.parametrize("storing_device", [None, "cpu"])
def test_an_env_on_the_gpu(storing_device):
    assert_rollouts_agree(all_on_the_gpu, break_when_any_done=False, storing_device=storing_device)
    assert_collections_agree(all_on_the_gpu, frames_per_batch=8, total_frames=24)


@pytest.mark.parametrize("storing_device", [None, "cuda:0"])
def test_a_policy_on_the_gpu(storing_device):
    assert_rollouts_agree(
        policy_on_the_gpu, auto_cast_to_device=True, storing_device=storing_device
    )


def test_collecting_with_a_policy_on_the_gpu():
    collect = partial(rlnb.collect, frames_per_batch=4, auto_cast_to_device=True)
    env, policy = seeded(policy_on_the_gpu)
    actual = next(collect(env, policy))
    env, policy = seeded(policy_on_the_gpu)
    expected = env.rollout(4, policy, auto_cast_to_device=True)
    assert_same(expected["action"].detach(), actual["action"])
