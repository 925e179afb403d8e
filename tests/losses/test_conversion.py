"""Every loss, converted or built by rlnb, against TorchRL's."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torchrl import objectives
from torchrl.modules import GRUModule, LSTMModule

import rlnb
from tests.losses.builders import (
    ALL,
    FAST,
    Custom,
    Fused,
    Stepped,
    assert_agree,
    assert_close,
    assert_train_alike,
    build,
    counting,
    evaluate,
    is_fast,
    make_batch,
    mlp,
    pair,
    tensors_of,
)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("critic", [mlp, Custom])
def test_every_loss_trains_as_torchrl_does(name, critic):
    assert_train_alike(build(rlnb, name, critic), build(objectives, name, critic), make_batch(name))


@pytest.mark.parametrize(("name", "kind"), list(zip(ALL, [nn.LSTM, nn.GRU] * 7, strict=False)))
def test_a_fused_rnn_critic_equals_the_same_function_under_vmap(name, kind):
    ours = rlnb.non_functional(build(objectives, name, partial(Fused, kind=kind)))
    theirs = build(objectives, name, partial(Stepped, kind=kind))
    assert_train_alike(ours, theirs, make_batch(name))


@pytest.mark.parametrize("name", ["SACLoss", "DiscreteSACLoss", "TQCLoss", "CrossQLoss"])
@pytest.mark.parametrize("kind", [LSTMModule, GRUModule])
def test_recurrent_modules_with_stored_states_equal_torchrls_loop(name, kind):
    theirs = build(objectives, name, kind, kind, deactivate_vmap=True)
    batch = make_batch(name, (2, 4), states=True)
    ours = build(rlnb, name, kind, kind)
    assert_close(evaluate(ours, batch), evaluate(theirs, batch))


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("states", [False, True])
def test_every_loss_takes_a_gru_critic_with_a_feed_forward_actor(name, states):
    loss = build(rlnb, name, GRUModule)
    result = evaluate(loss, make_batch(name, (2, 6), states=states))
    gradients = [value for key, value in result.items() if "gru.weight_ih" in key]
    assert gradients
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)


@pytest.mark.parametrize("name", ALL)
def test_an_optimizer_and_an_updater_built_before_the_conversion_keep_working(name):
    runs = []
    for convert in (rlnb.non_functional, lambda loss: loss):
        loss = build(objectives, name)
        optimizer = torch.optim.SGD(loss.parameters(), lr=0.05, momentum=0.9)
        updater = objectives.SoftUpdate(loss, tau=0.1) if name != "CrossQLoss" else mock.Mock()
        for step in range(3):
            evaluate(convert(loss) if step else loss, make_batch(name), step)
            optimizer.step()
            updater.step()
        runs.append(tensors_of(loss))
    assert_close(*runs)


@pytest.mark.parametrize("name", ALL)
def test_the_conversion_gives_rlnbs_class_and_can_be_repeated(name):
    loss = build(objectives, name)
    parameters = [*map(id, loss.parameters())]
    assert rlnb.non_functional(rlnb.non_functional(loss)) is loss
    assert type(loss) is getattr(rlnb, name) and isinstance(loss, getattr(objectives, name))
    assert loss.functional is False and [*map(id, loss.parameters())] == parameters
    assert rlnb.non_functional(build(rlnb, name, functional=True)).functional is False


@pytest.mark.parametrize("name", FAST)
def test_a_converted_loss_takes_the_fast_path(name):
    assert is_fast(rlnb.non_functional(build(objectives, name)), make_batch(name))


@pytest.mark.parametrize("name", ALL)
def test_the_functional_form_is_torchrls(name):
    loss = build(rlnb, name, Custom, functional=True)
    with counting(torch._functorch.vmap, "_flat_vmap") as maps:
        loss(make_batch(name))
    assert maps or name == "DQNLoss"
    assert_agree(loss, build(objectives, name, Custom), make_batch(name))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CQLLoss", {"with_lagrange": True, "lagrange_thresh": 1.0}),
        ("CQLLoss", {"max_q_backup": True, "deterministic_backup": True}),
        ("IQLLoss", {"num_qvalue_nets": 1}),
        ("IQLLoss", {"reduction": "sum", "separate_losses": True}),
        ("REDQLoss", {"num_qvalue_nets": 10, "sub_sample_len": 3, "delay_qvalue": False}),
        ("TQCLoss", {"skip_done_states": True}),
        ("TD3BCLoss", {"num_qvalue_nets": 3, "reduction": "none"}),
        ("CrossQLoss", {"num_qvalue_nets": 3}),
    ],
    ids=str,
)
@pytest.mark.parametrize("critic", [mlp, Custom])
def test_options_of_the_other_losses(name, options, critic):
    assert_train_alike(*pair(name, critic, **options), make_batch(name, (2, 3)))


def test_tqc_when_every_step_is_done():
    batch = make_batch("TQCLoss")
    batch["next", "terminated"][:] = True
    assert_agree(*pair("TQCLoss", skip_done_states=True), batch)


def test_stateful_networks_can_be_taken_out_and_put_back():
    loss = build(rlnb, "DQNLoss")
    network = loss.get_stateful_net("value_network", copy=True)
    assert network is not loss.value_network and not loss.functional
    other = copy.deepcopy(network)
    for parameter in other.parameters():
        parameter.data.fill_(7)
    loss.from_stateful_net("value_network", other)
    assert all((parameter == 7).all() for parameter in loss.parameters())


@pytest.mark.parametrize(
    ("value", "named"),
    [(nn.Linear(1, 1), "a Linear"), (objectives.SACLoss, "the class SACLoss"), (None, "NoneType")],
)
def test_only_a_loss_or_an_estimator_can_be_converted(value, named):
    with pytest.raises(TypeError, match=named):
        rlnb.non_functional(value)


class TwoForms(objectives.LossModule):
    """A user's own loss."""

    @rlnb.make_non_functional("_forward_non_functional")
    def forward(self, batch, scale=1):
        """The docstring."""
        return "vmap", scale

    def _forward_non_functional(self, batch, scale=1):
        return ("regular", scale) if scale > 0 else NotImplemented


def test_the_decorator_follows_functional_and_passes_the_arguments():
    loss, batch = TwoForms(), make_batch("SACLoss")
    assert loss(batch, 2) == ("vmap", 2)
    rlnb.non_functional(loss)
    assert loss(batch, scale=3) == ("regular", 3)
    assert loss(batch, -1) == ("vmap", -1)
    loss.functional = True
    assert loss(batch) == ("vmap", 1)
    assert TwoForms.forward.__doc__ == "The docstring."


def test_the_decorator_needs_the_name_of_a_method():
    with pytest.raises(TypeError, match="name of a method, not a function"):
        rlnb.make_non_functional(lambda self: None)
