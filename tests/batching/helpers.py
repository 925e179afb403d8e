import torch
from tensordict import LazyStackedTensorDict, TensorClass, TensorDict, is_tensor_collection
from tensordict.utils import is_non_tensor


class Pose(TensorClass):
    position: torch.Tensor
    label: str | None = None


def sample(*batch):
    return TensorDict(
        a=torch.randn(*batch, 2),
        inner=TensorDict(b=torch.randn(*batch, 2, 1), batch_size=[*batch, 2]),
        batch_size=batch,
    )


def assert_same(actual, expected):
    """Equal batch sizes, keys and values in every row, whether a dimension is dense or lazy."""
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected)
    elif is_tensor_collection(expected):
        assert actual.batch_size == expected.batch_size
        stacks = [x for x in (expected, actual) if isinstance(x, LazyStackedTensorDict)]
        if stacks:
            dim = stacks[0].stack_dim
            assert_same(actual.unbind(dim), expected.unbind(dim))
        elif is_non_tensor(expected):
            assert actual.data == expected.data
        else:
            assert type(actual) is type(expected)
            assert_same(dict(actual.items()), dict(expected.items()))
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, tuple | list):
        assert type(actual) is type(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected
