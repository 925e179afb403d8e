"""Pins the private names in rlnb._internals.modules."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictModule as Sampler
from tensordict.nn import ProbabilisticTensorDictSequential, set_skip_existing
from tensordict.nn import TensorDictModule as Mod
from tensordict.nn import TensorDictSequential as Seq
from torch import nn
from torchrl.modules import MLP

from rlnb._internals import modules as private


def negate(**options):
    return Mod(torch.neg, ["x"], ["y"], **options)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks(kind):
    module = negate()
    with getattr(module, f"register_{kind}_hook")(print):
        assert private.has_hooks(module)
        assert not private.is_plain_wrapper(module)
    if kind != "full_backward":  # torch would refuse the older kind of hook from then on
        with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
            assert private.has_global_hooks() and private.has_any_hooks(module)
            assert not private.shortcuts_allowed()
    assert not private.has_any_hooks(module)
    assert private.shortcuts_allowed()
    module.compile(backend="eager")
    assert private.has_any_hooks(module)


def test_a_forward_of_its_own_counts_as_a_hook():
    layer = nn.Tanh()
    layer.forward = print
    assert private.has_hooks(layer)


def test_skip_existing_rules_out_shortcuts():
    with set_skip_existing(True):
        assert not private.shortcuts_allowed()


def test_the_parts_of_a_module():
    module, layer = negate(), nn.Tanh()
    assert private.keys_of(module) == (["x"], ["y"])
    assert private.children_of(nn.Sequential(layer, layer)) == {"0": layer, "1": layer}
    assert private.members_of(Seq(module, module)) == {"0": module, "1": module}
    assert not private.hides_outputs(Seq(module))
    assert private.hides_outputs(Seq(module, selected_out_keys=["y"]))
    actor = ProbabilisticTensorDictSequential(module, Sampler({"param": "y"}, ["action"]))
    assert list(private.deterministic_part(actor)) == [module]


@pytest.mark.parametrize(
    "module",
    [
        negate(inplace=False),
        negate(method="a"),
        negate(method_kwargs={"out": None}),
        negate(get_kwargs={"as_list": True}),
        Mod(torch.neg, {"input": "x"}, ["y"], out_to_in_map=True),
        Mod(torch.neg, ["absent"], ["y"]),
    ],
)
def test_a_shortcut_that_declines_does_nothing(module):
    data = TensorDict(x=1)
    assert not private.shortcut(module, data)
    assert list(data.keys()) == ["x"]


@pytest.mark.parametrize("function", [nn.Identity(), lambda x: (x,), lambda x: {"y": x}])
def test_a_shortcut_stores_the_result(function):
    data = TensorDict(x=1)
    assert private.shortcut(Mod(function, ["x"], ["y"]), data)
    assert data["y"] is data["x"]


@pytest.mark.parametrize("key", ["x", ("group", "x")])
def test_writes_are_checked(key):
    data = TensorDict(batch_size=[2], device="meta")
    assert private.put(data, key, torch.zeros(2)) is data
    assert data[key].is_meta
    with pytest.raises(RuntimeError, match="batch"):
        private.put(data, key, torch.zeros(3))
    with pytest.raises(RuntimeError, match="lock"):
        private.put(data.lock_(), key, torch.zeros(2))


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
def test_an_activation_overwrites_only_what_nobody_else_holds(activation):
    network = nn.Sequential(activation(), *MLP(3, 2, 3, 4, activation_class=activation))
    seen, x = [], torch.randn(5, 3)
    network[3].register_forward_hook(lambda _, __, out: seen.append((out, out.clone())))
    original, results = x.clone(), []
    for y in (network(x), private.run_layer(network, x)):
        results.append((y, torch.autograd.grad(y.square().sum(), list(network.parameters()))))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert torch.equal(x, original)
    assert len(seen) == 2 and all(torch.equal(*pair) for pair in seen)


def test_a_perceptron_runs_without_its_forward_methods(monkeypatch):
    network, x = MLP(3, 2, num_cells=[4]), torch.randn(5, 3)
    expected = network(x)
    for kind in (MLP, nn.Linear, nn.Tanh):
        monkeypatch.delattr(kind, "forward")
    assert torch.equal(private.run_layer(network, x), expected)
