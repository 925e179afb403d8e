"""Which modules are kept, and what is refused."""

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from tensordict.nn import TensorDictModule, WrapModule
from tensordict.nn import TensorDictSequential as Seq
from torch import nn
from torchrl.modules import ConsistentDropoutModule, GRUModule, LSTMModule

from rlnb import select_subsequence
from tests.subsequence.helpers import assert_same, data, keys, mix, mixes

FORK = "a > b, b > c, c > d, a > e"


def select(arrows, given=None, wanted=None, **options):
    return select_subsequence(Seq(mixes(arrows), **options), keys(given), keys(wanted))


def kept(selection):
    return [module.module.salt - 1 for module in selection.module]


@pytest.mark.parametrize(
    ("arrows", "given", "wanted", "expected"),
    [
        (FORK, None, None, [0, 1, 2, 3]),
        (FORK, None, "c", [0, 1]),
        (FORK, "c", None, [2]),
        (FORK, "b", "c", [1]),
        (FORK, "a", "e d", [0, 1, 2, 3]),
        (FORK, "b", "b c", [1]),
        ("> noise, x noise > y", "x", "y", [0, 1]),
        ("> noise, x noise > y", "", None, [0]),
        # A given key stands in for its first writer, and only for that one.
        ("x > h, h x > y", "x h", None, [1]),
        ("x > h, h > h, h > y", "h", "y", [1, 2]),
        ("x > x, x > y", "x", "y", [0, 1]),
        ("x > h k, h > y", "x h", "y", [1]),
        # A value that is overwritten unread is not needed.
        ("a > y, b > y", None, "y", [1]),
        ("a > y, y > w, b > y", None, "y w", [0, 1, 2]),
        ("x > h, h z > h, h > y, x > w", "x", None, [3]),
        # Nested keys overlap by prefix.
        ("x > p.loc, x > q, p > y", None, "y", [0, 2]),
        ("x > p.loc, x > p.scale, x > q", None, "p", [0, 1]),
        ("x > p.loc, x > p.scale, p.loc > y", None, "y", [0, 2]),
        ("x > p, p.loc > y, x > q", None, "y", [0, 1]),
        ("x > p, x > q", None, "p.loc", [0]),
        ("x > p.a.b, x > p.c, p.a > y", None, "y", [0, 2]),
        ("x > p.loc, x > p, p > y", None, "y", [1, 2]),
        ("x > p.loc, x > p.scale, p > y", "p", None, [2]),
        ("x > p.loc, x > p.scale, p > y", "x p.loc", "y", [1, 2]),
        ("x > p, p.loc > y", "p.loc", "y", [1]),
        ("p.obs > p.h, p.h > y", "p", "y", [0, 1]),
        ("p > y", "p.obs", "y", [0]),
        # The discard key links nothing, but a module may run for its side effect.
        ("x > _ a, x > _ b", None, "b", [1]),
        ("x > _, x > y", None, "y", [1]),
        ("x > _, z > _, x > y", "x", None, [0, 2]),
    ],
)
def test_keeps(arrows, given, wanted, expected):
    assert kept(select(arrows, given, wanted)) == expected


@pytest.mark.parametrize(
    ("arrows", "given", "wanted", "message"),
    [
        ("obs > action", None, "acton", "out_keys holds 'acton'.*Did you mean 'action'"),
        ("obs > action", None, "action value", "'value'.*keys in use are 'obs', 'action'"),
        ("obs > hidden, hidden > y", "obs hiden", "y", "in_keys holds 'hiden'.*'hidden'"),
        (FORK, "c", "b", "Cannot compute 'b': 'a' is missing"),
        (FORK, "b", "d e", "Cannot compute 'e': 'a' is missing"),
        ("x > h, h z > h, h > y", "x", None, "'y': 'z' is missing"),
        ("x > h, h z > h, h > y", "x", "y", "'y': 'z' is missing"),
        ("a b c > y", "b", "y", "'a', 'c' are missing"),
        ("x > p.loc, z > p.scale, p > y", "x", "y", "'z' is missing"),
        ("x > h k, h k > y", "x h", "y", r"'k' must come from module 0 \(Mix\).*the given 'h'"),
        ("x > p, p.scale > y", "x p.loc", "y", r"overwrite the given \('p', 'loc'\)"),
        (FORK, "b", "b", "already holds 'b'"),
        (FORK, None, "", "no output is wanted"),
        ("x > _ y", None, "_", "only '_'"),
    ],
)
def test_refuses(arrows, given, wanted, message):
    with pytest.raises(ValueError, match=message):
        select(arrows, given, wanted)


