"""What vmap, vmap in chunks and loop_map have in common."""

import copy
import pickle
from collections import namedtuple
from functools import partial

import pytest
import torch
from tensordict import (
    LazyStackedTensorDict,
    NonTensorStack,
    TensorDict,
    TypedTensorDict,
    UnbatchedTensor,
    lazy_stack,
)
from tensordict.nn import TensorDictModule
from torch import nn

from rlnb.batching import loop_map, vmap
from tests.batching.helpers import Pose, assert_same, sample


@pytest.fixture(params=["vmap", "chunks", "loop_map"])
def mapper(request):
    return {"vmap": vmap, "chunks": partial(vmap, chunk_size=2), "loop_map": loop_map}[
        request.param
    ]


def identity(value):
    return value


def double(data):
    return data.apply(lambda x: 2 * x)


def test_a_small_example(mapper):
    data = TensorDict(x=torch.tensor([[1, 2], [3, 4], [5, 6]]), batch_size=[3])
    result = mapper(lambda row: row.set("total", row["x"].sum()))(data)
    assert result["total"].tolist() == [3, 7, 11]
    assert "total" not in data


def test_a_module_with_an_unmapped_tensordict_and_a_mapped_tensor(mapper):
    class Both(nn.Module):
        def forward(self, data, x):
            return data.set("x", x), x

    data, x = sample(3), torch.randn(4, 3)
    result, same = mapper(Both(), (None, 0))(data, x)
    assert result.batch_size == (4, 3)
    assert_same(result, data.expand(4, 3).set("x", x))
    assert_same(same, x)
    assert "x" not in data


@pytest.mark.parametrize("in_dim", [0, 1, -1, -2])
@pytest.mark.parametrize("out_dim", [0, 1])
def test_agrees_with_torch_vmap(mapper, in_dim, out_dim):
    def func(data, x, scale):
        return data.set(("inner", "c"), data["a"] * scale + x.sum()), x * scale

    data = sample(3, 3).rename("env", "time")
    arguments = (data, torch.randn(2, 3), 2.0)
    expected = torch.vmap(func, (in_dim, 1, None), (out_dim, -1))(*arguments)
    actual = mapper(func, (in_dim, 1, None), (out_dim, -1))(*arguments)
    assert_same(actual, expected)
    names = [name or ("env", "time")[in_dim] for name in expected[0].names]  # tensordict loses one
    assert actual[0].names == names == actual[0]["inner"].names[:2]


def test_the_mapped_dimension_keeps_its_name(mapper):
    data = sample(3, 4).rename("env", "time")
    assert mapper(lambda row: row)(data).names == ["env", "time"] == data.names
    assert mapper(lambda row: TensorDict(x=row["a"].sum()), 1)(data).names == ["time"]
    assert mapper(lambda row: row.rename("env"))(data).names == [None, "env"]
    other = sample(3, 4).rename("agent", "time")
    assert mapper(lambda row, _: row)(data, other).names == [None, "time"]


@pytest.mark.parametrize("stack_dim", [None, 0, 1])
@pytest.mark.parametrize(("out_dim", "order"), [(-1, (1, 0)), (-2, (0, 1))])
def test_negative_out_dims_count_among_the_batch_dimensions(mapper, stack_dim, out_dim, order):
    dense = sample(3, 4)
    data = dense if stack_dim is None else lazy_stack(dense.unbind(stack_dim), stack_dim)
    assert_same(mapper(double, 0, out_dim)(data), double(dense).permute(*order))


@pytest.mark.parametrize("rows", [2, 3])
def test_an_unmapped_output_is_repeated_along_its_out_dim(mapper, rows):
    data = TensorDict(a=torch.tensor([1, 2]), batch_size=[2])
    result = mapper(lambda data, _: data, (None, 0), 1)(data, torch.ones(rows))
    assert result["a"].tolist() == [[1] * rows, [2] * rows]


