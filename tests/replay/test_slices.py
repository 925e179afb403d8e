"""Slice samplers: TorchRL's slices, from an index that follows the writes."""

import copy
import pickle

import pytest
import torch
import torchrl.data
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torchrl.data import LazyMemmapStorage, LazyTensorStorage

import rlnb
from rlnb.replay._ring import Ring
from tests.replay.support import assert_frequencies, assert_same, episodes

pytestmark = pytest.mark.filterwarnings("ignore:SliceSampler returned a short")

SIGNALS = [
    {},
    {"end_key": ("next", "done")},
    {"end_keys": [("next", "truncated"), ("next", "terminated"), "absent"]},
]
LAYOUTS = [
    {},
    {"strict_length": False},
    {"strict_length": False, "pad_output": True},
    {"strict_length": False, "output_layout": "batch_time"},
    {"output_layout": "batch_time"},
    {"span": True},
    {"span": (1, 1), "output_layout": "batch_time"},
    {"truncated_key": None, "init_key": None},
]
LENGTHS = st.lists(st.integers(1, 9) | st.just(40), min_size=6, max_size=14)
CHUNKS = st.lists(st.lists(st.integers(1, 14), min_size=1, max_size=3), min_size=2, max_size=8)


def make(sampler, capacity=24, library=rlnb, kind=LazyTensorStorage, **options):
    generator = torch.Generator().manual_seed(0)
    storage = kind(capacity, **options)
    return library.TensorDictReplayBuffer(storage=storage, sampler=sampler, generator=generator)


def slice_sampler(prioritized, capacity=24, library=rlnb, **options):
    if prioritized:
        return library.PrioritizedSliceSampler(capacity, 1.0, 0.5, **options)
    return library.SliceSampler(**options)


def feed(buffers, data, chunks):
    """Write the data in chunks, and pause after each group of them."""
    written = 0
    for group in chunks:
        for size in group:
            piece, written = data[written : written + size], written + size
            for buffer in buffers if len(piece) else ():
                buffer.add(piece[0]) if size == 1 else buffer.extend(piece)
        yield


def assert_same_sample(expected, actual, size=12):
    if not expected.can_sample(size):
        assert not actual.can_sample(size)
        with pytest.raises(RuntimeError, match="Did not find a single trajectory"):
            actual.sample(size)
        return None
    assert actual.can_sample(size)
    wanted, batch = expected.sample(size), actual.sample(size)
    assert_close(batch.pop("priority_weight", None), wanted.pop("priority_weight", None))
    assert_same(batch, wanted)
    return batch


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@settings(max_examples=12)
@given(LENGTHS, CHUNKS, st.sampled_from(SIGNALS), st.sampled_from([rlnb, torchrl.data]))
def test_any_history_draws_torchrls_slices(layout, lengths, chunks, signal, library):
    options = {"slice_len": 3, **layout, **signal}
    expected = make(torchrl.data.SliceSampler(**options), library=torchrl.data)
    actual = make(rlnb.SliceSampler(**options), library=library)
    for _ in feed([expected, actual], episodes(lengths), chunks):
        assert_same_sample(expected, actual)
    assert actual.sampler._index is not None


@pytest.mark.parametrize("strict", [True, False])
@settings(max_examples=25)
@given(LENGTHS, CHUNKS, st.sampled_from(SIGNALS), st.sampled_from([rlnb, torchrl.data]))
def test_any_history_draws_torchrls_prioritized_slices(
    torchrls_trees, strict, lengths, chunks, signal, library
):
    options = {"slice_len": 3, "strict_length": strict, **signal}
    expected = make(slice_sampler(True, library=torchrl.data, **options), library=torchrl.data)
    actual = make(slice_sampler(True, **options), library=library)
    torch.manual_seed(0)
    for _ in feed([expected, actual], episodes(lengths), chunks):
        for _ in range(2):
            if (batch := assert_same_sample(expected, actual)) is not None:
                batch["td_error"] = torch.rand(len(batch)) + 0.1
                expected.update_tensordict_priority(batch), actual.update_tensordict_priority(batch)


