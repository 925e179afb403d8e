"""Calling a selection gives what tensordict's own sequence gives."""

import sys

import pytest
import torch
from tensordict import TensorDict, lazy_stack, tensorclass
from tensordict.nn import TensorDictModule as Mod
from tensordict.nn import TensorDictSequential as Seq
from tensordict.nn import set_skip_existing
from torch import nn
from torchrl.data import Bounded
from torchrl.modules import SafeModule

from rlnb import select_subsequence
from tests.subsequence.helpers import assert_same


class Negated(Mod):
    def forward(self, tensordict):
        return super().forward(tensordict).set("y", -tensordict["y"])


class OwnCall(nn.Identity):
    def __call__(self, x):
        return -super().__call__(x)


def edited(edit):
    module = Mod(nn.Linear(2, 2), ["h"], ["y"])
    edit(module)
    return module


MEMBERS = {
    "plain": lambda: Mod(nn.Linear(2, 2), ["h"], ["y"]),
    "nested keys": lambda: Mod(torch.add, ["h", ("p", "q")], [("r", "y")]),
    "group in": lambda: Mod(lambda p: p["q"], ["p"], ["y"]),
    "group out": lambda: Mod(lambda h: {"a": h}, ["h"], ["y"]),
    "tuple": lambda: Mod(lambda h: (h, -h, 2 * h), ["h"], ["y", "_", "w"]),
    "discarded": lambda: Mod(torch.neg, ["h"], ["_"]),
    "dict": lambda: Mod(lambda h: {"w": h, ("r", "y"): -h}, ["h"], [("r", "y"), "w"]),
    "dict of 1-tuples": lambda: Mod(lambda h: {"w": h, ("v",): h}, ["h"], ["w"]),
    "tensordict": lambda: Mod(lambda h: TensorDict(w=h, y=-h), ["h"], ["y", "w"]),
    "nothing": lambda: Mod(lambda h: None, ["h"], []),
    "absent input": lambda: Mod(lambda h, z: h if z is None else z, ["h", "z"], ["y"]),
    "keywords": lambda: Mod(torch.sub, {"other": "h", "input": "x"}, ["y"], out_to_in_map=True),
    "method": lambda: Mod(torch, ["h"], ["y"], method="neg"),
    "method_kwargs": lambda: Mod(torch.add, ["h", "x"], ["y"], method_kwargs={"alpha": 3}),
    "not in place": lambda: Mod(torch.neg, ["h"], ["y"], inplace="empty"),
    "subclass": lambda: Negated(torch.exp, ["h"], ["y"]),
    "safe": lambda: SafeModule(torch.exp, ["h"], ["y"], Bounded(0, 0.1, (2,)), safe=True),
    "selected": lambda: Mod(lambda h: (h, -h), ["h"], ["y", "w"]).select_out_keys("w"),
    "hook": lambda: edited(lambda m: m.register_forward_hook(lambda m, a, out: out.abs())),
    "pre-hook": lambda: edited(lambda m: m.register_forward_pre_hook(lambda m, a: a[0].abs())),
    "layer hook": lambda: edited(lambda m: m.module.register_forward_hook(lambda m, a, y: -y)),
    "layer's own call": lambda: Mod(OwnCall(), ["h"], ["y"]),
    "compiled layer": lambda: Mod(torch.compile(nn.Linear(2, 2), backend="eager"), ["h"], ["y"]),
    "lazy layer": lambda: Mod(nn.LazyLinear(2), ["h"], ["y"]),
    "own forward": lambda: edited(lambda m: setattr(m, "forward", lambda td: td.set("y", td["x"]))),
}


def batch():
    return TensorDict(x=torch.randn(3, 2), p={"q": torch.randn(3, 2)}, batch_size=[3])


def pair(member=None, **options):
    member = member if member is not None else MEMBERS["plain"]()
    parent = Seq(Mod(nn.Linear(2, 2), ["x"], ["h"]), member, **options)
    return parent, select_subsequence(parent)


@pytest.mark.parametrize("name", MEMBERS)
def test_each_kind_of_member(name):
    parent, selection = pair(MEMBERS[name]())
    assert len(selection) == 2
    ours = batch()
    theirs = ours.copy()
    actual, expected = selection(ours), parent(theirs)
    assert_same(actual, expected)
    assert_same(ours, theirs)
    assert (actual is ours) == (expected is theirs)