@pytest.mark.parametrize("bad", ["b", 3, [3], [["b"]], [()], [("b", None)]])
def test_keys_of_the_wrong_type(bad):
    with pytest.raises(TypeError, match="out_keys"):
        select_subsequence(Seq(mixes(FORK)), out_keys=bad)


@pytest.mark.parametrize("bad", [nn.Sequential(), mix("a > b"), None])
def test_not_a_sequence(bad):
    with pytest.raises(TypeError, match=f"TensorDictSequential, not {type(bad).__name__}"):
        select_subsequence(bad)


def test_any_iterable_and_any_spelling_of_a_key():
    parent = Seq(mixes("p.x > b, b > c, b > d"))
    assert kept(select_subsequence(parent, data("p.x").keys(True, True), iter([("c",)]))) == [0, 1]


def test_the_parent_and_the_arguments_are_left_alone():
    parent, given, wanted = Seq(mixes(FORK)), ["b"], ["c"]
    before = repr(parent), parent(data("a"))
    selection = select_subsequence(parent, given, wanted)
    selection.register_forward_hook(lambda *_: 1 / 0)
    selection[0] = mix("b > z")
    assert (repr(parent), given, wanted) == (before[0], ["b"], ["c"])
    assert_same(parent(data("a")), before[1])


def test_a_given_value_is_used():
    parent = Seq(
        TensorDictModule(lambda x: x + 1, ["x"], ["h"]),
        TensorDictModule(torch.add, ["h", "x"], ["y"]),
    )
    result = select_subsequence(parent, in_keys=["x", "h"])(TensorDict(x=1, h=100))
    assert (result["h"], result["y"]) == (100, 101)


@pytest.mark.parametrize(
    ("arrows", "in_keys", "out_keys"),
    [
        ("x > p.loc, p > y", "x", "p.loc y"),
        ("p.obs > p.h, p > y", "p.obs p", "p.h y"),
        ("x > _ h, h z > y, y > h", "x z", "y h"),
    ],
)
def test_declared_keys_of_the_result(arrows, in_keys, out_keys):
    selection = select(arrows)
    assert (selection.in_keys, selection.out_keys) == (keys(in_keys), keys(out_keys))


def test_named_and_nested_sequences_keep_their_shape():
    a, b, c, d, e = mixes("x > h, h > u, h > v, x > w, v > y")
    parent = Seq({"trunk": a, "heads": Seq({"u": b, "v": c}), "other": Seq(d), "last": Seq(e)})
    selection = select_subsequence(parent, out_keys=["y"])
    assert list(selection.module) == ["trunk", "heads", "last"]
    assert list(selection["heads"].module) == ["v"]
    assert (selection["trunk"], selection["heads"]["v"], selection["last"][0]) == (a, c, e)
    assert selection(data("x"))["y"] == parent(data("x"))["y"]
    assert select_subsequence(selection, in_keys=["v"]).out_keys == ["y"]
    assert selection["last"][:1].out_keys == ["y"]


def test_a_module_that_appears_twice():
    twice = mix("h > h")
    parent = Seq(twice, mix("h > u"), twice)
    assert len(select_subsequence(parent, out_keys=["u"])) == 2
    assert list(select_subsequence(parent, out_keys=["h"]).module) == [twice, twice]


def double_h(td):
    return td.set("h", 2 * td["h"])


@pytest.mark.parametrize("wrap", [lambda f: f, Seq, lambda f: WrapModule(f, in_keys=["h"])])
@pytest.mark.parametrize("given", [None, ["x"]])
def test_a_plain_callable_is_kept(wrap, given):
    parent = Seq(mix("x > h"), wrap(double_h), mix("h > y"), mix("h > w"))
    selection = select_subsequence(parent, given, ["y"])
    assert len(selection) == 3
    assert selection(data("x"))["y"] == parent(data("x"))["y"]
    assert select_subsequence(parent, given, ["h"])(data("x"))["h"] == parent(data("x"))["h"]


