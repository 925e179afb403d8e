"""Each private name that `batching` uses, pinned by what it does."""

import torch
from tensordict import TensorDict
from torch import nn

from rlnb._internals import batching


def test_hiding_and_restoring():
    x = torch.arange(6).view(2, 3)
    with batching.open_level(3, "error") as level:
        row = batching.hide_dim(x, 1, level)
        assert row.shape == (2,)
        assert batching.varies_at(row, level)
        assert batching.is_transformed(row)
        assert not batching.varies_at(x, level)
        assert not batching.is_transformed(x)
        assert batching.restore_dim(row.sum(), 0, level, 3).tolist() == [3, 5, 7]
        assert batching.restore_dim(x, 1, level, 3).stride() == (3, 0, 1)
        with batching.open_level(1, "error") as inner:
            assert inner == level + 1
            assert not batching.varies_at(row, inner)


def test_python_batching_rules_get_registered():
    batching.load_batching_rules()
    assert torch._C._dispatch_has_kernel_for_dispatch_key("aten::addr", "FuncTorchBatched")


def test_pytrees():
    values, nesting = batching.tree_flatten((1, {"a": [2, 3]}), is_leaf=lambda x: type(x) is list)
    assert values == [1, [2, 3]]
    assert batching.tree_unflatten("xy", nesting) == ("x", {"a": "y"})
    assert batching.broadcast_to_leaves((None, 0), nesting) == [None, 0]
    assert batching.broadcast_to_leaves((0, 0, 0), nesting) is None


def test_only_stacked_lazy_parameters_wait_to_be_hidden():
    weight = TensorDict.from_modules(nn.LazyLinear(1), nn.LazyLinear(1))["weight"]
    assert weight.vmap_level is None
    assert batching.hide_when_materialised(weight, 0, 1)
    assert (weight.in_dim, weight.vmap_level) == (0, 1)
    assert not batching.hide_when_materialised(nn.Parameter(torch.ones(2)), 0, 1)
