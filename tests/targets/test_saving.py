"""Checkpoints and copies."""

import io
import pickle
from copy import deepcopy

import pytest
import torch
from torch import nn
from torchrl import objectives

from rlnb.targets import HardUpdate, SoftUpdate
from tests.targets.builders import (
    assert_equal,
    assert_follows,
    dqn,
    modules,
    sides,
    small,
    state,
    train,
)

RULES = [(SoftUpdate, {"tau": 0.005}), (HardUpdate, {"value_network_update_interval": 4})]
copiers = pytest.mark.parametrize(
    "copy", [deepcopy, lambda value: pickle.loads(pickle.dumps(value))], ids=["deepcopy", "pickle"]
)


def run(loss, updater, steps):
    for step in steps:
        train(loss, step)
        updater.step()


@pytest.mark.parametrize("updater_first", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rule", "options"), RULES)
def test_a_resumed_run_goes_on_exactly(rule, options, dtype, updater_first):
    loss = dqn(small(nn.BatchNorm1d(4)).to(dtype))
    updater = rule(loss, **options)
    run(loss, updater, range(6))
    file = io.BytesIO()
    torch.save([loss.state_dict(), updater.state_dict()], file)
    run(loss, updater, range(6, 21))

    file.seek(0)
    loss_state, updater_state = torch.load(file, weights_only=True)
    resumed = dqn(small(nn.BatchNorm1d(4)).to(dtype))
    if not updater_first:
        resumed.load_state_dict(loss_state)
    resumed_updater = rule(resumed, **options, sync=updater_first)
    resumed_updater.load_state_dict(updater_state)
    if updater_first:
        resumed.load_state_dict(loss_state)
    run(resumed, resumed_updater, range(6, 21))
    assert_equal(state(resumed), state(loss))
    assert_equal(resumed_updater.state_dict(), updater.state_dict())


@pytest.mark.parametrize(("rule", "options"), RULES)
def test_sync_decides_whether_the_targets_are_overwritten(rule, options):
    loss = dqn()
    train(loss)
    before = state(loss)
    rule(loss, **options, sync=False)
    assert_equal(state(loss), before)
    rule(loss, **options)
    assert_equal(*map(state, sides(loss)))


@pytest.mark.parametrize("ours_first", [False, True])
@pytest.mark.parametrize(("rule", "options"), RULES)
def test_state_dicts_load_both_ways(rule, options, ours_first):
    classes = [getattr(objectives, rule.__name__), rule]
    first, second = (make(dqn(), **options) for make in classes[:: -1 if ours_first else 1])
    run(first.loss_module, first, range(3))
    second.loss_module.load_state_dict(first.loss_module.state_dict())
    second.load_state_dict(first.state_dict())
    assert second.state_dict() == first.state_dict()
    for updater in (first, second):
        run(updater.loss_module, updater, [3])
    assert_equal(state(second.loss_module), state(first.loss_module))


# These states are as the first release wrote them. Users have them on disk: add, but never edit.
@pytest.mark.parametrize(
    ("name", "on_loss"),
    [("weight", False), ("target_value_network_params.module.0.module.weight", True)],
)
def test_a_stored_soft_state_loads(name, on_loss):
    stored = {"initialized": True, "float32_targets": {name: torch.tensor([[1 + 3 / 1024]])}}
    network = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    network.weight.data.fill_(1)
    arguments = {"loss_module": dqn(network)} if on_loss else modules(network)
    updater = SoftUpdate(**arguments, tau=0.5)
    updater.load_state_dict(stored)
    assert_equal(updater.state_dict(), stored)
    updater.step()
    assert updater.state_dict()["float32_targets"][name].item() == 1 + 1.5 / 1024
    assert stored["float32_targets"][name].item() == 1 + 3 / 1024


def test_a_stored_hard_state_loads():
    stored = {"initialized": True, "counter": 999}
    pair = modules()
    updater = HardUpdate(**pair)
    updater.load_state_dict(stored)
    assert updater.state_dict() == stored
    train(pair["source"])
    updater.step()
    assert_equal(state(pair["target"]), state(pair["source"]))


def test_a_state_dict_is_a_snapshot():
    loss = dqn(small().bfloat16())
    updater = SoftUpdate(loss, tau=0.1)
    run(loss, updater, [0])
    saved = updater.state_dict()
    expected = deepcopy(saved)
    run(loss, updater, [1])
    assert_equal(saved, expected)


@copiers
def test_a_copy_moves_the_copied_loss_alone(copy):
    loss = dqn()
    updater = SoftUpdate(loss, tau=0.1)
    updater.step()
    before = state(loss)
    copied_loss, copied_updater = copy((loss, updater))
    assert_follows(copied_updater, *sides(copied_loss))
    assert_equal(state(loss), before)


@copiers
@pytest.mark.parametrize(("rule", "options"), RULES)
def test_a_copy_goes_on_exactly(copy, rule, options):
    original = rule(**modules(small().bfloat16()), **options)
    run(original.source, original, range(3))
    copied = copy(original)
    for updater in (original, copied):
        run(updater.source, updater, range(3, 9))
    assert_equal(state(copied.target), state(original.target))
    assert_equal(copied.state_dict(), original.state_dict())
