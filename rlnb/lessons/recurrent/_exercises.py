"""The exercises of the lesson on recurrent losses."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rlnb.lab import Exercise


def time_in_episode(is_init: Tensor) -> Tensor:
    time = torch.arange(is_init.shape[-1])
    return time - (time * is_init).cummax(-1).values


def _flag_cases() -> Iterator[tuple[Tensor]]:
    for rows in ([[1, 0, 0]], [[1, 0, 1, 0, 0]], [[0, 0, 1, 1], [0, 0, 0, 0]]):
        yield (torch.tensor(rows).bool(),)
    yield (torch.rand(5, 30) < 0.2,)


def next_outputs(rnn: nn.GRU, observation: Tensor, next_observation: Tensor) -> Tensor:
    history = torch.cat([observation[:, :1], next_observation], 1)
    return rnn(history)[0][:, 1:]


def _episode_cases() -> Iterator[tuple[Any, ...]]:
    for episodes, steps in [(1, 1), (1, 3), (3, 4)]:
        seen = torch.randn(episodes, steps + 1, 2)
        yield nn.GRU(2, 2, batch_first=True), seen[:, :-1], seen[:, 1:]


def after_burn_in(rnn: nn.GRU, x: Tensor, burn_in: int) -> Tensor:
    with torch.no_grad():
        state = rnn(x[:, :burn_in])[1] if burn_in else None
    return rnn(x[:, burn_in:], state)[0]


def _slice_cases() -> Iterator[tuple[Any, ...]]:
    for slices, steps, burn_in in [(1, 2, 1), (2, 5, 3), (2, 3, 0)]:
        x = torch.randn(slices, steps, 2, requires_grad=True)
        yield nn.GRU(2, 2, batch_first=True), x, burn_in


def _with_input_gradient(
    function: Callable[..., Tensor], rnn: nn.GRU, x: Tensor, burn_in: int
) -> dict[str, Any]:
    output = function(rnn, x, burn_in)
    output.sum().backward()
    return {"output": output, "gradient of x": x.grad}


time_exercise = Exercise(time_in_episode, _flag_cases)
history_exercise = Exercise(next_outputs, _episode_cases)
burn_in_exercise = Exercise(after_burn_in, _slice_cases, run=_with_input_gradient)