def in_lanes(*lanes):
    data = torch.stack([episodes(lengths, 100 * lane) for lane, lengths in enumerate(lanes)])
    data["time"] += torch.arange(len(lanes))[:, None] * data.shape[1]
    return data


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("signal", SIGNALS[:2], ids=str)
@pytest.mark.parametrize("ndim", [1, 2])
def test_starts_have_the_stated_distribution(prioritized, strict, signal, ndim):
    data = in_lanes([9, 2, 6, 1, 7, 5], [4, 12, 3, 3, 7, 1])[:ndim]
    sampler = slice_sampler(prioritized, 17 * ndim, slice_len=3, strict_length=strict, **signal)
    buffer = make(sampler, 17 * ndim, ndim=ndim)
    for piece in data.split(3, dim=1):
        piece = piece if ndim == 2 else piece[0]
        rows = buffer.extend(piece)
        if prioritized:
            buffer.update_priority(rows, 1.0 + piece["time"] % 4)
        buffer.sample(3)
    kept, expected = data[:, -17:].reshape(-1), torch.zeros(60)
    for episode in kept["collector", "traj_ids"].unique():
        times = kept["time"][kept["collector", "traj_ids"] == episode]
        starts = times[: max(len(times) - 2, 0 if strict else 1)]
        expected[starts] = 1.0 + starts % 4 if prioritized else 1 / max(len(starts), 1)
    batch = buffer.sample(30_000)
    firsts = batch[batch["is_init"][:, 0]]
    assert len(firsts) == 10_000
    assert_frequencies(firsts["time"], expected)
    inside = ~batch["is_init"][1:, 0]
    assert (batch["time"].diff()[inside] == 1).all() and (batch["step"].diff()[inside] == 1).all()
    if prioritized:
        weights = (1.0 + firsts["time"] % 4) ** -0.5
        assert_close(batch["priority_weight"], weights[batch["is_init"][:, 0].cumsum(0) - 1])


def assert_consecutive(buffer, length=4):
    batch = buffer.sample(300 * length).reshape(-1, length)
    assert (batch["time"].diff() == 1).all() and (batch["step"].diff() == 1).all()
    return batch


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("signal", SIGNALS[:2], ids=str)
@pytest.mark.parametrize("kind", [LazyTensorStorage, LazyMemmapStorage])
def test_an_episode_longer_than_the_buffer_is_cut_at_the_write_position(prioritized, signal, kind):
    buffer = make(slice_sampler(prioritized, 10, slice_len=4, **signal), 10, kind=kind)
    for piece in episodes([60]).split(7):
        buffer.extend(piece)
        newest = int(piece["time"][-1])
        starts = assert_consecutive(buffer)["time"][:, 0]
        assert set(starts.tolist()) == set(range(max(newest - 9, 0), newest - 2))


def through_state_dict(source, target, path):
    target.load_state_dict(source.state_dict())
    return target


def through_disk(source, target, path):
    source.dumps(path), target.loads(path)
    return target


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("library", [rlnb, torchrl.data])
@pytest.mark.parametrize(
    "restore",
    [
        through_state_dict,
        through_disk,
        lambda source, *_: copy.deepcopy(source),
        lambda source, *_: pickle.loads(pickle.dumps(source)),
    ],
)
def test_a_restored_buffer_knows_its_write_position(prioritized, library, restore, tmp_path):
    source, target = (make(slice_sampler(prioritized, 10, slice_len=4), 10, library) for _ in "ab")
    data = episodes([60])
    target.extend(data[40:48]), target.sample(4)
    for piece in data[:15].split(5):
        source.extend(piece), source.sample(4)
    restored = restore(source, target, tmp_path)
    for piece in data[15:24].split(3):
        assert_same(assert_consecutive(restored), assert_consecutive(source))
        source.extend(piece), restored.extend(piece)


def by_another_buffer(buffer):
    other = torchrl.data.TensorDictReplayBuffer(storage=buffer.storage)
    other.extend(episodes([5, 19], 7))


