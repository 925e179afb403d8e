"""Bad input is refused with its cause and cure, before anything is changed."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from rlnb.targets import HardUpdate, SoftUpdate
from tests.targets.builders import assert_equal, assert_follows, dqn, modules, small, state, train


@pytest.mark.parametrize(
    ("rule", "options", "error", "message"),
    [
        (SoftUpdate, {}, RuntimeError, "such as tau=0.005"),
        (SoftUpdate, {"tau": 0.1, "eps": 0.9}, ValueError, "not both"),
        (SoftUpdate, {"tau": 1.5}, ValueError, "tau must be between 0 and 1, not 1.5"),
        (SoftUpdate, {"eps": -0.1}, ValueError, "eps must be between"),
        (SoftUpdate, {"tau": float("nan")}, ValueError, "not nan"),
        (SoftUpdate, {"tau": "0.1"}, TypeError, "tau must be a number, not str"),
        (SoftUpdate, {"tau": 0.1, "source": small()}, TypeError, "not both"),
        (HardUpdate, {"value_network_update_interval": 0}, ValueError, "at least 1"),
        (HardUpdate, {"value_network_update_interval": None}, TypeError, "must be a number"),
    ],
)
def test_bad_options(rule, options, error, message):
    loss = dqn()
    train(loss)
    before = state(loss)
    with pytest.raises(error, match=message):
        rule(loss, **options)
    assert_equal(state(loss), before)


def tied():
    network = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    network[1].weight = network[0].weight
    return network


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), r"'1.weight' has shape \[2, 2\]"),
        (nn.Sequential(nn.Linear(2, 2)), "source has '1.weight' but the target does not"),
        (nn.Sequential(*(nn.Linear(2, 2) for _ in range(3))), "target has '2.weight'"),
        (tied(), "'0.weight' and '1.weight' are one tensor in the target"),
    ],
)
def test_unlike_modules(target, message):
    before = state(target)
    with pytest.raises(ValueError, match=message):
        HardUpdate(source=nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), target=target)
    assert_equal(state(target), before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "got NoneType"),
        ({"loss_module": small()}, "source=net, target=target_net; got Sequential"),
        ({"source": small()}, "target is NoneType"),
        ({"source": small().parameters(), "target": small()}, "source is generator"),
    ],
)
def test_wrong_types(arguments, message):
    with pytest.raises(TypeError, match=message):
        HardUpdate(**arguments)


def test_nothing_to_update():
    with pytest.raises(RuntimeError, match=r"No target tensor is distinct.*delay_value"):
        SoftUpdate(dqn(delay_value=False), tau=0.1)
    network = small()
    with pytest.raises(RuntimeError, match=r"No target tensor is distinct.*deepcopy"):
        SoftUpdate(source=network, target=network, tau=0.1)


def test_lazy_modules():
    with pytest.raises(ValueError, match="'weight' belongs to a lazy layer"):
        HardUpdate(**modules(nn.LazyLinear(2)))


@pytest.mark.filterwarnings("ignore:No target network updater")
def test_a_target_that_the_loss_would_train():
    loss = dqn()
    next(loss.target_value_network_params.buffers()).requires_grad_()
    with pytest.raises(RuntimeError, match="requires a gradient") as caught:
        HardUpdate(loss)
    exec(str(caught.value).partition("Call ")[2].removesuffix("."), {"loss": loss})
    assert HardUpdate(loss).initialized


def test_a_small_eps_is_probably_meant_as_tau():
    with pytest.warns(UserWarning, match="Did you mean tau=0.005"):
        SoftUpdate(dqn(), eps=0.005)


def test_a_step_that_fails_changes_nothing_and_can_be_tried_again():
    pair = modules()
    updater = SoftUpdate(**pair, tau=0.1)
    train(pair["source"])
    pair["source"].append(nn.Linear(2, 2))
    before = state(pair["target"])
    with pytest.raises(ValueError, match=r"'3\.weight'"):
        updater.step()
    assert_equal(state(pair["target"]), before)
    pair["target"].append(deepcopy(pair["source"][-1]))
    assert_follows(updater, **pair)


@pytest.mark.parametrize(
    ("saved", "error", "message"),
    [
        ("updater.pt", TypeError, "not str"),
        (small().state_dict(), ValueError, "'0.bias' is no part of an updater's state"),
        ({"float32_targets": {"0.bias": torch.zeros(9)}}, ValueError, r"'0.bias' of shape \[9\]"),
    ],
)
def test_a_wrong_state_dict(saved, error, message):
    updater = SoftUpdate(**modules(small().bfloat16()), tau=0.1)
    updater.step()
    before = updater.state_dict()
    with pytest.raises(error, match=message):
        updater.load_state_dict(saved)
    assert_equal(updater.state_dict(), before)


def test_a_rule_written_for_torchrl_is_not_silently_ignored():
    with pytest.raises(TypeError, match="Override step"):

        class Custom(SoftUpdate):
            def _step(self, source, target):
                pass
