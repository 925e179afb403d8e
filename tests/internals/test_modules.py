"""Pins the private names in rlnb._internals.modules."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictModule as Sampler
from tensordict.nn import ProbabilisticTensorDictSequential
from tensordict.nn import TensorDictModule as Mod
from tensordict.nn import TensorDictSequential as Seq
from torch import nn

from rlnb._internals import modules as private


def negate(**options):
    return Mod(torch.neg, ["x"], ["y"], **options)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks(kind):
    module = negate()
    with getattr(module, f"register_{kind}_hook")(print):
        assert private.has_hooks(module)
        assert any(private.hooks_of(module))
    if kind != "full_backward":  # torch would refuse the older kind of hook from then on
        with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
            assert private.has_global_hooks()
    assert not private.has_hooks(module) and not private.has_global_hooks()
    module.compile(backend="eager")
    assert private.has_hooks(module)


def test_a_forward_of_its_own_counts_as_a_hook():
    layer = nn.Tanh()
    layer.forward = print
    assert private.has_hooks(layer)


def test_the_registries_are_live():
    norm = nn.BatchNorm1d(1)
    assert private.slots_of(norm, "running_mean") is private.buffers_of(norm)
    private.set_parameters(norm, dict(private.parameters_of(norm)))
    for name in ("weight", "running_mean", "eps"):
        private.slots_of(norm, name)[name] = value = torch.ones(1)
        assert getattr(norm, name) is value


def test_what_a_sequence_does():
    assert private.runs_every_member(Seq(negate()))
    for options in ({"partial_tolerant": True}, {"selected_out_keys": ["y"]}, {"inplace": False}):
        assert not private.runs_every_member(Seq(negate(), **options))


def test_what_a_sampler_does():
    plain = Sampler({"param": "y"}, ["action"])
    assert private.draws_plainly(plain)
    assert private.draws_sample(ProbabilisticTensorDictSequential(negate(), plain))
    assert not private.draws_plainly(Sampler({"param": "y"}, ["action"], num_samples=2))
    torch.distributions.Distribution.set_default_validate_args(True)
    try:
        assert private.validates_arguments() and not private.draws_plainly(plain)
    finally:
        torch.distributions.Distribution.set_default_validate_args(False)


def test_the_order_of_an_rnns_weights():
    lstm = nn.LSTM(1, 2, num_layers=2, proj_size=1)
    ours = [getattr(lstm, name) for name in private.flat_weight_names(lstm)]
    assert [*map(id, ours)] == [id(weight) for layer in lstm.all_weights for weight in layer]


def test_in_backward_pass():
    x, seen = torch.ones((), requires_grad=True), [private.in_backward_pass()]
    x.register_hook(lambda _: seen.append(private.in_backward_pass()))
    x.backward()
    assert seen == [False, True]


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
    ],
)
def test_a_wrapper_with_options_does_more_than_call_its_layer(module):
    assert private.layer_in(module) is None and private.layer_in(negate()) is torch.neg
    assert hasattr(module, "_call_module") and hasattr(module, "_write_to_tensordict")


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: {"y": x}])
def test_a_result_is_stored(wrap):
    x = torch.ones(1)
    assert private.store(negate(), TensorDict(), wrap(x))["y"] is x


@pytest.mark.parametrize("key", ["x", ("group", "x")])
def test_writes_are_checked(key):
    data = TensorDict(batch_size=[2], device="meta")
    assert private.put(data, key, torch.zeros(2)) is data
    assert data[key].is_meta
    with pytest.raises(RuntimeError, match="batch"):
        private.put(data, key, torch.zeros(3))
    with pytest.raises(RuntimeError, match="lock"):
        private.put(data.lock_(), key, torch.zeros(2))
