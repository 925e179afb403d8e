import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack, tensorclass

from rlnb.lab import Disagreement
from rlnb.lab._agreement import require_agreement, snapshot

ONES = torch.ones(2)


@tensorclass
class Point:
    x: torch.Tensor


def agents(lidar):
    return lazy_stack([TensorDict(x=ONES), TensorDict(x=ONES, lidar=lidar)])


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (ONES, ONES + 1e-6),
        (ONES * torch.nan, ONES * torch.nan),
        (np.ones(2, np.float32)[::-1], ONES),
        (np.array(["a"]), np.array(["a"])),
        (0.5, torch.tensor(0.5)),
        (sum([0.1] * 10), np.sum([0.1] * 10)),
        (2.5, np.median([2, 3])),
        (3, np.int32(3)),
        (1e40, 1.000001e40),
        (float("nan"), np.nan),
        ((ONES, None, "a"), [ONES, None, "a"]),
        (TensorDict(a=ONES, name="x"), TensorDict(name="x", a=ONES)),
        (lazy_stack([TensorDict(x=ONES)] * 2), TensorDict(x=torch.ones(2, 2), batch_size=[2])),
        (agents(ONES), agents(ONES)),
        (Point(ONES), Point(ONES)),
    ],
)
def test_agreeing(expected, actual):
    assert require_agreement(snapshot(expected), snapshot(actual)) is None


@pytest.mark.parametrize(
    ("expected", "actual", "message"),
    [
        (ONES, ONES + 1e-2, "result differs"),
        (ONES, ONES[None], "shape"),
        (ONES, ONES.double(), "dtype"),
        (ONES, None, "type"),
        (1e40, 5e50, r"5e\+50, not 1e\+40"),
        (10**30, 10**30 + 1, "result is"),
        (1.0, ONES[:1], "shape"),
        (torch.tensor(1.0), torch.tensor(1.0).double(), "dtype"),
        ([1, 2], [1], "length"),
        ({"a": 1}, {"b": 1}, r"lacks the keys \['a'\]"),
        ({"a": 1}, {"a": 1, "b": 1}, "extra"),
        (TensorDict(a={"b": ONES}), TensorDict(a={"b": -ONES}), r"\['a'\]\['b'\] differs"),
        (TensorDict(a=ONES), TensorDict(a=ONES, batch_size=[2]), "batch size"),
        (TensorDict(name="x"), TensorDict(name="y"), "'y', not 'x'"),
        (agents(ONES), agents(-ONES), r"\[1\]\['lidar'\]"),
        (Point(ONES), Point(-ONES), "'x'"),
    ],
)
def test_differing(expected, actual, message):
    with pytest.raises(Disagreement, match=message):
        require_agreement(snapshot(expected), snapshot(actual))
