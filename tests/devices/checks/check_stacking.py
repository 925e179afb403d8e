"""A stack whose members live on a second device, and draw from its generator."""

import torch
from torch import nn

import rlnb
from tests.stacking.agents import assert_as_alone


def test_each_member_repeats_its_run_alone(device):
    def build(seed):
        net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).to(device)
        optimizer = torch.optim.Adam(net.parameters(), 0.01, fused=True)

        @rlnb.capture
        def update(x):
            error = (net(x + torch.randn_like(x)) - 1).square().mean()
            error.backward()
            optimizer.step(), optimizer.zero_grad()
            return error.detach()

        return net, update

    def loop(net, update):
        return [update(torch.randn(5, 3, device=device)) for _ in range(6)]

    agents = assert_as_alone(build, loop)
    assert rlnb.explain(agents).facts["update"] == "once for all", rlnb.explain(agents)
