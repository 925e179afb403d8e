"""Work and memory grow in proportion to the steps."""

import gc
import tracemalloc
from functools import partial

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torchrl.envs import GymWrapper

import rlnb
from rlnb import lab
from rlnb._internals.dispatch import TorchDispatchMode
from rlnb.benchmarks.envs import Drift
from rlnb.rollouts.batches import rows
from tests.rollouts.support import Count, GymCount, mlp_policy, pendulum


def live_tensors():
    return sum(type(each) is torch.Tensor for each in gc.get_objects())


class PeakBytes(TorchDispatchMode):
    """The most bytes of tensor storage that were alive after any one operation."""

    def __init__(self):
        super().__init__()
        self.sizes, self.peak = {}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for made in result if isinstance(result, (list, tuple)) else [result]:
            if not isinstance(made, torch.Tensor) or made.untyped_storage().nbytes() <= 4096:
                continue
            storage = made.untyped_storage()
            self.sizes = {ref: size for ref, size in self.sizes.items() if not ref.expired()}
            self.sizes[StorageWeakRef(storage)] = storage.nbytes()
            self.peak = max(self.peak, sum(self.sizes.values()))
        return result


@pytest.mark.parametrize("hazard", [0.0, 0.02])
def test_large_observations_peak_at_two_copies_where_torchrl_has_three(hazard, monkeypatch):
    monkeypatch.setattr(rows, "CHUNK_STEPS", 16)
    steps, size, copies = 60, 4096, []
    for roll in (rlnb.rollout, Drift.rollout):
        torch.manual_seed(0)
        with PeakBytes() as memory:
            roll(Drift(2, size, hazard), steps, break_when_any_done=False)
        copies.append(memory.peak / (steps * 2 * size * 4))
    assert 2 <= copies[0] < 2.2
    assert copies[1] >= 3


def test_a_step_copies_only_the_action_the_observation_and_the_reward():
    def copies(steps):
        call = partial(rlnb.rollout, Drift(4), steps, mlp_policy(None))
        return lab.count({"rlnb": call})["rlnb"].by_operation["clone"]

    assert copies(20) - copies(10) == 3 * 10


def test_calls_and_bytes_are_linear_across_packed_chunks(monkeypatch):
    monkeypatch.setattr(rows, "CHUNK_STEPS", 16)
    run = partial(rlnb.rollout, Count("fresh", 10**6))
    counts = lab.count({str(steps): partial(run, steps) for steps in (100, 300)})
    short, long = counts.values()
    assert long.python_calls < 3.05 * short.python_calls
    assert long.bytes < 3.05 * short.bytes


def test_a_hundred_thousand_steps_are_held_as_a_few_large_tensors():
    held, action = [], torch.tensor([0, 1])

    def actions():
        for step in range(100_000):
            if step in (9_999, 99_999):
                held.append(live_tensors())
            yield action

    data = rlnb.rollout(GymWrapper(GymCount(10**6)), 100_000, actions=actions())
    assert torch.equal(data["next", "observation"][:, 0], torch.arange(1.0, 100_001))
    assert held[1] - held[0] < 90_000 / 20


@pytest.mark.parametrize("make", [pendulum, partial(Drift, 2, hazard=0.2)])
def test_memory_is_flat_over_a_collection(make):
    batches = rlnb.collect(make(), mlp_policy(None), frames_per_batch=2)
    sizes = []
    tracemalloc.start()
    try:
        for _ in range(2):
            for _ in range(200):
                next(batches)
            sizes.append((tracemalloc.get_traced_memory()[0], live_tensors()))
    finally:
        tracemalloc.stop()
    assert sizes[1][0] - sizes[0][0] < 20_000
    assert sizes[1][1] - sizes[0][1] < 20
