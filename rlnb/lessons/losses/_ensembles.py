"""An ensemble of networks alone, without a loss around it: vmap against a loop."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state
from torchrl.modules import LSTM

from rlnb.lessons.losses._networks import FEATURES


def lstm_ensemble(
    critics: int = 2,
    width: int = 32,
    steps: int = 16,
    batch: int = 16,
    device: torch.device | str = "cpu",
) -> dict[str, Callable[[], list[Tensor]]]:
    """Forward and backward through LSTMs with stacked weights. Each call returns the gradients."""
    members = [nn.LSTM(FEATURES, width, batch_first=True, device=device) for _ in range(critics)]
    stacked, _ = stack_module_state(members)
    python_lstm = LSTM(FEATURES, width, device=device)
    x = torch.randn(batch, steps, FEATURES, device=device)
    zeros = [torch.zeros(1, batch, width, device=device)] * 2

    def mapped() -> Tensor:
        return torch.vmap(lambda weights: functional_call(python_lstm, weights, x)[0])(stacked)

    def looped() -> Tensor:
        rows = zip(*(weight.unbind() for weight in stacked.values()), strict=True)
        options = True, 1, 0.0, True, False, True
        return torch.stack([torch.lstm(x, zeros, row, *options)[0] for row in rows])

    def gradients(forward: Callable[[], Tensor]) -> list[Tensor]:
        return list(torch.autograd.grad(forward().square().mean(), list(stacked.values())))

    return {
        "vmap, Python LSTM": partial(gradients, mapped),
        "loop, fused LSTM": partial(gradients, looped),
    }
