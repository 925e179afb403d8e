"""Prioritized replay: its distribution, its weights, and TorchRL's own code as the oracle."""

import copy
import logging
import pickle

import numpy as np
import pytest
import torch
import torchrl.data
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torchrl.data import LazyTensorStorage, ListStorage, TensorDictMaxValueWriter

import rlnb
from tests.replay.support import assert_frequencies, assert_same, books, pair, steps

NAME = "TensorDictPrioritizedReplayBuffer"


def prioritized(capacity=10, alpha=1.0, beta=1.0, **options):
    storage = LazyTensorStorage(capacity)
    return getattr(rlnb, NAME)(alpha=alpha, beta=beta, storage=storage, **options)


def assert_same_samples(buffers, size=16):
    expected, actual = (buffer.sample(size) for buffer in buffers)
    assert_close(actual.pop("priority_weight"), expected.pop("priority_weight"))
    assert_same(actual, expected)
    return actual


def test_it_needs_no_compiled_code_and_does_not_say_that_it_does(monkeypatch):
    monkeypatch.setattr(
        torchrl.data.replay_buffers.samplers.prioritized, "SumSegmentTreeFp32", None
    )
    records, logger = [], logging.getLogger("torchrl")
    monkeypatch.setattr(logger, "callHandlers", records.append)
    buffer = prioritized()
    rlnb.PrioritizedSliceSampler(10, 1, 1, slice_len=2)
    assert not records and not logger.filters
    buffer.extend(steps(4))
    assert buffer.sample(3)["priority_weight"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("library", [rlnb, torchrl.data])
@pytest.mark.parametrize("alpha", [0.0, torch.tensor(0.6), 1.0])
def test_rows_come_by_priority_and_the_weights_undo_it(library, alpha):
    capacity, rows = 70_000, torch.arange(20) * 3_000  # three levels, and mostly empty
    sampler = rlnb.PrioritizedSampler(capacity, alpha, beta=1.0)
    buffer = library.ReplayBuffer(storage=LazyTensorStorage(capacity), sampler=sampler)
    buffer.extend(torch.arange(60_000))
    priorities = torch.rand(60_000) + 0.01
    priorities[rows] = 1_000.0
    buffer.update_priority(torch.arange(60_000), priorities)
    drawn, info = buffer.sample(100_000, return_info=True)
    p = priorities.double() ** alpha
    assert_frequencies(drawn // 1_000, p.reshape(-1, 1_000).sum(1))
    assert_close(info["priority_weight"], (p.min() / p[drawn]).float())
    weight = info["priority_weight"].double()
    assert (weight * drawn).sum() / weight.sum() == pytest.approx(30_000, rel=0.02)


@pytest.mark.parametrize("capacity", [10, 100_000])
def test_huge_priorities_leave_no_trace(capacity):
    buffer = prioritized(capacity)
    rows = buffer.extend(steps(4))
    for _ in range(3):
        buffer.update_priority(rows, 1e9 * (1 + torch.rand(4)))
    buffer.update_priority(rows, torch.tensor([1.0, 2, 3, 4]))
    assert_frequencies(buffer.sample(50_000)["time"], [1, 2, 3, 4])


def test_a_priority_for_an_empty_row_does_not_make_it_appear():
    buffer = prioritized()
    buffer.extend(steps(4))
    buffer.update_priority(torch.tensor([7, 8]), torch.tensor([100.0, 1e-4]))
    batch = buffer.sample(200)
    assert set(batch["index"].tolist()) == {0, 1, 2, 3}
    assert_close(batch["priority_weight"], torch.ones(200))


@pytest.mark.parametrize("bad", [float("nan"), -1.0, float("inf")])
@pytest.mark.parametrize("call", ["update_priority", "update_tensordict_priority", "extend", "add"])
def test_a_bad_priority_is_named_and_changes_nothing(bad, call):
    buffer = prioritized()
    buffer.extend(steps(10).set("td_error", torch.arange(1.0, 11)))
    twin, before = copy.deepcopy(buffer), books(buffer)
    data = buffer[:3].clone().set("td_error", torch.tensor([500, bad, 500]))
    arguments = {"update_priority": (data["index"], data["td_error"]), "add": (data[1],)}
    with pytest.raises(ValueError, match=f"is {bad} at position [01]"):
        getattr(buffer, call)(*arguments.get(call, (data,)))
    assert books(buffer) == before
    assert buffer.sampler.default_priority == 10
    assert_same(buffer[:], twin[:])
    assert np.array_equal(buffer.sampler._sum_tree.levels[0], twin.sampler._sum_tree.levels[0])


def test_other_mistakes_are_named():
    buffer = prioritized(eps=0)
    with pytest.raises(RuntimeError, match="empty storage"):
        buffer.sample(1)
    rows = buffer.extend(steps(4))
    with pytest.raises(IndexError, match="Row 10 is beyond"):
        buffer.update_priority(10, 1.0)
    with pytest.raises(RuntimeError, match="3 priorities for 4 rows"):
        buffer.update_priority(rows, torch.ones(3))
    with pytest.raises(ValueError, match="too large for"):
        buffer.update_priority(0, torch.tensor(1e300, dtype=torch.float64))
    buffer.update_priority(0, 0.0)
    with pytest.raises(RuntimeError, match="Set eps above 0"):
        buffer.sample(1)
    buffer.set_sampler(rlnb.PrioritizedSampler(10, 1, 1))
    with pytest.raises(RuntimeError, match="No row has a priority"):
        buffer.sample(1)


ACTIONS = ["extend", "extend with priorities", "add", "update", "update", "alpha", "empty"]


@settings(max_examples=30)
@given(st.lists(st.sampled_from(ACTIONS), min_size=3, max_size=10), st.booleans(), st.booleans())
def test_any_history_draws_torchrls_rows(torchrls_trees, actions, within_buffer, sync):
    buffers = pair(NAME, alpha=0.7, beta=0.5, sync=sync)
    for buffer in buffers:
        buffer.prioritized_sampler._max_priority_within_buffer = within_buffer
        buffer.extend(steps(3))
    torch.manual_seed(0)
    for action in actions:
        batch, errors = assert_same_samples(buffers), 5 * torch.rand(16, 2)
        for buffer in buffers:
            if action == "update":
                buffer.update_tensordict_priority(batch.clone().set("td_error", errors))
            elif action == "alpha":
                buffer.prioritized_sampler.alpha *= 0.9
            elif action == "add":
                buffer.add(steps(1)[0])
            elif action == "extend with priorities":
                buffer.extend(steps(4).set("td_error", errors[:4, 0]))
            else:
                if action == "empty":
                    buffer.empty()
                buffer.extend(steps(4))
        for buffer in buffers:  # a column that is added late holds zeros, and no priority
            buffer.storage._storage.pop("td_error", None)
    assert_same_samples(buffers)


@pytest.mark.parametrize(
    "storage", [lambda: LazyTensorStorage(12, ndim=2), lambda: ListStorage(10)]
)
def test_other_storages_draw_torchrls_rows(torchrls_trees, storage):
    buffers = pair(NAME, storage, alpha=0.7, beta=0.5)
    for first in range(0, 24, 6):
        data, errors = steps(6, first), torch.rand(16)
        for buffer in buffers:
            buffer.extend(data.reshape(3, 2) if buffer.storage.ndim == 2 else data)
        expected, actual = (buffer.sample(16) for buffer in buffers)
        assert torch.equal(actual["time"], expected["time"])
        assert_close(actual["priority_weight"], expected["priority_weight"])
        for buffer in buffers:
            index = actual["index"]
            buffer.update_priority(index, errors)


def test_a_storage_that_rounds_its_size_up_is_followed():
    buffer = getattr(rlnb, NAME)(alpha=1, beta=1, storage=LazyTensorStorage(10, ndim=2))
    buffer.extend(steps(12).reshape(3, 4))
    assert_frequencies(buffer.sample(2_000)["time"], [1] * 12)


def test_a_sampler_grows_with_a_storage_that_is_larger():
    buffer = rlnb.ReplayBuffer(
        storage=LazyTensorStorage(50), sampler=rlnb.PrioritizedSampler(3, 1, 1)
    )
    for rows in torch.arange(20).split(2):
        buffer.update_priority(buffer.extend(rows), rows + 1.0)
    assert_frequencies(buffer.sample(5_000), range(1, 21))


def test_rows_that_a_writer_keeps_out_get_no_priority():
    buffer = rlnb.TensorDictReplayBuffer(
        storage=LazyTensorStorage(3),
        sampler=rlnb.PrioritizedSampler(3, 1, 1),
        writer=TensorDictMaxValueWriter(rank_key="time"),
    )
    buffer.extend(steps(3, 10)), buffer.extend(steps(3))
    assert set(buffer.sample(50)["time"].tolist()) == {10, 11, 12}


@pytest.mark.parametrize("way", [1, -1])
@pytest.mark.parametrize("on_disk", [False, True])
def test_saved_priorities_load_both_ways(torchrls_trees, way, on_disk, tmp_path):
    source, target = pair(NAME, alpha=0.7, beta=0.5)[::way]
    target.extend(steps(9, 50))
    source.update_priority(source.extend(steps(7)), 9 * torch.rand(7))
    if on_disk:
        source.dumps(tmp_path), target.loads(tmp_path)
    else:
        target.load_state_dict(pickle.loads(pickle.dumps(source.state_dict())))
    for _ in range(3):
        batch, errors = assert_same_samples([source, target]), torch.rand(16)
        for buffer in (source, target):
            buffer.update_priority(batch["index"], errors)
            buffer.extend(steps(2))


def test_loading_restores_the_highest_priority_over_a_used_buffer(tmp_path):
    source, target = prioritized(), prioritized()
    source.update_priority(source.extend(steps(4)), torch.tensor([1.0, 2, 3, 4]))
    target.update_priority(target.extend(steps(9)), 50.0)
    source.dumps(tmp_path), target.loads(tmp_path)
    target.extend(steps(1, 4))
    assert_frequencies(target.sample(5_000)["time"], [1, 2, 3, 4, 4])
    with pytest.raises(RuntimeError, match="max capacity of 10"):
        rlnb.PrioritizedSampler(20, 1, 1).loads(tmp_path / "sampler")
