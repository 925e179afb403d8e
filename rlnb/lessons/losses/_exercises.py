"""The exercises of the lesson on non-functional losses."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state

from rlnb.lab import Exercise


def stacked_layer_norm(gain: Tensor, shift: Tensor, x: Tensor) -> Tensor:
    shape = len(gain), *[1] * (x.ndim - 2), -1
    return nn.functional.layer_norm(x, x.shape[-1:]) * gain.view(shape) + shift.view(shape)


def _layer_norm_cases() -> Iterator[tuple[Tensor, ...]]:
    for shape in [(1, 2), (2, 3), (2, 2, 3), (3, 4, 2), (2, 2, 2, 3)]:
        gain, shift = torch.randint(1, 5, (2, shape[0], shape[-1])).float()
        yield gain, shift, torch.randn(shape)


def loop_ensemble(gru: nn.GRU, stacked: dict[str, Tensor], x: Tensor) -> Tensor:
    rows = zip(*(weight.unbind() for weight in stacked.values()), strict=True)
    members = [dict(zip(stacked, row, strict=True)) for row in rows]
    return torch.stack([functional_call(gru, weights, x)[0] for weights in members])


def _gru_cases() -> Iterator[tuple[Any, ...]]:
    for members, layers, steps in [(1, 1, 1), (2, 1, 3), (3, 2, 4)]:
        grus = [nn.GRU(2, 2, layers, batch_first=True) for _ in range(members + 1)]
        yield grus[0], stack_module_state(grus[1:])[0], torch.randn(2, steps, 2)


def _with_weight_gradients(
    function: Callable[..., Tensor], gru: nn.GRU, stacked: dict[str, Tensor], x: Tensor
) -> dict[str, Any]:
    output = function(gru, stacked, x)
    output.square().sum().backward()
    return {"output": output, "gradients": {name: w.grad for name, w in stacked.items()}}


def actor_loss(critic: nn.Module, action: Tensor) -> Tensor:
    frozen = {name: weight.detach() for name, weight in critic.named_parameters()}
    return -functional_call(critic, frozen, action).mean()


def _critic_cases() -> Iterator[tuple[Any, ...]]:
    yield nn.Linear(1, 1), torch.ones(1, 1, requires_grad=True)
    for batch in (2, 5):
        critic = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
        yield critic, torch.randn(batch, 2, requires_grad=True)


def _with_both_gradients(
    function: Callable[..., Tensor], critic: nn.Module, action: Tensor
) -> dict[str, Any]:
    loss = function(critic, action)
    loss.backward()
    return {
        "loss": loss,
        "gradient of the action": action.grad,
        "the critic has gradients": any(p.grad is not None for p in critic.parameters()),
        "the critic can still learn": all(p.requires_grad for p in critic.parameters()),
    }


layer_norm_exercise = Exercise(stacked_layer_norm, _layer_norm_cases)
loop_ensemble_exercise = Exercise(loop_ensemble, _gru_cases, run=_with_weight_gradients)
actor_loss_exercise = Exercise(actor_loss, _critic_cases, run=_with_both_gradients)
