"""Data whose every row says where it came from, and buffers built in pairs."""

import numpy as np
import scipy.stats
import torch
import torchrl.data
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage

import rlnb


def steps(count, first=0):
    """Rows that are numbered from `first` under "time"."""
    time = torch.arange(first, first + count)
    following = {"observation": time[:, None] + torch.tensor([1.0, 1.5]), "done": time[:, None] < 0}
    observation = time[:, None] + torch.tensor([0.0, 0.5])
    return TensorDict({"time": time, "observation": observation, "next": following}, [count])


def episodes(lengths, first_id=0):
    """Whole episodes, one after another, as a collector gives them."""
    lengths = torch.tensor(lengths)
    data = steps(int(lengths.sum()))
    step = torch.cat([torch.arange(length) for length in lengths])
    done = (step == lengths.repeat_interleave(lengths) - 1)[:, None]
    data["collector", "traj_ids"] = torch.repeat_interleave(lengths) + first_id
    data.update({"step": step, "is_init": (step == 0)[:, None]})
    data["next"].update({"done": done, "terminated": done.clone(), "truncated": done & False})
    return data


def pair(name="TensorDictReplayBuffer", storage=lambda: LazyTensorStorage(10), **options):
    """TorchRL's buffer and rlnb's, each with a generator in one state."""
    return [
        getattr(library, name)(
            storage=storage(), generator=torch.Generator().manual_seed(1), **options
        )
        for library in (torchrl.data, rlnb)
    ]


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, TensorDict):
        assert (actual.shape, actual.device) == (expected.shape, expected.device)
        assert (actual.names, actual.is_locked) == (expected.names, expected.is_locked)
        assert set(actual.keys()) == set(expected.keys())
        for key, value in expected.items():
            assert_same(actual.get(key), value)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key, value in expected.items():
            assert_same(actual[key], value)
    elif isinstance(expected, torch.Tensor | tuple):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    elif hasattr(expected, "tolist"):
        assert actual.tolist() == expected.tolist()
    else:
        assert actual == expected


def books(buffer):
    """Everything that TorchRL records about reads and writes."""
    storage = buffer.storage
    return buffer.stats(), buffer.writer._cursor, storage._last_cursor_index, len(storage)


def operations(call):
    return rlnb.lab.count({"call": call})["call"].operations


def assert_frequencies(drawn, expected):
    """A chi-squared test that `drawn`, numbers from 0, come with the `expected` weights."""
    expected = torch.as_tensor(expected, dtype=torch.float64)
    counts = drawn.reshape(-1).bincount(minlength=len(expected)).double()
    possible = expected > 0
    assert counts[~possible].sum() == 0
    shares = expected[possible] / expected.sum()
    assert scipy.stats.chisquare(counts[possible], shares * counts.sum()).pvalue > 1e-3


class PlainTree:
    """Stands in for TorchRL's compiled trees, so that its samplers can be the oracle anywhere."""

    def __init__(self, size, empty, reduce):
        self.values, self.reduce = np.full(size, empty), reduce

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        if isinstance(index, torch.Tensor):
            return torch.tensor(self.values[index.numpy()]).float()
        return self.values[index]

    def __setitem__(self, index, values):
        self.values[np.asarray(index)] = np.asarray(values)

    def query(self, first, stop):
        return float(self.reduce(self.values[first:stop]))

    def scan_lower_bound(self, mass):
        return self.values.cumsum().searchsorted(np.asarray(mass))
