"""The exercises of lesson 7."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.modules import LSTMModule

from rlnb import lab
from rlnb.lessons.recurrent import by_rlnb


def time_in_episode(is_init: Tensor) -> Tensor:
    time = torch.arange(is_init.shape[-1])
    return time - (time * is_init).cummax(-1).values


def _flag_cases() -> Iterator[tuple[Tensor]]:
    for rows in ([[1, 0, 0]], [[1, 0, 1, 0, 0]], [[0, 0, 1, 1], [0, 0, 0, 0]]):
        yield (torch.tensor(rows).bool(),)
    yield (torch.rand(20, 30) < 0.2,)


def _counts_step_by_step(is_init: Tensor) -> Tensor:
    clock = torch.zeros(is_init.shape, dtype=torch.long)
    for t in range(1, is_init.shape[-1]):
        clock[:, t] = (clock[:, t - 1] + 1) * ~is_init[:, t]
    return clock


time_exercise = lab.Exercise(
    time_in_episode,
    _flag_cases,
    inputs=lambda draw: (draw.flags(draw.integer(1, 3), draw.length(400)),),
    unchanged=["is_init"],
    rules=[lab.no_loop],
    mistakes={
        _counts_step_by_step: "`cummax` carries the time of the last flag along the row.",
        lambda is_init: (~is_init).cumsum(-1): "A running sum never goes back to zero.",
    },
)


def next_outputs(rnn: nn.GRU, observation: Tensor, next_observation: Tensor) -> Tensor:
    history = torch.cat([observation[:, :1], next_observation], 1)
    return rnn(history)[0][:, 1:]


def _episode_cases() -> Iterator[tuple[Any, ...]]:
    for episodes, steps in [(1, 1), (1, 3), (3, 4)]:
        seen = torch.randn(episodes, steps + 1, 2)
        yield nn.GRU(2, 2, batch_first=True), seen[:, :-1], seen[:, 1:]


def _any_rnn(draw: lab.Draw, kind: Callable[..., nn.Module], steps: int) -> tuple[Any, Tensor]:
    rows, features, hidden = draw.shape(3, 3)
    # In float32, torch warns that a projection is slow.
    projects = kind is nn.LSTM and torch.get_default_dtype() == torch.float64
    sizes = (
        {"hidden_size": hidden + 1, "proj_size": hidden} if projects else {"hidden_size": hidden}
    )
    rnn = kind(features, **sizes, num_layers=draw.integer(1, 2), batch_first=True)
    return rnn.train(not draw.flag()), draw.tensor(rows, steps, features)


def _any_episodes(draw: lab.Draw) -> tuple[Any, ...]:
    rnn, seen = _any_rnn(draw, nn.GRU, steps=1 + draw.length(12))
    return rnn, seen[:, :-1], seen[:, 1:]


history_exercise = lab.Exercise(
    next_outputs,
    _episode_cases,
    inputs=_any_episodes,
    trials=20,
    unchanged=["rnn", "observation", "next_observation"],
    gradients=True,
    rules=[lab.calls("rnn", at_most=1)],
    mistakes={
        lambda rnn, _, following: rnn(following)[0]: "That history lacks the first observation.",
        lambda rnn, first, following: rnn(following, rnn(first[:, :1])[1])[0]: (
            "The values are right. Put the first observation in front, and one call will do."
        ),
    },
)


def after_burn_in(rnn: nn.GRU, x: Tensor, burn_in: int) -> Tensor:
    with torch.no_grad():
        state = rnn(x[:, :burn_in])[1] if burn_in else None
    return rnn(x[:, burn_in:], state)[0]


def _slice_cases() -> Iterator[tuple[Any, ...]]:
    for slices, steps, burn_in in [(1, 2, 1), (2, 5, 3), (2, 3, 0)]:
        x = torch.randn(slices, steps, 2, requires_grad=True)
        yield nn.GRU(2, 2, batch_first=True), x, burn_in


def _detaches_the_inputs(rnn: nn.GRU, x: Tensor, burn_in: int) -> Tensor:
    return rnn(torch.cat([x[:, :burn_in].detach(), x[:, burn_in:]], 1))[0][:, burn_in:]


_DETACH = "The weights still learn from the burn-in. Detach the state that it leaves."


def _any_slices(draw: lab.Draw) -> tuple[Any, ...]:
    burn_in = draw.integer(0, 5)
    rnn, x = _any_rnn(draw, nn.GRU, steps=burn_in + draw.integer(1, 5))
    return rnn, x.requires_grad_(), burn_in


burn_in_exercise = lab.Exercise(
    after_burn_in,
    _slice_cases,
    inputs=_any_slices,
    trials=20,
    unchanged=["rnn", "x"],
    gradients=True,
    mistakes={
        lambda rnn, x, n: rnn(x)[0][:, n:]: _DETACH,
        _detaches_the_inputs: _DETACH,
        lambda rnn, x, n: rnn(x[:, n:])[0]: "The burn-in's state must reach the remaining steps.",
    },
)


def equal_episodes(lstm: nn.LSTM, x: Tensor, length: int) -> Tensor:
    return lstm(x.reshape(-1, length, x.shape[-1]))[0].reshape(*x.shape[:2], -1)


def _every(length: int, x: Tensor) -> Tensor:
    return (torch.arange(x.shape[1]) % length == 0).expand(x.shape[:2])


def _equal_cases() -> Iterator[tuple[Any, ...]]:
    for rows, episodes, length in [(1, 2, 2), (2, 3, 2), (3, 1, 4), (2, 20, 3)]:
        x = torch.randn(rows, episodes * length, 2, requires_grad=True)
        yield nn.LSTM(2, 3, batch_first=True), x, length


def _rows_of_episodes(answer: Callable[..., Tensor]) -> dict[str, Any]:
    module = LSTMModule(input_size=16, hidden_size=32, in_key="x", out_key="y")
    x = torch.randn(8, 128, 16)
    return {
        "yours": partial(answer, module.lstm, x, 8),
        "rlnb": partial(by_rlnb, module, x, _every(8, x)),
    }


def _any_equal_episodes(draw: lab.Draw) -> tuple[Any, ...]:
    length = draw.integer(1, 5)
    lstm, x = _any_rnn(draw, nn.LSTM, steps=length * draw.integer(1, 4))
    return lstm, x.requires_grad_(), length


speed_exercise = lab.Exercise(
    equal_episodes,
    _equal_cases,
    inputs=_any_equal_episodes,
    trials=20,
    unchanged=["lstm", "x"],
    gradients=True,
    rules=[lab.calls("lstm", at_most=1), lab.at_most(operations=50)],
    mistakes={
        lambda lstm, x, length: lstm(x)[0]: "Each episode must start from a state of zero.",
        lambda lstm, x, length: torch.cat([lstm(part)[0] for part in x.split(length, 1)], 1): (
            "The episodes do not depend on each other, so each can be a row of one batch."
        ),
    },
    contenders=_rows_of_episodes,
)
