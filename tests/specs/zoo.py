"""One spec of every kind, and helpers to compare what they draw."""

import torch
from tensordict import NonTensorData, is_tensor_collection, tensorclass
from tensordict.utils import is_non_tensor
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    Choice,
    Composite,
    MultiCategorical,
    MultiOneHot,
    NonTensor,
    OneHot,
    Unbounded,
    UnboundedDiscrete,
)

INF = float("inf")
T = torch.tensor


@tensorclass
class Pair:
    position: torch.Tensor
    gear: torch.Tensor


def flags(*rows):
    return T([[c == "1" for c in row] for row in rows]).squeeze(0)


def agents():
    return torch.stack(
        [
            Composite(obs=Unbounded(3), act=Categorical(2), lidar=Bounded(0, 1, (4,))),
            Composite(obs=Unbounded(5), act=Categorical(5)),
        ]
    )


# With the same seed, these draw exactly what TorchRL draws.
SAME_AS_TORCHRL = {
    "bounded": lambda: Bounded(-0.3, 1.7, (6,)),
    "bounded scalar": lambda: Bounded(-1, 1, ()),
    "bounded unit": lambda: Bounded(0, 1, (6,)),
    "bounded symmetric": lambda: Bounded(-2, 2, (6,), dtype=torch.float64),
    "bounded rows": lambda: Bounded(T([0.0, -5.0, 2.0]), T([1.0, 5.5, 2.0])),
    "bounded one width": lambda: Bounded(T([0.0, 3.0]), T([1.0, 4.0])),
    "bounded half": lambda: Bounded(-0.3, 1.7, (3,), dtype=torch.float16),
    "bounded double": lambda: Bounded(-0.3, 1.7, (3,), dtype=torch.float64),
    "bounded dynamic": lambda: Bounded(-1, 1, (2, -1)),
    "bounded empty": lambda: Bounded(-1, 1, (0,)),
    "bounded int64": lambda: Bounded(T([-3, 10]), T([3, 10**12]), dtype=torch.int64),
    "bounded int32": lambda: Bounded(-(2**31), 2**31 - 1, (3,), dtype=torch.int32),
    "bounded int8": lambda: Bounded(-128, 127, (3,), dtype=torch.int8),
    "pixels": lambda: Bounded(0, 255, (2, 4, 4), dtype=torch.uint8),
    "bounded bool": lambda: Bounded(False, True, (5,), dtype=torch.bool),
    "unbounded": lambda: Unbounded((2, 3)),
    "unbounded dynamic": lambda: Unbounded((-1, 3)),
    "unbounded int": lambda: UnboundedDiscrete(3),
    "unbounded bool": lambda: Unbounded(3, dtype=torch.bool),
    "categorical": lambda: Categorical(5),
    "categorical batch": lambda: Categorical(5, (2, 3), dtype=torch.int32),
    "done flag": lambda: Categorical(2, (1,), dtype=torch.bool),
    "binary": lambda: Binary(4),
    "one-hot": lambda: OneHot(10),
    "one-hot batch": lambda: OneHot(3, (2, 3), dtype=torch.float32),
    "one-hot wide": lambda: OneHot(100, (2, 100)),
    "multi one-hot": lambda: MultiOneHot([2, 3, 4]),
    "multi one-hot batch": lambda: MultiOneHot([3, 3], (2, 6), dtype=torch.int64),
    "multi categorical": lambda: MultiCategorical([2, 3, 4]),
    "multi categorical lone": lambda: MultiCategorical([3]),
    "multi categorical kept": lambda: MultiCategorical([3], remove_singleton=False),
    "multi categorical batch": lambda: MultiCategorical([2, 5], (4, 3, 2)),
    "multi categorical table": lambda: MultiCategorical([[2, 3, 4], [5, 6, 7]]),
    "narrow variables": lambda: MultiCategorical([2, 5], dtype=torch.int16),
    "multi categorical primes": lambda: MultiCategorical([1009, 1013, 1019, 1021]),
    "text": lambda: NonTensor(example_data="hello"),
    "text batched": lambda: NonTensor((2, 3), example_data="hello", batched=True),
    "text features": lambda: NonTensor((2, 3), example_data="hello", feature_dims=1),
    "composite": lambda: Composite(a=Bounded(-1, 1, (2,)), b=OneHot(3), none=None),
    "composite empty": lambda: Composite(shape=(2,)),
    "composite nested": lambda: Composite(
        a=Bounded(T([0.0, 1.0]).expand(4, 2), T([1.0, 3.0]).expand(4, 2)),
        group=Composite(b=Categorical(3, (4, 2)), c=Unbounded((4, 2, 1)), shape=(4, 2)),
        shape=(4,),
        device="cpu",
    ),
    "composite text": lambda: Composite(a=Unbounded(2), note=NonTensor((), example_data="hi")),
    "tensorclass": lambda: Composite(position=Unbounded(2), gear=Categorical(3), data_cls=Pair),
    "agents": agents,
    "agents nested": lambda: Composite(team=agents(), clock=Bounded(0, 1, (1,))),
    "agents alike": lambda: torch.stack(
        [Composite(a=Categorical(n, (3,)), shape=(3,)) for n in (2, 5)], 1
    ),
}

