"""The lab on a device that is not CUDA's, as Apple's MPS is not."""

import time

import torch

import rlnb
from tests.devices.simulated import events, without_float64


def test_compare_waits_for_the_device_and_rewinds_its_generator(device):
    x, before = torch.ones(3, device=device), torch.sim.get_rng_state()
    candidates = {"a": lambda: x + 0 * torch.rand_like(x), "b": lambda: x * 1}
    with events() as seen, without_float64():
        result = rlnb.compare(candidates, seconds=0.01, rounds=7)
    assert result.agreed == ["a", "b"]
    assert seen["synchronize"] >= 2 * 7 * len(candidates)
    assert torch.equal(torch.sim.get_rng_state(), before)


def test_a_profile_waits_for_the_device(device):
    with events() as seen, rlnb.profile() as p, p.span("work"):
        time.sleep(0.01)
    assert seen["synchronize"] >= 4