def test_apply_over_a_lazy_stacks_own_dimension(mapper):
    stack = lazy_stack([sample(3), sample(3)])
    result = mapper(double)(stack)
    assert result.batch_size == (2, 3)
    assert_same(result, double(stack))


def test_writes_do_not_reach_the_members_of_a_lazy_stack(mapper):
    stack = lazy_stack([sample(3), sample(3), sample(3)])
    for dims in (0, 1):
        mapper(lambda row: row.set(("inner", "c"), row["a"]), dims)(stack)
    mapper(lambda data, x: data.set(("inner", "c"), data["a"] + x), (None, 0))(stack, torch.ones(3))
    assert all(("inner", "c") not in member.keys(True) for member in stack.tensordicts)


def test_writes_do_not_reach_a_keyword_argument(mapper):
    def func(x, *, shared):
        return shared.set("total", shared["total"] + x)

    shared = TensorDict(total=10)
    assert mapper(func)(torch.tensor([1, 2, 3]), shared=shared)["total"].tolist() == [11, 12, 13]
    assert shared["total"].item() == 10


def ragged():
    members = [sample(3).set("obs", torch.randn(3, width)) for width in (1, 1, 2)]
    members[1]["lidar"] = torch.randn(3, 5)
    return LazyStackedTensorDict(*members, stack_dim_name="agent")


def test_members_may_differ_when_another_dimension_is_mapped(mapper):
    stack = ragged()
    result = mapper(double, 1, 1)(stack)
    assert_same(result, double(stack))
    assert result.names == ["agent", None]


@pytest.mark.parametrize("out_dim", [0, 1])
def test_entries_on_which_members_differ_pass_through(mapper, out_dim):
    stack = ragged()
    result = mapper(lambda row: row.clone().set("c", 2 * row["a"]), 0, out_dim)(stack)
    expected = [member.copy().set("c", 2 * member["a"]) for member in stack.tensordicts]
    assert_same(result, lazy_stack(expected, out_dim))


def test_a_lazy_stack_inside_a_dense_tensordict(mapper):
    data = sample(3, 3).set("agents", ragged())
    for dim in (0, 1):
        assert_same(mapper(identity, dim, dim)(data), data)
        assert_same(mapper(mapper(identity), dim, dim)(data), data)


def test_a_string_for_each_row_passes_through(mapper):
    data = sample(3).set("text", NonTensorStack("a", "b", "c")).set("task", "sort")
    result = mapper(lambda row: double(row).set("copy", row.get("text")))(data)
    assert result["text"] == result["copy"] == ["a", "b", "c"]
    assert [row["task"] for row in result] == ["sort"] * 3


def test_strings_follow_their_rows_when_the_function_reorders(mapper):
    text = NonTensorStack(*(NonTensorStack(*word) for word in ("ab", "cd", "ef")))
    data = sample(3, 2).set("text", text)
    result = mapper(lambda row: row[[1, 0]], 0, 1)(data)
    assert result["text"] == [["b", "d", "f"], ["a", "c", "e"]]
    assert mapper(mapper(identity), 1)(data)["text"] == [["a", "c", "e"], ["b", "d", "f"]]


def test_a_string_for_all_rows_can_be_read(mapper):
    data = sample(3).set("task", "sort")
    assert_same(mapper(lambda row: row["a"] * len(row["task"]))(data), data["a"] * 4)


def test_out_dims_none(mapper):
    def func(data, x):
        return double(data), x + 1, "note", data["a"] + 1

    data, x = sample(2), torch.randn(3)
    result = mapper(func, (None, 0), (None, 0, None, None))(data, x)
    assert_same(result, (double(data), x + 1, "note", data["a"] + 1))
    assert_same(mapper(lambda data, x: data, (None, 0), None)(data, x), data)


