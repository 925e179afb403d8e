"""A captured update on a second device, whose backward pass runs on another thread."""

import pytest
import torch
from torchrl import objectives

import rlnb
from tests.devices.simulated import events
from tests.losses.builders import build, make_batch, tensors_of, total


def make_update(library, name, device, fused):
    loss = build(library, name).to(device)
    optimizer = torch.optim.Adam(loss.parameters(), fused=fused)
    updater = rlnb.SoftUpdate(loss, tau=0.1)

    def update(batch):
        terms = loss(batch)
        optimizer.zero_grad()
        total(terms).backward()
        torch.nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
        optimizer.step()
        updater.step()
        return terms.detach()

    return loss, update


@pytest.mark.parametrize(
    ("library", "name", "fused"),
    [
        (objectives, "DQNLoss", False),
        (objectives, "DiscreteSACLoss", True),
        (rlnb, "SACLoss", False),
        (rlnb, "TD3Loss", True),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_replay_is_the_eager_run_and_waits_no_more(device, library, name, fused):
    batches = [make_batch(name, (2, 6), seed=seed).to(device) for seed in range(6)]
    outcomes, waits = [], []
    for wrap in (lambda update: update, rlnb.capture):
        loss, update = make_update(library, name, device, fused)
        update = wrap(update)
        for batch in batches:
            with events() as seen:
                terms = update(batch.clone())
        outcomes.append([tensors_of(loss), terms.to_dict(), torch.sim.get_rng_state()])
        waits.append(seen["wait"] + seen["to host"])
    torch.testing.assert_close(*outcomes, atol=0, rtol=0)
    assert update.counts["replayed"] > 0, rlnb.explain(update)
    assert waits[1] <= waits[0], seen


def test_a_replay_that_is_undone_gives_back_the_devices_random_numbers(device):
    def noisy(x):
        noise = torch.rand_like(x)
        return noise + 1 if x.sum() > 0 else noise

    inputs = [torch.full((3,), sign, device=device) for sign in (1.0, 1.0, 1.0, 1.0, -1.0, 1.0)]
    results = []
    for function in (noisy, rlnb.capture(noisy)):
        torch.manual_seed(0)
        results.append([function(x) for x in inputs])
    torch.testing.assert_close(*results, atol=0, rtol=0)
    assert function.counts["replayed"] > 0


def test_a_move_to_the_device_is_followed(device):
    layer = torch.nn.Linear(2, 2)
    forward, x = rlnb.capture(lambda x: layer(x).detach()), torch.ones(2)
    expected = [forward(x) for _ in range(4)][-1]
    layer.to(device)
    for _ in range(4):
        result = forward(x.to(device))
        assert result.device == device and torch.equal(result.cpu(), expected)


def test_what_the_backward_pass_reads_is_guarded(device):
    gains = [1.0]

    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, gradient: gradient * gains[0])

    weight = torch.ones(2, device=device, requires_grad=True)
    gradient = rlnb.capture(lambda: torch.autograd.grad(Scale.apply(weight).sum(), weight)[0])
    for gains[0] in (1.0, 1.0, 1.0, 5.0, 5.0):
        assert gradient().cpu().tolist() == gains * 2
    assert gradient.counts["replayed"] == 2
