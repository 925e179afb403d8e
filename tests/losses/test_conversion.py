"""Every loss, converted or built by rlnb, against TorchRL's."""

from functools import partial

import pytest
from torch import nn
from torchrl import objectives
from torchrl.modules import GRUModule, LSTMModule

import rlnb
from tests.losses.builders import (
    ALL,
    Custom,
    Fused,
    Stepped,
    assert_close,
    assert_train_alike,
    build,
    evaluate,
    make_batch,
    mlp,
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