EDITS = {
    "a view": lambda buffer: buffer[:]["collector", "traj_ids"][4:8].fill_(9),
    "set_at_": lambda buffer: buffer.set_at_(("collector", "traj_ids"), 9, slice(4, 8)),
    "rows": lambda buffer: buffer.__setitem__(slice(4, 8), episodes([4], 9)),
    "a new column": lambda buffer: buffer.storage._storage.set(
        ("collector", "traj_ids"), torch.arange(24) // 4
    ),
    "empty": lambda buffer: (buffer.empty(), buffer.extend(episodes([6]))),
    "write_at": lambda buffer: buffer.writer.write_at(torch.arange(4, 8), episodes([4], 9)),
    "another buffer": by_another_buffer,
    "strict_length": lambda buffer: setattr(buffer.sampler, "strict_length", False),
    "slice_len": lambda buffer: setattr(buffer.sampler, "slice_len", 12),
    "alpha": lambda buffer: setattr(buffer.sampler, "alpha", 0.3),
}


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("then_extend", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_the_index_notices_every_other_change(torchrls_trees, prioritized, then_extend, edit):
    buffers = [
        make(slice_sampler(prioritized, library=library, slice_len=3), library=library)
        for library in (torchrl.data, rlnb)
    ]
    for buffer in buffers:
        rows = buffer.extend(episodes([14, 2]))
        if prioritized:
            buffer.update_priority(rows, torch.arange(1.0, 17))
        buffer.sample(12)
        EDITS[edit](buffer)
        if then_extend:
            buffer.extend(episodes([3], 20))
    assert_same_sample(*buffers, size=120)


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("library", [rlnb, torchrl.data])
@pytest.mark.parametrize(
    "storage", [{}, {"kind": LazyMemmapStorage}, {"consolidated": True}, {"ndim": 2}], ids=str
)
def test_a_sample_reads_only_the_new_steps(prioritized, library, storage, monkeypatch):
    buffer = make(slice_sampler(prioritized, 1000, slice_len=4), 1000, library, **storage)
    data = in_lanes([10] * 100)
    data = data if "ndim" in storage else data[0]
    buffer.extend(data[..., :990]), buffer.sample(8)
    read, ends = [], Ring.ends
    monkeypatch.setattr(Ring, "ends", lambda ring, a, b: read.append(b - a) or ends(ring, a, b))
    for first in range(0, 24, 4):
        buffer.extend(data[..., first : first + 4])
        batch = buffer.sample(8)
        if prioritized:
            buffer.update_priority(
                batch["index"] if "ndim" in storage else batch["index"][:, 0], torch.rand(8)
            )
        buffer.sample(8)
    assert len(read) == 6 and max(read) <= 8


GENERAL = {
    "fragmented": ({"fragmented": True, "step_key": "step"}, LazyTensorStorage),
    "no replacement": ({"replacement": False}, LazyTensorStorage),
    "a ragged span": ({"span": True, "strict_length": False}, LazyTensorStorage),
    "a missing traj_key": ({"traj_key": "absent"}, LazyTensorStorage),
    "a list": ({"traj_key": ("collector", "traj_ids")}, torchrl.data.LazyStackStorage),
}


@pytest.mark.parametrize("case", GENERAL)
def test_other_options_run_torchrls_code(case):
    options, kind = GENERAL[case]
    buffers = [
        make(library.SliceSampler(slice_len=3, **options), library=library, kind=kind)
        for library in (torchrl.data, rlnb)
    ]
    for buffer in buffers:
        buffer.extend(episodes([5, 2, 7, 4]))
    for _ in range(2):
        expected, actual = (buffer.sample(6) for buffer in buffers)
        assert torch.equal(actual["time"], expected["time"])


def test_spanning_prioritized_slices_run_torchrls_code_on_rlnbs_trees(torchrls_trees):
    buffers = [
        make(slice_sampler(True, library=library, slice_len=3, span=(0, 1)), library=library)
        for library in (torchrl.data, rlnb)
    ]
    for buffer in buffers:
        buffer.extend(episodes([5, 2, 7]).set("td_error", torch.arange(1.0, 15)))
    assert_same_sample(*buffers, size=60)


def test_a_short_batch_warns_as_in_torchrl():
    buffer = make(rlnb.SliceSampler(num_slices=2, strict_length=False))
    buffer.extend(episodes([2, 2]))
    with pytest.warns(UserWarning, match="requested 8 transitions but returned 4"):
        buffer.sample(8)