@tensorclass
class Record:
    x: torch.Tensor
    h: torch.Tensor = None
    y: torch.Tensor = None


@pytest.mark.parametrize("inplace", [None, True, False, "empty"])
def test_each_way_to_call(inplace):
    parent, selection = pair(inplace=inplace)
    source = batch()
    for call in (
        lambda module: module(source.copy()),
        lambda module: module(tensordict=source.copy()),
        lambda module: module(source.copy(), TensorDict(batch_size=[3])),
        lambda module: module(source.to("cpu").copy()),
        lambda module: module(lazy_stack([source.copy(), source.copy()])),
    ):
        assert_same(call(selection), call(parent))
    x = source["x"]
    torch.testing.assert_close(selection(x), parent(x))
    torch.testing.assert_close(selection(x=x), parent(x=x))
    if inplace is None:
        assert torch.equal(selection(Record(x, batch_size=[3])).y, parent(x)[1])


def test_skip_existing_and_global_hooks():
    _, selection = pair()
    with set_skip_existing(True):
        assert not selection(batch().set("h", torch.zeros(3, 2)))["h"].any()
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        selection(batch())
    assert selection[0] in seen


@pytest.mark.parametrize(
    ("member", "prepare", "error"),
    [
        (Mod(torch.sum, ["h"], ["y"]), None, RuntimeError),
        (Mod(torch.neg, ["h"], ["y", "w"]), None, RuntimeError),
        (Mod(nn.Linear(5, 5), ["h"], ["y"]), None, RuntimeError),
        (Mod(torch.neg, ["z"], ["y"]), None, KeyError),
        (None, TensorDict.lock_, RuntimeError),
    ],
)
def test_the_same_errors(member, prepare, error):
    raised = []
    for module in pair(member):
        with pytest.raises(error) as caught:
            module(prepare(batch()) if prepare else batch())
        raised.append((str(caught.value), getattr(caught.value, "__notes__", None)))
    assert raised[0] == raised[1]


def test_gradients_and_backward_hooks():
    parent, selection = pair()
    source = batch()
    gradients = [
        torch.autograd.grad(module(source.copy())["y"].sum(), list(parent.parameters()))
        for module in (parent, selection)
    ]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    calls = []
    parent[1].module.register_full_backward_hook(lambda *_: calls.append(1))
    selection(source)["y"].sum().backward()
    assert calls == [1]


def test_a_selection_follows_its_parent():
    parent, selection = pair(Mod(nn.Dropout(), ["h"], ["y"]))
    source, optimizer = batch(), torch.optim.SGD(parent.parameters(), lr=1)
    parent.eval()
    last = selection(source.copy())["y"]
    for change in (
        lambda: (parent(source.copy())["y"].sum().backward(), optimizer.step()),
        lambda: parent.load_state_dict(
            {k: -v for k, v in parent.state_dict().items()}, assign=True
        ),
        lambda: setattr(parent[0], "module", nn.Linear(2, 2)),
        lambda: parent[0].register_forward_hook(lambda m, a, out: out.set("h", -out["h"])),
    ):
        change()
        now = selection(source.copy())["y"]
        assert torch.equal(now, parent(source.copy())["y"])
        assert not torch.equal(now, last)
        last = now


def test_swapped_parameters_under_vmap():
    parent, selection = pair()
    stacked = TensorDict.from_module(parent).data.expand(4).apply(torch.randn_like)
    x = torch.randn(2)

    def outputs(module):
        def call(parameters):
            with parameters.to_module(module, preserve_module_state=False):
                return module(TensorDict(x=x))["y"]

        return torch.vmap(call)(stacked)

    assert torch.equal(outputs(selection), outputs(parent))


def test_a_plain_member_is_not_called_through_its_wrapper():
    def wrapper_calls(module):
        frames, source = [], batch()
        sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code))
        try:
            module(source)
        finally:
            sys.setprofile(None)
        return sum(code.co_name == "_call_module" for code in frames)

    assert list(map(wrapper_calls, pair())) == [2, 0]
