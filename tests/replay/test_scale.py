"""Memory as a full buffer turns over, and the work in a very large one."""

import gc
import tracemalloc

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage

import rlnb
from tests.replay.support import episodes

SAMPLERS = {
    "uniform": lambda rows: None,
    "prioritized": lambda rows: rlnb.PrioritizedSampler(rows, 0.6, 0.4),
    "slices": lambda rows: rlnb.SliceSampler(slice_len=2),
    "prioritized slices": lambda rows: rlnb.PrioritizedSliceSampler(rows, 0.6, 0.4, slice_len=2),
}


def turn(buffer, data):
    buffer.extend(data)
    batch = buffer.sample(16)
    buffer.update_tensordict_priority(batch.set("td_error", torch.rand(16)))


def traced(call):
    """The bytes that Python and NumPy still hold after the call, and the most that they held."""
    gc.collect()
    tracemalloc.start()
    try:
        call()
        gc.collect()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", SAMPLERS)
def test_memory_stays_flat_as_a_full_buffer_turns_over(name):
    buffer = rlnb.TensorDictReplayBuffer(
        storage=LazyTensorStorage(500), sampler=SAMPLERS[name](500)
    )
    data = episodes([3] * 23)

    def laps():
        for _ in range(300):
            turn(buffer, data)

    laps()
    held, _ = traced(laps)
    assert held < 60_000  # keeping these 6,900 episodes would take 165,000 bytes


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_turn_in_ten_million_rows_touches_only_a_few(name):
    rows = 10_000_000
    done = torch.zeros(rows, 1, dtype=torch.bool)
    done[99::100] = True
    data = TensorDict({"next": {"done": done}}, [rows])
    sampler = SAMPLERS[name](rows)
    buffer = rlnb.TensorDictReplayBuffer(storage=LazyTensorStorage(rows), sampler=sampler)
    turn(buffer, data)
    _, peak = traced(lambda: [turn(buffer, data[first : first + 50]) for first in (0, 50, 100)])
    assert peak < 200_000
    work = rlnb.lab.count({"turn": lambda: turn(buffer, data[:50])})["turn"]
    assert work.bytes < 10_000
    assert np.ptp(buffer.sample(2_000)["index"].numpy()) > 0.9 * rows