def test_out_dims_none_refuses_what_differs_between_rows(mapper):
    words = TensorDict(text=NonTensorStack("a", "b", "c"), batch_size=[3])
    for data in (torch.randn(3), sample(3), words):
        with pytest.raises(ValueError, match="Output 0 has None in out_dims"):
            mapper(identity, 0, None)(data)


def test_out_dims_none_in_an_inner_map(mapper):
    inner = mapper(lambda row, _: row + 1, (None, 0), None)
    x = torch.randn(3)
    assert_same(vmap(inner, (0, None))(x, torch.ones(4)), x + 1)


def test_tensorclasses(mapper):
    def func(pose):
        return Pose(position=pose.position.sum(), label="sum")

    pose = Pose(position=torch.randn(3, 2), label="left", batch_size=[3])
    for value in (pose, lazy_stack(list(pose.unbind(0)))):
        result = mapper(func)(value)
        assert (type(result), result.batch_size, result[0].label) == (Pose, (3,), "sum")
        assert_same(result.position, pose.position.sum(1))
    nested = mapper(double)(sample(3).set("pose", pose))["pose"]
    assert (type(nested), nested[2].label) == (Pose, "left")
    assert_same(nested.position, 2 * pose.position)


def test_subclasses_keep_their_class(mapper):
    class Mine(TensorDict):
        pass

    class Typed(TypedTensorDict):
        a: torch.Tensor

    def func(row):
        assert type(row) is kind
        return row.set("a", row["a"] + 1)

    for kind in (Mine, Typed):
        data = kind(a=torch.randn(3), batch_size=[3])
        result = mapper(func)(data)
        assert type(result) is kind
        assert_same(result["a"], data["a"] + 1)


def test_unbatched_tensors(mapper):
    data = sample(3).set("table", UnbatchedTensor(torch.arange(7.0)))
    result = mapper(lambda row: row.set("c", row["a"] + 1))(data)
    assert isinstance(result.get("table"), UnbatchedTensor)
    assert (result.get("table").shape, result.get("table").batch_size) == ((7,), (3,))


def test_the_device_is_kept_and_the_lock_is_not(mapper):
    data = sample(3).to("cpu").lock_()
    result = mapper(lambda row: row.set("c", row["a"]))(data)
    assert result.device == torch.device("cpu")
    assert (data.is_locked, result.is_locked) == (True, False)


def test_nested_arguments_and_outputs(mapper):
    Pair = namedtuple("Pair", ["first", "second"])

    def func(inputs, extra, *, func):
        return {"pair": Pair(inputs["data"], inputs["x"][0] * func), "sum": [extra.sum()]}

    data, x, extra = sample(3), torch.randn(2, 3), torch.randn(3, 5)
    mapped = mapper(func, ({"data": 0, "x": [1, None]}, 0), {"pair": Pair(0, 1), "sum": 0})
    result = mapped({"data": data, "x": [x, "unused"]}, extra, func=2)
    assert_same(result, {"pair": Pair(data, 2 * x), "sum": [extra.sum(1)]})


def test_nested_maps(mapper):
    data = sample(3, 4)
    assert_same(mapper(mapper(double), 1)(data), double(data).permute(1, 0))
    assert_same(mapper(torch.vmap(double))(data), double(data))
    assert_same(torch.vmap(mapper(double))(data), double(data))
    assert_same(torch.vmap(mapper(double))(lazy_stack(data.unbind(0))), double(data))


def ensemble(count, as_module=False):
    members = [
        TensorDictModule(nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)), ["a"], ["q"])
        for _ in range(count)
    ]
    return members, TensorDict.from_modules(*members, as_module=as_module)


def run_with(module, data, parameters):
    with parameters.to_module(module, preserve_module_state=False):
        return module(data)


