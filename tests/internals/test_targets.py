"""The private names behind the target updaters."""

import warnings

import torch
from torch import nn
from torchrl import objectives

from rlnb._internals import targets as internals
from rlnb._internals.modules import children_of
from rlnb._internals.tensors import foreach_copy_
from tests.targets.builders import dqn


def test_foreach_calls():
    targets = [torch.zeros(1), torch.zeros(2)]
    internals.foreach_lerp_(targets, [torch.ones(1), torch.ones(2)], 0.25)
    assert torch.cat(targets).tolist() == [0.25] * 3
    assert internals.foreach_lerp(targets, targets, 0.5)[0] is not targets[0]
    foreach_copy_(targets, [torch.ones(1), torch.ones(2)])
    assert torch.cat(targets).tolist() == [1] * 3


def test_registries_are_live():
    module = nn.Module()
    parameters, buffers, children = internals.registries_of(module)
    module.a, module.b, module.c = nn.Parameter(torch.ones(1)), nn.Buffer(torch.ones(1)), nn.Tanh()
    assert [*parameters, *buffers, *children] == ["a", "b", "c"]


def test_a_marked_loss_does_not_warn():
    loss = dqn()
    internals.mark_updated(loss)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert loss.target_value_network_params is not None


def test_lazy_targets_are_filled_without_a_warning():
    layer = nn.LazyLinear(2, bias=False)
    loss, name = dqn(layer), "target_value_network_params"
    layer(torch.ones(3))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        internals.fill_lazy_targets(loss, name)
    (target,) = children_of(loss)[name].buffers()
    assert torch.equal(target, layer.weight)


def test_torchrl_updaters_call_the_step_hook():
    calls = []
    hook = {internals.TORCHRL_STEP_HOOK: lambda *arguments: calls.append(arguments)}
    type("Custom", (objectives.SoftUpdate,), hook)(dqn(), tau=0.1).step()
    assert len(calls) == 1
