"""Where TorchRL is right, rlnb gives the same bits, and can stand in its place."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchrl import objectives
from torchrl.modules import QValueActor
from torchrl.modules.models.tdmpc2 import TdMpc2QEnsemble
from torchrl.trainers.trainers import TargetNetUpdaterHook

import rlnb.losses
import rlnb.targets
from rlnb.targets import HardUpdate, SoftUpdate
from tests.losses import builders as shared
from tests.targets.builders import (
    LOSSES,
    assert_equal,
    assert_follows,
    dqn,
    modules,
    seeded,
    sides,
    state,
    train,
)

RULES = [("SoftUpdate", {"tau": 0.1}), ("HardUpdate", {"value_network_update_interval": 2})]


def history(library, rule, options, make_loss, steps=3):
    loss = seeded(make_loss)
    train(loss, seed=100)
    updater = getattr(library, rule)(loss, **options)
    states = [state(loss)]
    for step in range(steps):
        train(loss, seed=step)
        updater.step()
        states.append(state(loss))
    return states


def test_a_soft_update_by_hand():
    pair = modules(nn.Linear(1, 1, bias=False))
    updater = SoftUpdate(**pair, tau=0.25)
    pair["source"].weight.data.fill_(8)
    pair["target"].weight.data.fill_(0)
    seen = []
    for _ in range(3):
        updater.step()
        seen.append(pair["target"].weight.item())
    assert seen == [2, 3.5, 4.625]


def test_a_hard_update_by_hand():
    pair = modules(nn.Linear(1, 1, bias=False))
    pair["source"].weight.data.fill_(0)
    updater = HardUpdate(**pair, value_network_update_interval=3)
    seen = []
    for _ in range(7):
        pair["source"].weight.data.add_(1)
        updater.step()
        seen.append(pair["target"].weight.item())
    assert seen == [0, 0, 3, 3, 3, 6, 6]


@pytest.mark.parametrize(("rule", "options"), RULES)
@pytest.mark.parametrize("name", LOSSES)
def test_every_loss_with_targets(name, rule, options):
    ours = history(rlnb.targets, rule, options, LOSSES[name])
    assert_equal(ours, history(objectives, rule, options, LOSSES[name]))
    targets = [key for key in ours[0] if key.startswith("target_") and "weight" in key]
    assert targets
    assert not any(torch.equal(ours[0][key], ours[-1][key]) for key in targets)


@pytest.mark.filterwarnings("ignore:.*eps")
@given(
    st.one_of(
        st.tuples(st.just("SoftUpdate"), st.sampled_from(["tau", "eps"]), st.floats(0, 1)),
        st.tuples(
            st.just("HardUpdate"), st.just("value_network_update_interval"), st.integers(1, 5)
        ),
    ),
    st.lists(st.sampled_from([torch.float32, torch.float64]), min_size=1, max_size=4),
)
def test_any_rate_on_any_mix_of_dtypes(rule, dtypes):
    def make():
        return dqn(nn.Sequential(*(nn.Linear(2, 2, dtype=dtype) for dtype in dtypes)))

    name, option, value = rule
    assert_equal(
        history(rlnb.targets, name, {option: value}, make, steps=5),
        history(objectives, name, {option: value}, make, steps=5),
    )


@pytest.mark.parametrize("name", [name for name in shared.ALL if name != "CrossQLoss"])
def test_training_with_rlnb_losses(name):
    ours, theirs = shared.build(rlnb.losses, name), shared.build(objectives, name)
    shared.assert_train_alike(ours, theirs, shared.make_batch(name), updater=SoftUpdate)


def test_an_updater_built_before_the_conversion_keeps_working():
    loss = dqn()
    updater = SoftUpdate(loss, tau=0.1)
    assert_follows(updater, *sides(rlnb.losses.non_functional(loss)))


def test_dreamer_v3_whose_targets_are_in_a_part():
    value_loss = LOSSES["DreamerV3Value"]()
    loss = objectives.DreamerV3Loss(
        nn.Identity(), nn.Identity(), value_loss, replay_value_loss_weight=0
    )
    updater = SoftUpdate(loss, tau=0.1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        target = value_loss.target_value_model_params
    assert_follows(updater, value_loss.value_model_params, target)


def test_td_mpc2_whose_targets_are_in_its_ensemble():
    def make():
        critics = [nn.Linear(3, 5) for _ in range(2)]
        ensemble = TdMpc2QEnsemble(critics, num_bins=5, vmin=-1, vmax=1)
        keys = nn.Identity()
        keys.in_keys, keys.out_keys = list("ab"), list("cdefg")
        world = SimpleNamespace(encoder=keys, dynamics=keys, reward_head=keys)
        return objectives.TdMpc2Loss(world, keys, ensemble)

    ours, theirs = seeded(make), seeded(make)
    updater = SoftUpdate(ours, eps=0.75)
    train(ours), train(theirs)
    updater.step()
    theirs.q_ensemble.soft_update_target(0.25)
    assert_equal(state(ours), state(theirs))


@pytest.mark.parametrize(("rule", "options"), RULES)
def test_accepted_where_torchrl_updaters_are(rule, options):
    loss = dqn()
    updater = getattr(rlnb.targets, rule)(loss, **options)
    assert isinstance(updater, getattr(objectives, rule))
    assert updater.loss_module is loss
    hook = TargetNetUpdaterHook(updater)
    train(loss)
    hook(), hook()
    reference = seeded(dqn)
    theirs = getattr(objectives, rule)(reference, **options)
    train(reference)
    theirs.step(), theirs.step()
    assert_equal(state(loss), state(reference))


def test_the_loss_stops_asking_for_an_updater():
    loss, batch = dqn(), shared.make_batch("DQNLoss")
    with pytest.warns(UserWarning, match="target"):
        loss(batch.clone())
    SoftUpdate(loss, tau=0.1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loss(batch.clone())


def test_an_update_between_forward_and_backward_is_unseen_by_autograd():
    pair = modules()
    updater = SoftUpdate(**pair, tau=0.1)
    output = pair["target"](torch.ones(3)).sum()
    updater.step()
    output.backward()
    assert all(p.is_leaf and p.grad is not None for p in pair["target"].parameters())


@pytest.mark.parametrize(("attribute", "value"), [("tau", 0.25), ("eps", 0.75)])
def test_the_rate_can_be_scheduled(attribute, value):
    pair = modules()
    updater = SoftUpdate(**pair, tau=0.1)
    setattr(updater, attribute, value)
    assert repr(updater) == "SoftUpdate(tau=0.25)"
    assert_follows(updater, **pair)


@pytest.mark.parametrize("sync", [True, False])
def test_on_an_untried_torchrl_its_own_updater_runs(sync, monkeypatch):
    monkeypatch.setattr("rlnb.versions._UNTRIED", "torchrl 9")
    actor = QValueActor(torch.nn.Linear(2, 2), in_keys=["observation"], action_space="one_hot")
    loss = objectives.DQNLoss(actor, action_space="one_hot")
    next(loss.parameters()).data.add_(1)
    updater = rlnb.SoftUpdate(loss, tau=0.5, sync=sync)
    assert type(updater) is objectives.SoftUpdate
    assert (loss.target_value_network_params == loss.value_network_params).all() == sync