@pytest.mark.parametrize("as_module", [False, True])
def test_an_ensemble_has_the_values_and_gradients_of_its_members(mapper, as_module):
    members, parameters = ensemble(3, as_module)
    data = sample(5)
    q = mapper(partial(run_with, members[0]), (None, 0))(data, parameters)["q"]
    expected = torch.stack([member(data.copy())["q"] for member in members])
    assert_same(q, expected)
    q.square().sum().backward()
    expected.square().sum().backward()
    for key, stacked in parameters.items(True, True):
        name = ".".join(key)
        assert_same(stacked.grad, torch.stack([m.get_parameter(name).grad for m in members]))


def test_per_row_gradients(mapper):
    weight, data = torch.randn(2), sample(3)

    def gradient(row):
        return torch.func.grad(lambda w: (w * row["a"]).sum() ** 2)(weight)

    assert_same(mapper(gradient)(data), 2 * (data["a"] @ weight)[:, None] * data["a"])
    through = torch.func.grad(lambda w: mapper(lambda row: row["a"] @ w)(data).sum())(weight)
    assert_same(through, data["a"].sum(0))


def test_pickle_and_deepcopy_give_independent_maps(mapper):
    module, data = TensorDictModule(nn.Linear(2, 1), ["a"], ["q"]), sample(3)
    mapped = mapper(module)
    expected = mapped(data)
    twins = copy.deepcopy(mapped), pickle.loads(pickle.dumps(mapped))
    nn.init.zeros_(module.module.weight)
    for twin in twins:
        assert_same(twin(data), expected)


def test_the_same_result_under_torch_compile(mapper):
    def func(data, x):
        return data.set("c", data["a"].sin() * x), x + 1

    torch.compiler.reset()
    mapped = mapper(func, (1, 0), (-1, 0))
    data, x = sample(2, 3), torch.randn(3, requires_grad=True)
    compiled = torch.compile(lambda *args: mapped(*args), backend="aot_eager", fullgraph=True)
    actual, expected = compiled(data, x), mapped(data, x)
    assert_same(actual, expected)
    assert_same(*(torch.autograd.grad(out[0]["c"].sum(), x) for out in (actual, expected)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda(mapper):
    data = sample(3, 2).to("cuda")
    result = mapper(double)(data)
    assert result.device == data.device
    assert_same(result, double(data))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"func": 3}, TypeError, "func must be"),
        ({"in_dims": None}, TypeError, "in_dims must be"),
        ({"in_dims": [0]}, TypeError, "in_dims must be"),
        ({"in_dims": ("time",)}, TypeError, "in_dims may hold only"),
        ({"out_dims": 0.5}, TypeError, "out_dims may hold only"),
        ({"in_dims": (0, 0)}, ValueError, "does not match the arguments"),
        ({"in_dims": (None,)}, ValueError, "nothing to map"),
        ({"in_dims": 1}, ValueError, r"dimension 1 of input 0, a TensorDict of batch size \[3\]"),
        ({"in_dims": -2}, ValueError, "dimension -2 of input 0"),
        ({"out_dims": 1}, ValueError, "Choose from -1 to 0"),
        ({"out_dims": -2}, ValueError, "Choose from -1 to 0"),
        ({"out_dims": (0, 0)}, ValueError, "does not match the outputs"),
        ({"func": lambda row: None}, ValueError, "NoneType. Give it None in out_dims"),
    ],
)
def test_bad_options(mapper, options, error, words):
    with pytest.raises(error, match=words):
        mapper(**{"func": identity, **options})(sample(3))


def test_bad_arguments(mapper):
    with pytest.raises(ValueError, match=r"sizes \[3, 4\]"):
        mapper(torch.add)(sample(3), torch.ones(4))
    with pytest.raises(ValueError, match=r"input 1 is of type float\. Give it None in in_dims"):
        mapper(torch.add)(torch.ones(4), 2.0)
    with pytest.raises(ValueError, match="keyword arguments are never mapped"):
        mapper(identity)(value=sample(3))
    with pytest.raises(ValueError, match="members differ"):
        mapper(identity, 1)(lazy_stack([sample(2), sample(3)]))
