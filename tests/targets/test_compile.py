"""A compiled update gives what an eager one gives, whatever happens to the networks."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from rlnb.targets import HardUpdate, SoftUpdate
from tests.targets.builders import (
    LOSSES,
    assert_equal,
    assert_follows,
    dqn,
    modules,
    sides,
    small,
    state,
    train,
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_compiles_alike(make, change=None, steps=4, fullgraph=True):
    def outcome(wrap):
        torch.manual_seed(0)
        updater = deepcopy(make())
        trained, step = updater.source or updater.loss_module, wrap(updater.step)
        for index in range(steps):
            if change and index == steps // 2:
                change(updater)
            train(trained, index)
            for name, buffer in trained.named_buffers():
                if name.endswith("running_mean") and not name.startswith("target_"):
                    buffer.add_(1)
            step()
        return state(updater.target or trained), updater.state_dict()

    compiled = outcome(lambda step: torch.compile(step, backend="aot_eager", fullgraph=fullgraph))
    torch.testing.assert_close(compiled, outcome(lambda step: step))


@pytest.mark.parametrize(
    "make",
    [
        lambda: SoftUpdate(dqn(small(nn.BatchNorm1d(4))), tau=0.1),
        lambda: SoftUpdate(LOSSES["TD3Loss"](), tau=0.1),
        lambda: HardUpdate(dqn(), value_network_update_interval=5),
    ],
    ids=["dqn", "td3", "hard"],
)
def test_one_graph_on_a_loss_that_is_cast_later(make):
    assert_compiles_alike(make, lambda updater: updater.loss_module.double(), steps=12)


def new_layers(updater):
    updater.source[0], updater.target[0] = nn.Linear(3, 4), nn.Linear(3, 4)


def more_layers(updater):
    updater.source.append(nn.Linear(2, 2)), updater.target.append(nn.Linear(2, 2))


def new_rate(updater):
    updater.tau = 0.3


@pytest.mark.parametrize("change", [new_layers, more_layers, new_rate])
def test_one_graph_on_modules_that_change(change):
    assert_compiles_alike(lambda: SoftUpdate(**modules(), tau=0.1), change)


def test_tied_shared_and_infinite_tensors():
    def make():
        network = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
        network[1].weight = network[0].weight
        network.mask = nn.Parameter(torch.tensor([0, -torch.inf]), requires_grad=False)
        pair = modules(network)
        pair["target"][2] = network[2]
        return SoftUpdate(**pair, tau=0.1)

    assert_compiles_alike(make)


def test_half_precision_steps_outside_the_graph():
    assert_compiles_alike(lambda: SoftUpdate(dqn(small().bfloat16()), tau=0.005), fullgraph=False)


def test_a_lazy_layer_that_runs_later():
    network = nn.Sequential(nn.Linear(3, 4), nn.LazyLinear(2))
    updater = SoftUpdate(dqn(network), tau=0.5)
    step = torch.compile(updater.step, backend="aot_eager")
    step()
    network(torch.ones(3))
    step()
    assert_equal(*map(state, sides(updater.loss_module)))
    assert_follows(SimpleNamespace(step=step, tau=0.5), *sides(updater.loss_module))