# These differ from TorchRL in the random numbers that they use, or on purpose.
OWN = {
    "masked": lambda: Categorical(4, mask=flags("0110")),
    "masked shared": lambda: Categorical(4, (2, 3), mask=flags("0110")),
    "masked rows": lambda: Categorical(4, (2,), dtype=torch.int32, mask=flags("1000", "0111")),
    "masked one-hot": lambda: OneHot(4, mask=flags("1010")),
    "masked one-hot rows": lambda: OneHot(4, (2, 4), mask=flags("1000", "0111")),
    "masked one-hot wide": lambda: OneHot(99, (2, 99), mask=torch.arange(198).view(2, 99) % 7 == 0),
    "masked multi one-hot": lambda: MultiOneHot([2, 3], (2, 5), mask=flags("10011", "11100")),
    "masked multi categorical": lambda: MultiCategorical([2, 3], mask=flags("01101")),
    "open": lambda: Bounded(T([-1.0, -INF, 2.0, -INF, -3e38]), T([1.0, INF, INF, -2.0, 3e38])),
    "huge integers": lambda: Bounded(-(2**63), 2**63 - 1, (2,), dtype=torch.int64),
    "stack": lambda: torch.stack([Categorical(2), Categorical(5)]),
    "stack inner": lambda: torch.stack([Bounded(0, 1, (3,)), Bounded(5, 6, (3,))], 1),
    "named": lambda: Composite(a=Unbounded((2, 3)), shape=(2,), names=["agent"]),
    "choice": lambda: Choice([Bounded(0, 1, (2,)), Bounded(10, 11, (2,))]),
    "choice of composites": lambda: Choice(
        [Composite(a=Bounded(0, 1, (2,))), Composite(a=Bounded(5, 6, (2,)))]
    ),
    "choice of unlike composites": lambda: Choice(
        [Composite(a=Bounded(0, 1, (2,))), Composite(b=Categorical(3))]
    ),
    "choice of words": lambda: Choice([NonTensorData("left"), NonTensorData("right")]),
    "choice of texts": lambda: Choice([NonTensor((), example_data=word) for word in "ab"]),
}
ZOO = SAME_AS_TORCHRL | OWN


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if is_non_tensor(expected):
        assert (actual.shape, actual.tolist()) == (expected.shape, expected.tolist())
    elif hasattr(expected, "tensordicts"):
        assert actual.stack_dim == expected.stack_dim
        for pair in zip(actual.tensordicts, expected.tensordicts, strict=True):
            assert_same(*pair)
    elif is_tensor_collection(expected):
        assert (actual.shape, actual.device) == (expected.shape, expected.device)
        assert actual.names == expected.names
        assert set(actual.keys()) == set(expected.keys())
        for key, value in expected.items():
            assert_same(actual.get(key), value)
    elif expected.is_nested:
        for pair in zip(actual.unbind(), expected.unbind(), strict=True):
            assert_same(*pair)
    else:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def seeded(function, *arguments, seed=0):
    torch.manual_seed(seed)
    return function(*arguments)


def generator(seed=0):
    return torch.Generator().manual_seed(seed)
