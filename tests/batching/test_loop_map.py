import pytest
import torch
from tensordict import LazyStackedTensorDict, NonTensorStack, TensorDict, lazy_stack
from torch import nn

from rlnb.batching import loop_map
from tests.batching.helpers import assert_same, sample


def test_a_fused_rnn():
    rnn, x = nn.LSTM(2, 3), torch.randn(4, 5, 1, 2)
    assert_same(loop_map(lambda row: rnn(row)[0])(x), torch.stack([rnn(row)[0] for row in x]))


def test_the_function_may_read_strings_and_branch_on_values():
    def func(row):
        return row.set("text", row["text"].upper() if row["x"] > 0 else row["text"])

    data = TensorDict(x=torch.tensor([1, -1]), text=NonTensorStack("a", "b"), batch_size=[2])
    assert loop_map(func)(data)["text"] == ["A", "b"]
    assert data["text"] == ["a", "b"]


def test_results_are_lazy_only_where_they_differ():
    def func(count):
        return TensorDict(count=count, inner={"range": torch.arange(count)})

    result = loop_map(func)(torch.tensor([1, 2]))
    assert (type(result), type(result["inner"])) == (TensorDict, LazyStackedTensorDict)
    assert [row["inner", "range"].tolist() for row in result] == [[0], [0, 1]]


def test_members_that_differ_can_be_computed_with():
    stack = lazy_stack([TensorDict(obs=torch.ones(width)) for width in (1, 2)])
    assert loop_map(lambda row: row["obs"].sum())(stack).tolist() == [1, 2]


def test_each_row_gets_its_own_copy_of_an_unmapped_container():
    def func(shared, x):
        return shared.set("total", shared["total"] + x)

    result = loop_map(func, (None, 0))(TensorDict(total=10), torch.tensor([1, 2]))
    assert result["total"].tolist() == [11, 12]


def test_each_row_draws_its_own_numbers():
    assert len(loop_map(lambda x: x + torch.rand(()))(torch.zeros(5)).unique()) == 5


def test_nan_is_the_same_as_nan():
    assert loop_map(lambda x: x + torch.nan, 0, None)(torch.zeros(2)).isnan()


def test_outputs_that_cannot_be_stacked():
    counts = torch.tensor([1, 2])
    with pytest.raises(ValueError, match=r"changes shape.*Return it in a TensorDict"):
        loop_map(torch.arange)(counts)
    with pytest.raises(ValueError, match="same structure"):
        loop_map(lambda count: (count,) * count.item())(counts)
    with pytest.raises(ValueError, match="at least one row"):
        loop_map(lambda row: row)(sample(0))
