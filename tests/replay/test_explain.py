"""`explain` on buffers, and what runs with an untried release of TorchRL."""

import pytest
import torch
import torchrl.data
from tensordict import NonTensorStack
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ListStorage, RoundRobinWriter

import rlnb
from rlnb.explaining import Reason
from rlnb.replay import _buffers, _prioritized, _slices
from tests.replay.support import episodes, pair


class OwnSampler(torchrl.data.RandomSampler):
    def sample(self, storage, batch_size):
        return torch.full((batch_size,), -1), {}


def filled(data=None, **options):
    buffer = rlnb.TensorDictReplayBuffer(**{"storage": LazyTensorStorage(20)} | options)
    buffer.extend(episodes([4, 4]) if data is None else data)
    return buffer


@pytest.mark.parametrize(
    "options",
    [
        dict,
        lambda: {"storage": LazyMemmapStorage(20), "prefetch": 2, "batch_size": 2},
        lambda: {"sampler": torchrl.data.SamplerWithoutReplacement(), "transform": lambda x: x},
        lambda: {"sampler": rlnb.SliceSampler(slice_len=2)},
        lambda: {"sampler": rlnb.PrioritizedSliceSampler(20, 1, 1, slice_len=2)},
    ],
)
def test_the_usual_buffers_are_fast(options):
    explanation = rlnb.explain(filled(**options()), episodes([2]))
    assert (explanation.fast, explanation.reasons) == (True, ())
    assert rlnb.explain(
        rlnb.TensorDictReplayBuffer(**{"storage": LazyTensorStorage(9)} | options())
    ).fast


@pytest.mark.parametrize(
    ("options", "words", "paths"),
    [
        (lambda: {"storage": ListStorage(20)}, "Use LazyTensorStorage", "general general"),
        (lambda: {"shared": True}, "shared: other processes", "general general"),
        (lambda: {"pin_memory": True}, "pin_memory", "general fast"),
        (lambda: {"sampler": OwnSampler()}, "OwnSampler", "general general"),
        (
            lambda: {"writer": RoundRobinWriter(track_generations=True)},
            "generations",
            "general general",
        ),
        (
            lambda: {"sampler": torchrl.data.SliceSampler(slice_len=2)},
            "Use rlnb.SliceSampler",
            "general fast",
        ),
        (
            lambda: {"sampler": rlnb.SliceSampler(slice_len=2, end_key="time")},
            "'time' is not",
            "general fast",
        ),
        (
            lambda: {"sampler": rlnb.PrioritizedSampler(20, 1, 1, max_priority_within_buffer=True)},
            "Leave it False",
            "general fast",
        ),
    ],
)
def test_each_obstacle_is_named_once(options, words, paths):
    explanation = rlnb.explain(filled(**options()))
    assert not explanation.fast
    assert [words in reason for reason in explanation.reasons] == [True]
    assert [path.split()[0] for path in explanation.facts.values()] == paths.split()


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("loc", torch.zeros(2), "'loc': it is new"),
        (("next", "observation"), torch.zeros(2, 2).double(), "stored as torch.float32"),
        ("observation", torch.zeros(2, 2, requires_grad=True), "Detach it"),
        ("time", NonTensorStack("a", "b"), "a NonTensorStack is neither"),
    ],
)
def test_an_entry_that_is_written_slowly_is_named(key, value, words):
    (reason,) = rlnb.explain(filled(), episodes([2]).set(key, value)).reasons
    assert words in reason


def test_torchrls_buffer_is_told_its_replacement():
    (reason,) = rlnb.explain(pair()[0]).reasons
    assert reason.cure == "Use rlnb.TensorDictReplayBuffer."
    (reason,) = rlnb.explain(torchrl.data.ReplayBufferEnsemble(*pair())).reasons
    assert "no such class" in reason


def test_an_unknown_sampler_counts_back_from_the_last_written_row():
    assert filled(sampler=OwnSampler()).sample(2)["time"].tolist() == [7, 7]


@pytest.mark.parametrize(
    "sampler",
    [
        lambda library: None,
        lambda library: library.SliceSampler(slice_len=2),
        lambda library: library.PrioritizedSampler(10, 0.6, 0.4),
        lambda library: library.PrioritizedSliceSampler(10, 0.6, 0.4, slice_len=2),
    ],
)
def test_an_untried_release_runs_torchrls_code(torchrls_trees, sampler, monkeypatch, tmp_path):
    reason = Reason("torchrl 9", "It is new.")
    monkeypatch.setattr("rlnb.versions._UNTRIED", reason)
    for owner, name in [(_buffers, "gather"), (_buffers, "write"), (_slices, "Ring")]:
        monkeypatch.delattr(owner, name)
    for name in ("_draw", "_set_priorities"):
        monkeypatch.delattr(_prioritized.PrioritizedSampler, name)
    expected = pair(sampler=sampler(torchrl.data))[0]
    actual = pair(sampler=sampler(rlnb))[1]
    for buffer in (expected, actual):
        buffer.extend(episodes([4, 3])), buffer.extend(episodes([2], 5))
    actual.dumps(tmp_path), actual.loads(tmp_path)
    assert torch.equal(actual.sample(20)["index"], expected.sample(20)["index"])
    assert rlnb.explain(actual).reasons == (reason,)
