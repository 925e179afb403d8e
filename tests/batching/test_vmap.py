import cProfile
import gc
import pstats
import weakref
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import NonTensorStack, TensorDict, lazy_stack
from torch import nn
from torchrl.modules import LSTMModule, set_recurrent_mode

from rlnb.batching import loop_map, vmap
from tests.batching.helpers import Pose, assert_same, sample


def open_levels():
    return torch._C._functorch.get_dynamic_layer_stack_depth()


def draw_data(draw, batch):
    """A TensorDict whose dimensions are dense or lazy at random, with all kinds of entry."""
    if batch and draw(st.booleans()):
        dim = draw(st.integers(0, len(batch) - 1))
        rest = batch[:dim] + batch[dim + 1 :]
        return lazy_stack([draw_data(draw, rest) for _ in range(batch[dim])], dim)
    data = sample(*batch).set("text", draw(st.sampled_from("xyz")))
    data["pose"] = Pose(position=torch.randn(*batch, 1), batch_size=batch)
    if draw(st.booleans()):
        data["odd"] = torch.randn(*batch, draw(st.integers(1, 2)))
    return data


@given(st.lists(st.integers(1, 3), min_size=1, max_size=3).map(tuple), st.data())
def test_loop_map_is_the_oracle(batch, drawn):
    def func(data, x, shared):
        data.set(("inner", "c"), data["a"].sin() * x.sum() + shared["a"].sum())
        return data, data["pose"].position * x.sum(), shared

    draw, rank = drawn.draw, len(batch)
    in_dim, out_dim = draw(st.integers(-rank, rank - 1)), draw(st.integers(-rank, rank - 1))
    x = torch.randn(2, batch[in_dim], requires_grad=True)
    arguments = (draw_data(draw, batch), x, sample(2))
    dims = (in_dim, -1, None), (out_dim, out_dim, draw(st.sampled_from([0, -1, None])))
    actual = vmap(func, *dims, chunk_size=draw(st.sampled_from([None, 1, 2])))(*arguments)
    expected = loop_map(func, *dims)(*arguments)
    assert_same(actual, expected)
    assert_same(*(torch.autograd.grad(out[1].square().sum(), x) for out in (actual, expected)))


@given(st.lists(st.integers(1, 2), min_size=2, max_size=3).map(tuple), st.data())
def test_nested_maps_of_the_identity_give_the_input_back(batch, drawn):
    data = draw_data(drawn.draw, batch)
    outer = drawn.draw(st.integers(0, len(batch) - 1))
    inner = drawn.draw(st.integers(0, len(batch) - 2))
    mapper = drawn.draw(st.sampled_from([vmap, partial(vmap, chunk_size=1), loop_map]))
    assert_same(vmap(mapper(lambda row: row, inner, inner), outer, outer)(data), data)


def test_the_function_runs_once_per_chunk_and_sees_one_row():
    seen = []

    def look(row):
        seen.append((row.batch_size, row.names, row["inner"].batch_size, row["a"].shape))
        return row

    data = sample(5, 4).rename("env", "time")
    vmap(look)(data)
    assert seen == [((4,), ["time"], (4, 2), (4, 2))]
    vmap(look, chunk_size=2)(data)
    assert seen == seen[:1] * 4


def test_no_tensor_is_copied():
    data = sample(3, 4)
    for out_dim in (0, 1):
        result = vmap(lambda row: row, 1, out_dim)(data)
        assert result["inner", "b"].data_ptr() == data["inner", "b"].data_ptr()


def test_no_rows():
    assert vmap(lambda row: row.set("c", row["a"].sum()))(sample(0))["c"].shape == (0,)


def add_noise(row):
    return row.set("noise", torch.rand(2))


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_randomness(chunk_size):
    def noise(randomness):
        return vmap(add_noise, 0, 0, randomness, chunk_size=chunk_size)(sample(5))["noise"]

    assert len(noise("different").unique(dim=0)) == 5
    assert len(noise("same").unique(dim=0)) == 1
    with pytest.raises(RuntimeError, match="randomness"):
        noise("error")


@pytest.mark.parametrize("randomness", ["same", "different"])
@pytest.mark.parametrize("chunk_size", [None, 2])
def test_the_same_seed_gives_the_numbers_of_torch_vmap(randomness, chunk_size):
    results = []
    for mapper in (vmap, torch.vmap):
        torch.manual_seed(1)
        mapped = mapper(lambda x: x + torch.rand(2), randomness=randomness, chunk_size=chunk_size)
        results.append((mapped(torch.zeros(5, 2)), torch.rand(1)))
    assert_same(*results)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"randomness": "yes"}, "randomness must be"), ({"chunk_size": 0}, "chunk_size must be")],
)
def test_bad_options(options, words):
    with pytest.raises(ValueError, match=words):
        vmap(add_noise, **options)