def test_a_plain_callable_that_might_matter_is_named():
    parent = Seq(mix("x > h"), double_h, mix("h > y"))
    with pytest.raises(ValueError, match=r"module 1 \(double_h\).*WrapModule"):
        select_subsequence(parent, in_keys=["h"])
    with pytest.raises(ValueError, match=r"may belong to module 1"):
        select_subsequence(parent, out_keys=["secret"])
    parent[1] = WrapModule(double_h, in_keys=["h"], out_keys=["h"])
    assert len(select_subsequence(parent, in_keys=["h"])) == 2


def test_selected_out_keys_are_kept():
    arrows, shown = "x > h, h > y, h > w, x > unused", ["y", "w"]
    assert kept(select(arrows, selected_out_keys=shown)) == [0, 1, 2]
    for wanted in ("y", "h", "y h"):
        selection = select(arrows, None, wanted, selected_out_keys=shown)
        assert selection.out_keys == keys(wanted)
        assert set(selection(data("x")).keys()) == {"x", *keys(wanted)}
    assert set(selection.reset_out_keys()(data("x")).keys()) == {"x", "h", "y"}


def test_a_hidden_output_still_replaces_an_entry_that_exists():
    inner = Seq(mixes("x > h, h > y"), selected_out_keys=["y"])
    parent = Seq(mix("z > h"), inner, mix("h > w"))
    selection = select_subsequence(parent, out_keys=["w"])
    assert selection[1] is inner
    assert_same(selection(data("x z")), parent(data("x z")))


def test_a_hidden_output_is_not_on_offer():
    parent = Seq(mix("x > h y").select_out_keys("y"))
    with pytest.raises(ValueError, match="'h', which no module"):
        select_subsequence(parent, out_keys=["h"])


@pytest.mark.parametrize("kind", [LSTMModule, GRUModule])
def test_a_recurrent_module_needs_no_state(kind):
    rnn = kind(3, 4, in_key="obs", out_key="memory")
    parent = Seq(rnn, TensorDictModule(nn.Linear(4, 1), ["memory"], ["y"]))
    batch = TensorDict(obs=torch.randn(2, 3), is_init=torch.ones(2, 1).bool(), batch_size=[2])
    selection = select_subsequence(parent, ["obs", "is_init"], ["y"])
    assert_same(selection(batch.copy()), parent(batch.copy()))
    assert selection.in_keys == parent.in_keys
    with pytest.raises(ValueError, match="'is_init' is missing"):
        select_subsequence(parent, ["obs"], ["y"])


def test_a_state_that_a_module_writes_is_not_optional():
    parent = Seq(mix("z > recurrent_state"), GRUModule(3, 4, in_key="obs", out_key="y"))
    with pytest.raises(ValueError, match="'z' is missing"):
        select_subsequence(parent, ["obs", "is_init"], ["y"])


def test_consistent_dropout_needs_no_mask():
    selection = select_subsequence(Seq(ConsistentDropoutModule(0.5, "x")), ["x"], ["x"])
    assert set(selection(TensorDict(x=torch.ones(64)))["x"].tolist()) == {0, 2}


def test_partial_tolerant_keeps_every_writer_that_may_be_the_last():
    arrows = "a > y, b > y, y > w, a > unused"
    parent = Seq(mixes(arrows), partial_tolerant=True)
    selection = select_subsequence(parent, out_keys=["w"])
    assert kept(selection) == [0, 1, 2]
    for present in ("a", "b", "a b"):
        assert selection(data(present))["w"] == parent(data(present))["w"]
    assert list(selection(data("other")).keys()) == ["other"]
    assert kept(select(arrows, "a", "w", partial_tolerant=True)) == [0, 2]
    assert kept(select(arrows, "b", "w", partial_tolerant=True)) == [1, 2]
    stacks = [module(lazy_stack([data("a"), data("b")])) for module in (selection, parent)]
    assert stacks[0]["w"].tolist() == stacks[1]["w"].tolist()


def test_partial_tolerant_skips_a_nested_sequence_as_a_whole():
    parent = Seq(Seq(mixes("a > y")), Seq(mixes("b > y, y z > y")), partial_tolerant=True)
    selection = select_subsequence(parent, ["a", "b"], ["y"])
    assert len(selection) == 1
    assert selection(data("a b"))["y"] == parent(data("a b"))["y"]
    with pytest.raises(ValueError, match="'z' is missing"):
        select_subsequence(parent, ["b"], ["y"])
