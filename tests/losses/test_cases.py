"""Inputs that TorchRL refuses or gets wrong. tests/losses/recurrent has those about sequences."""

import copy
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torchrl import objectives
from torchrl.modules import GRUModule, LSTMModule
from torchrl.objectives import utils

import rlnb
from tests.losses.builders import (
    ALL,
    FAST,
    Custom,
    Fused,
    assert_agree,
    assert_close,
    assert_train_alike,
    build,
    evaluate,
    make_batch,
    mlp,
    pair,
    q_critic,
    share_a_trunk,
    tensors_of,
)

BY_ACTOR_KEYS = ["TD3Loss", "TD3BCLoss", "REDQLoss", "CQLLoss", "IQLLoss"]


def looping_torchrl(name, *bodies, **options):
    """TorchRL's loss with its own loop in place of vmap, even where it has no switch for that."""
    with mock.patch.object(utils, "vmap", utils._pseudo_vmap):
        return build(objectives, name, *bodies, **options)


@pytest.mark.parametrize("name", ["DiscreteIQLLoss", "FQLLoss", "TransitiveQLoss"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_fused_rnn_in_a_loss_without_a_switch(name, kind):
    body, batch = partial(Fused, kind=kind), make_batch(name)
    loss = build(objectives, name, body)
    with pytest.raises(RuntimeError, match="Batching rule not implemented"):
        loss(batch.clone())
    loss = rlnb.non_functional(build(objectives, name, body))
    assert_train_alike(loss, looping_torchrl(name, body), batch)


@pytest.mark.parametrize("kind", [LSTMModule, GRUModule])
@pytest.mark.parametrize("name", ["DiscreteIQLLoss", "FQLLoss"])
def test_recurrent_modules_in_a_loss_without_a_switch(name, kind):
    batch = make_batch(name, (2, 4), states=True)
    assert_agree(build(rlnb, name, kind), looping_torchrl(name, kind), batch)


@pytest.mark.parametrize("kind", [LSTMModule, GRUModule])
def test_transitive_q_starts_each_record_from_a_zero_state(kind):
    """Its records are no sequence, so their order does not matter to the critics."""
    loss, batch = build(rlnb, "TransitiveQLoss", kind), make_batch("TransitiveQLoss")
    forward, backward = (evaluate(loss, rows) for rows in (batch, batch.flip(0)))
    assert_close(forward["loss_qvalue"], backward["loss_qvalue"])


@pytest.mark.parametrize("name", BY_ACTOR_KEYS)
@pytest.mark.parametrize("kind", [LSTMModule, GRUModule])
def test_a_recurrent_critic_with_a_feed_forward_actor(name, kind):
    """TorchRL gets it right once the actor claims to read the critic's keys."""
    options = {"num_random": 1} if name == "CQLLoss" else {}
    batch = make_batch(name, (2, 4), states=True)
    theirs = looping_torchrl(name, kind, **options)
    with pytest.raises(KeyError):
        theirs(batch.clone())
    theirs = looping_torchrl(name, kind, **options)
    critic_keys = [key for key in theirs.qvalue_network.in_keys if key != "action"]
    theirs.actor_network.in_keys = critic_keys
    ours = build(rlnb, name, kind, **options)
    assert_train_alike(ours, theirs, batch)
    assert ours.actor_network.in_keys == ["observation"]


class Spy(nn.Module):
    """A head that records the features that an RNN gives it."""

    def __init__(self, head, seen):
        super().__init__()
        self.head, self.seen = head, seen

    def forward(self, features, *others):
        self.seen.append(features.detach())
        return self.head(features, *others)


@pytest.mark.parametrize("shape", [(6,), (2, 6)])
@pytest.mark.parametrize("max_q_backup", [False, True])
def test_cql_shows_a_recurrent_critic_real_sequences(shape, max_q_backup):
    seen = []

    def edit(networks):
        networks[1][1].module = Spy(networks[1][1].module, seen)

    options = {"num_random": 10, "max_q_backup": max_q_backup}
    loss = build(rlnb, "CQLLoss", GRUModule, GRUModule, edit=edit, **options)
    batch = make_batch("CQLLoss", shape)
    loss.q_loss(batch)
    *on_next, first, second = seen
    seen.clear()
    loss.cql_loss(batch)
    # The RNN reads no action, so each of 3 × 10 sets of actions meets the same two histories.
    assert_close(seen, [first, second] * 30)
    assert_close(on_next, on_next[:2] * (10 if max_q_backup else 1))
    assert first.shape[:-1] == on_next[0].shape[:-1] == shape


def pickled(loss):
    return pickle.loads(pickle.dumps(loss))


class Subclass(objectives.SACLoss):
    pass


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
class TestCopies:
    @staticmethod
    def check(loss, duplicate, batch):
        expected = evaluate(loss, batch)
        twin = duplicate(loss)
        assert type(twin) is type(loss)
        assert_close(evaluate(twin, batch), expected)
        untouched = duplicate(loss)
        for tensor in loss.parameters():
            tensor.data.zero_()
        for network in loss.networks().values():
            network.register_forward_pre_hook(lambda *_: pytest.fail("the original was called"))
        assert_close(evaluate(twin, batch), expected)
        return twin, untouched

    @pytest.mark.parametrize("name", ALL)
    @pytest.mark.parametrize("body", [mlp, Custom])
    def test_a_copy_is_independent_and_trains(self, duplicate, name, body):
        loss = rlnb.non_functional(build(objectives, name, body))
        twin, _ = self.check(loss, duplicate, make_batch(name))
        assert_train_alike(twin, build(objectives, name, body), make_batch(name))

    @pytest.mark.parametrize("name", [*FAST, "CQLLoss"])
    @pytest.mark.parametrize("body", [LSTMModule, Fused])
    def test_a_recurrent_loss(self, duplicate, name, body):
        self.check(build(rlnb, name, body, body), duplicate, make_batch(name, (2, 4)))

    def test_a_compiled_loss(self, duplicate):
        loss = build(rlnb, "DQNLoss")
        expected = evaluate(loss, make_batch("DQNLoss"))
        loss.compile(backend="eager")
        assert_close(evaluate(duplicate(loss), make_batch("DQNLoss")), expected)

    def test_the_functional_form(self, duplicate):
        loss = build(rlnb, "SACLoss", functional=True)
        twin, _ = self.check(loss, duplicate, make_batch("SACLoss"))
        assert twin.functional

    def test_a_converted_subclass(self, duplicate):
        loss = rlnb.non_functional(build(mock.Mock(SACLoss=Subclass), "SACLoss"))
        twin, _ = self.check(loss, duplicate, make_batch("SACLoss"))
        assert isinstance(twin, Subclass) and not twin.functional

    @pytest.mark.parametrize("name", ["SACLoss", "DQNLoss"])
    def test_the_copys_policy_has_the_weights_that_the_copy_trains(self, duplicate, name):
        twin = duplicate(build(rlnb, name))
        policy = twin.value_network if name == "DQNLoss" else twin.actor_network
        assert {*map(id, policy.parameters())} <= {*map(id, twin.parameters())}

    @pytest.mark.parametrize("separate_losses", [False, True])
    def test_a_shared_trunk_stays_shared(self, duplicate, separate_losses):
        ours, theirs = pair("SACLoss", edit=share_a_trunk, separate_losses=separate_losses)
        assert_train_alike(duplicate(ours), theirs, make_batch("SACLoss"), steps=3)

    def test_with_its_optimizer_and_updater(self, duplicate):
        loss = build(rlnb, "SACLoss")
        run = loss, torch.optim.Adam(loss.parameters()), rlnb.SoftUpdate(loss, tau=0.1)

        def go_on(loss, optimizer, updater):
            for seed in range(2):
                evaluate(loss, make_batch("SACLoss"), seed)
                optimizer.step()
                updater.step()
            return tensors_of(loss)

        go_on(*run)
        twin = duplicate(run)
        torch.testing.assert_close(go_on(*twin), go_on(*run), atol=0, rtol=0)


def test_a_cast_keeps_the_critics_on_the_trunk_that_the_actor_trains():
    ours, theirs = pair("SACLoss", edit=share_a_trunk, separate_losses=True)
    assert_train_alike(ours.double().float(), theirs, make_batch("SACLoss"), steps=3)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("converted", [False, True])
def test_eval_reaches_every_network(name, converted):
    body = partial(mlp, dropout=0.5)
    loss = build(objectives if converted else rlnb, name, body, body)
    loss = rlnb.non_functional(loss).eval()
    hidden = [value for value in vars(loss).values() if isinstance(value, nn.Module)]
    parts = [part for network in hidden for part in network.modules()]
    result = evaluate(loss, make_batch(name))
    assert not any(part.training for part in parts)
    loss.train()
    assert all(part.training for part in parts)
    assert not torch.equal(evaluate(loss, make_batch(name))["draw"], result["draw"])
    for part in parts:
        if isinstance(part, nn.Dropout):
            part.p = 0.0
    assert_close(evaluate(loss, make_batch(name)), result)


@pytest.mark.parametrize("name", ALL)
def test_a_frozen_critic_layer_keeps_its_values_and_stays_frozen(name):
    critic, frozen = {"DQNLoss": 0, "FQLLoss": 2}.get(name, 1), []

    def edit(networks):
        layer = next(part for part in networks[critic].modules() if type(part) is nn.Linear)
        frozen.append(layer.requires_grad_(False).weight.clone())

    loss = build(rlnb, name, edit=edit)
    network = "value_network_params" if name == "DQNLoss" else "qvalue_network_params"
    updater = rlnb.SoftUpdate(loss, tau=0.5) if name != "CrossQLoss" else mock.Mock()
    evaluate(loss, make_batch(name))
    torch.optim.SGD(loss.parameters(), lr=1.0).step()
    updater.step()
    for params in (getattr(loss, network), getattr(loss, f"target_{network}")):
        weight = next(value for key, value in params.items(True, True) if key[-1] == "weight")
        assert not weight.requires_grad
        assert torch.equal(weight, frozen[0].expand_as(weight))
    assert any(parameter.grad is not None for parameter in getattr(loss, network).parameters())


@pytest.mark.parametrize("shared", [False, True])
def test_a_frozen_layer_in_a_list_of_critics(shared):
    critics = [q_critic(), q_critic()]
    if shared:
        critics[1].module[0] = critics[0].module[0]
    expected = torch.stack([critic.module[0].requires_grad_(False).weight for critic in critics])
    loss = rlnb.SACLoss(build(rlnb, "SACLoss").actor_network, critics)
    for params in (loss.qvalue_network_params, loss._modules["target_qvalue_network_params"]):
        weight = params["module", "0", "weight"]
        assert torch.equal(weight, expected) and not weight.requires_grad


def test_a_layer_frozen_in_some_critics_only_is_refused():
    critics = [q_critic(), q_critic()]
    critics[0].module[0].requires_grad_(False)
    with pytest.raises(ValueError, match=r"module\.0\.weight is frozen in some critics"):
        rlnb.SACLoss(build(rlnb, "SACLoss").actor_network, critics)
