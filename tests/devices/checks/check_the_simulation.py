"""The simulated device refuses and counts what a GPU would, or the other checks prove nothing."""

import copy

import pytest
import torch
from torch import nn

from tests.devices.simulated import events, unobserved, without_float64


def test_its_tensors_are_plain_and_compute_as_the_cpus(device):
    network, x = nn.Sequential(nn.Conv1d(2, 3, 2), nn.ReLU(), nn.Linear(4, 1)), torch.randn(6, 2, 5)
    moved = copy.deepcopy(copy.deepcopy(network).to(device))
    for module, batch in [(network, x), (moved, x.to(device))]:
        nn.functional.mse_loss(module(batch), batch[:, :1, :1].expand(6, 3, 1)).backward()
        torch.optim.Adam(module.parameters(), fused=True).step()
    for expected, actual in zip(network.parameters(), moved.parameters(), strict=True):
        assert type(actual.grad) is torch.Tensor and actual.grad.device == device
        torch.testing.assert_close(actual.cpu(), expected)


def test_it_refuses_to_mix_with_the_cpu(device):
    x = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(3, device=device, generator=torch.Generator())
    with pytest.raises(TypeError):
        x.numpy()
    assert (x[torch.tensor([0])] + torch.tensor(1.0)).tolist() == [2]


def test_it_can_go_without_float64(device):
    with without_float64(), pytest.raises(TypeError, match="float64"):
        torch.ones(1, device=device).double()


def test_it_counts_waits_and_copies(device):
    with events() as seen:
        x = torch.ones(3).to(device)
        x.sum().item(), x.cpu(), x[x > 0], torch.accelerator.synchronize()
    assert dict(seen) == {"to device": 1, "to host": 1, "wait": 2, "synchronize": 1}


def test_it_has_its_own_random_numbers(device):
    on_the_cpu = torch.get_rng_state()
    with torch.random.fork_rng(device_type=device.type):
        first = torch.rand(4, device=device)
    assert torch.equal(torch.rand(4, device=device), first)
    assert not torch.equal(torch.rand(4, device=device), first)
    assert torch.equal(torch.get_rng_state(), on_the_cpu)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_its_rnns_want_flat_weights(device, kind):
    rnn, x = kind(2, 3).to(device), torch.ones(4, 1, 2, device=device)
    with events() as seen:
        rnn(x)[0].sum().backward()
    assert not seen["rnn weight copy"]
    rnn.weight_hh_l0.data = rnn.weight_hh_l0.data.clone()
    with pytest.warns(UserWarning, match="contiguous"):
        rnn(x)
    rnn.flatten_parameters()
    with unobserved(), events() as seen:
        rnn.eval()(x)[0].sum().backward()
    assert seen["rnn backward outside training mode"]
