"""The losses on a second device: TorchRL's numbers, no more waits, and cuDNN's rules."""

import sys
import warnings

import pytest
import torch
from torchrl import objectives
from torchrl.modules import GRUModule, LSTMModule

import rlnb
from tests.devices import simulated
from tests.devices.simulated import events
from tests.losses.builders import ALL, assert_close, build, evaluate, make_batch, pair

FAST = ["SACLoss", "DiscreteSACLoss", "TD3Loss", "DQNLoss"]


def transfers(loss, batch):
    with events() as seen:
        evaluate(loss, batch)
    return seen["wait"] + seen["to host"] + seen["to device"], seen


@pytest.mark.parametrize("name", ALL)
def test_a_loss_agrees_with_torchrl_and_waits_no_more(device, name):
    ours, theirs = (loss.to(device) for loss in pair(name))
    batch = make_batch(name).to(device)
    assert_close(evaluate(ours, batch), evaluate(theirs, batch))
    (our_count, our_places), (their_count, _) = transfers(ours, batch), transfers(theirs, batch)
    assert our_count <= their_count, our_places


def recurrent_batch(name, ragged):
    batch = make_batch(name, (2, 6))
    batch["is_init"][0, 2] = ragged
    return batch


@pytest.mark.parametrize("cell", [LSTMModule, GRUModule])
@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.filterwarnings("ignore:RNN module weights")
def test_a_recurrent_loss_agrees_with_itself_on_the_cpu(device, cell, ragged):
    name = "DiscreteSACLoss"  # It draws nothing, so the two devices can agree.
    batch = recurrent_batch(name, ragged)
    expected = evaluate(build(rlnb, name, cell, cell), batch)
    actual = evaluate(build(rlnb, name, cell, cell).to(device), batch.to(device))
    assert_close({key: value.cpu() for key, value in actual.items()}, expected)


@pytest.mark.parametrize("name", [*FAST, "CQLLoss"])
@pytest.mark.parametrize("cell", [LSTMModule, GRUModule])
def test_cudnn_has_nothing_to_warn_of(device, name, cell):
    loss, batch = build(rlnb, name, cell, cell).to(device), recurrent_batch(name, True).to(device)
    updater = rlnb.SoftUpdate(loss, tau=0.1)
    with events() as seen:
        for _ in range(2):
            evaluate(loss, batch)
            updater.step()
    assert not seen["rnn weight copy"], [key for key in seen.places if "rnn" in key[0]]


def test_updating_targets_beside_a_stock_recurrent_loss(device):
    """TorchRL's loss swaps weights, and cuDNN then moves them, in every call."""
    batch, states, work = recurrent_batch("DQNLoss", False).to(device), [], []
    for library in (objectives, rlnb):
        loss = build(objectives, "DQNLoss", LSTMModule).to(device)
        updater = library.SoftUpdate(loss, tau=0.1)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in range(4):
                evaluate(loss, batch)
                updater.step()
            evaluate(loss, batch)
        work.append(python_calls(updater.step))
        states.append(loss.target_value_network_params.to_dict())
    torch.testing.assert_close(*states)
    assert work[1] <= work[0]


def python_calls(function):
    """Those of the simulation itself are left out."""
    calls, inside = 0, 0

    def count(frame, event, _):
        nonlocal calls, inside
        if frame.f_code is simulated._run.__code__:
            inside += {"call": 1, "return": -1}.get(event, 0)
        calls += event == "call" and not inside

    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls
