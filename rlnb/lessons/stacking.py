"""Material for lesson 15."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import rlnb
from rlnb.benchmarks.networks import mlp
from rlnb.lab import Candidate

CALLS = 5  # in one timed run


def regressor(seed: int, width: int) -> tuple[nn.Module, Any]:
    """A network, and its captured update on a batch of 64."""
    net = mlp(4, 2, width)
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    x, y = torch.randn(64, 4), torch.randn(64, 2)

    @rlnb.capture
    def update() -> Tensor:
        error = (net(x) - y).square().mean()
        error.backward()
        optimizer.step()
        optimizer.zero_grad()
        return error.detach()

    return net, update


def _updating(net: nn.Module, update: Any) -> Iterator[Tensor]:
    while True:
        yield [update() for _ in range(CALLS)][-1]


def updates(width: int, members: int = 8) -> dict[str, Candidate]:
    """The same updates of so many members: replayed for each in turn, and as one stack."""
    build = partial(regressor, width=width)
    runs = [_updating(*parts) for parts in rlnb.stack(build, members)]
    together = rlnb.stack(build, members).run(_updating)
    return {
        "naive: in turn": Candidate(lambda: torch.stack(list(map(next, runs)))),
        "rlnb": Candidate(partial(next, together)),
    }