@pytest.mark.parametrize("error", [ZeroDivisionError, RuntimeError, KeyboardInterrupt])
def test_an_exception_leaves_no_level_open(error):
    def fail(row):
        assert open_levels() == 2
        raise error("mine")

    with pytest.raises(error, match=r"^mine$"):
        vmap(vmap(fail))(sample(2, 3))
    assert open_levels() == 0
    with pytest.raises(ValueError, match="out_dims"):
        vmap(lambda row: row, 0, None)(sample(2))
    assert open_levels() == 0


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_fused_rnn_is_pointed_to_the_cures(kind):
    rnn, x = kind(2, 3), torch.randn(4, 2, 5, 1, 2)
    with pytest.raises(RuntimeError, match=r"fused RNN.*loop_map.*non_functional") as caught:
        vmap(vmap(lambda row: rnn(row)[0]))(x)
    assert str(caught.value).count("loop_map") == 1
    assert open_levels() == 0


def test_an_lstm_module_is_pointed_to_the_cures():
    lstm = LSTMModule(2, 3, in_key="a", out_key="h")
    data = sample(2, 1, 4).set("is_init", torch.zeros(2, 1, 4, 1, dtype=torch.bool))
    with set_recurrent_mode(True):
        with pytest.raises(RuntimeError, match=r"loop_map.*non_functional"):
            vmap(lstm)(data)
        assert_same(loop_map(lstm)(data)[1]["h"], lstm(data[1])["h"])


@pytest.mark.parametrize(
    "func", [lambda x: x if x > 0 else -x, lambda x: x * x.item(), lambda x: x.nonzero()]
)
def test_what_depends_on_values_is_pointed_to_loop_map(func):
    with pytest.raises(RuntimeError, match="loop_map"):
        vmap(func)(torch.ones(3))


@pytest.mark.parametrize(
    "func",
    [
        lambda row: row["obs"] + 1,
        lambda row: row["obs"],
        lambda row: row.apply(torch.sin),
        lambda row: row + 1,
        lambda row: row[0],
    ],
)
def test_entries_on_which_members_differ_cannot_be_computed_with(func):
    stack = lazy_stack([sample(2).set("obs", torch.ones(2, width)) for width in (1, 2)])
    with pytest.raises(ValueError, match=r"differ at the entry 'obs'.*loop_map"):
        vmap(func)(stack)


def test_stand_ins_can_be_printed():
    def show(row):
        assert "obs" in repr(row) and "differs between 2 rows" in repr(row["obs"])
        assert "each of 2 rows" in repr(row["text"])
        return row

    vmap(show)(lazy_stack([TensorDict(obs=torch.ones(n), text=str(n)) for n in (1, 2)]))


def test_rows_of_different_dtypes_are_not_converted():
    stack = lazy_stack([TensorDict(x=torch.ones(1)), TensorDict(x=torch.ones(1, dtype=torch.long))])
    assert_same(vmap(lambda row: row)(stack), stack)
    assert_same(loop_map(lambda row: row)(stack), stack)


def test_members_of_different_batch_sizes_need_loop_map():
    stack = lazy_stack([sample(2), sample(3)])
    with pytest.raises(ValueError, match=r"batch sizes differ.*loop_map"):
        vmap(lambda row: row)(stack)
    assert_same(loop_map(lambda row: row)(stack), stack)


@pytest.mark.parametrize(
    "use", [lambda text: text == "a", bool, lambda text: f"{text}!", lambda text: {"a": 1}[text]]
)
def test_a_string_for_each_row_cannot_be_read(use):
    data = sample(2).set("text", NonTensorStack("a", "b"))
    with pytest.raises(TypeError, match="loop_map"):
        vmap(lambda row: row["a"] * bool(use(row["text"])))(data)


def test_an_ensemble_of_lazy_modules_is_initialised_by_its_first_call():
    module = nn.LazyLinear(1)
    parameters = TensorDict.from_modules(module, nn.LazyLinear(1))

    def run(parameters, x):
        with parameters.to_module(module, preserve_module_state=False):
            return module(x)

    x = torch.randn(3)
    result = vmap(run, (0, None), randomness="same")(parameters, x)
    assert_same(result, parameters["weight"] @ x + parameters["bias"])


def test_it_does_not_use_the_functions_that_tensordict_replaces(monkeypatch):
    for name in ("_process_batched_inputs", "_create_batched_inputs", "_unwrap_batched"):
        monkeypatch.delattr(torch._functorch.vmap, name)
    data = sample(3)
    assert_same(vmap(lambda row: row)(data), data)


def test_a_graph_break_inside_changes_nothing():
    def func(row):
        row["c"] = row["a"].sin()
        torch._dynamo.graph_break()
        return row.set("d", row["c"] + 1)

    torch.compiler.reset()
    data = sample(3)
    compiled = torch.compile(lambda data: vmap(func)(data), backend="aot_eager")
    assert_same(compiled(data), loop_map(func)(data))
    assert open_levels() == 0


def calls(data):
    with cProfile.Profile() as profile:
        vmap(lambda row: row)(data)
    return pstats.Stats(profile).total_calls


def test_work_does_not_grow_with_the_rows_and_grows_in_proportion_to_the_members():
    calls(sample(1))
    assert calls(sample(1000)) == calls(sample(10))
    few, many = (lazy_stack([sample() for _ in range(count)]) for count in (100, 1000))
    assert calls(many) <= 10 * calls(few)


def test_a_call_keeps_nothing_alive():
    mapped, data = vmap(lambda row: row["a"] + 1), sample(3).lock_()
    references = weakref.ref(data["a"]), weakref.ref(mapped(data))
    del data
    gc.collect()
    assert [reference() for reference in references] == [None, None]
