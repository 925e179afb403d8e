"""The exercises of lesson 6."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state

from rlnb import lab
from rlnb.lessons.exercises.batching import without_vmap
from rlnb.networks import lower


def stacked_layer_norm(gain: Tensor, shift: Tensor, x: Tensor) -> Tensor:
    shape = len(gain), *[1] * (x.ndim - 2), -1
    return nn.functional.layer_norm(x, x.shape[-1:]) * gain.view(shape) + shift.view(shape)


def _layer_norm_cases() -> Iterator[tuple[Tensor, ...]]:
    for shape in [(1, 3), (2, 3), (2, 2, 3), (3, 4, 3), (2, 2, 2, 3), (20, 2, 3)]:
        gain, shift = torch.randint(1, 5, (2, shape[0], shape[-1])).float()
        yield tuple(x.clone().requires_grad_() for x in (gain, shift, torch.randn(shape)))


def _one_norm(gain: Tensor, shift: Tensor, x: Tensor) -> Tensor:
    return nn.functional.layer_norm(x, x.shape[-1:], gain, shift)


def _any_norms(draw: lab.Draw) -> tuple[Tensor, ...]:
    critics, batch, features = draw.integer(1, 4), draw.shape(most=3), draw.integer(3, 6)
    shapes = (critics, features), (critics, features), (critics, *batch, features)
    gain, shift, x = (draw.tensor(*shape) for shape in shapes)
    if x.dtype == torch.float64:  # in float32, so large a mean would upset right answers too
        x += draw.choice(0, 2**24)
    return gain.requires_grad_(), shift.requires_grad_(), x.requires_grad_()


layer_norm_exercise = lab.Exercise(
    stacked_layer_norm,
    _layer_norm_cases,
    inputs=_any_norms,
    unchanged=["gain", "shift", "x"],
    gradients=True,
    rules=[lab.no_loop, without_vmap],
    mistakes={
        lambda gain, shift, x: torch.layer_norm(x, x.shape[-1:]) * gain + shift: (
            "Broadcasting lines up the last dimensions. Give `gain` a 1 for each batch dimension."
        ),
        lambda gain, shift, x: stacked_layer_norm(gain.detach(), shift, x): (
            "The gain is a weight: its gradient must reach the stack."
        ),
        lambda *case: torch.stack([_one_norm(*one) for one in zip(*case, strict=True)]): (
            "Normalise all the critics in one call without a gain, and apply the gains after it."
        ),
    },
)


def loop_ensemble(gru: nn.GRU, stacked: dict[str, Tensor], x: Tensor) -> Tensor:
    rows = zip(*(weight.unbind() for weight in stacked.values()), strict=True)
    members = [dict(zip(stacked, row, strict=True)) for row in rows]
    return torch.stack([functional_call(gru, weights, x)[0] for weights in members])


def _gru_cases() -> Iterator[tuple[Any, ...]]:
    for members, layers, steps in [(1, 1, 1), (2, 1, 3), (3, 2, 4)]:
        grus = [nn.GRU(2, 2, layers, batch_first=True) for _ in range(members + 1)]
        yield grus[0], stack_module_state(grus[1:])[0], torch.randn(2, steps, 2)


def _on_copies(gru: nn.GRU, stacked: dict[str, Tensor], x: Tensor) -> Tensor:
    return loop_ensemble(gru, {name: w.detach().requires_grad_() for name, w in stacked.items()}, x)


def _any_grus(draw: lab.Draw) -> tuple[Any, ...]:
    members, inputs, hidden, rows, steps = draw.shape(5, 5)
    layers, bias = draw.integer(1, 2), not draw.flag()
    gru, *others = (nn.GRU(inputs, hidden, layers, bias, True) for _ in range(1 + members))
    stacked = dict(draw.shuffled(stack_module_state(others)[0].items()))
    return gru, stacked, draw.tensor(rows, steps, inputs).requires_grad_()


loop_ensemble_exercise = lab.Exercise(
    loop_ensemble,
    _gru_cases,
    inputs=_any_grus,
    trials=20,
    unchanged=["gru", "stacked", "x"],
    gradients=True,
    mistakes={
        _on_copies: "The gradients went to copies. Hand `functional_call` views of the stack.",
        lambda gru, stacked, x: torch.stack([gru(x)[0] for _ in stacked["weight_ih_l0"]]): (
            "`gru` is only the formula. Each member has its own row of `stacked`."
        ),
    },
)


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
    if loss.requires_grad:
        loss.backward()
    return {
        "loss": loss,
        "gradient of the action": action.grad,
        "gradients of the critic": [p.grad for p in critic.parameters()],
        "which of its weights can learn": [p.requires_grad for p in critic.parameters()],
    }


def _any_critic(draw: lab.Draw) -> tuple[Any, ...]:
    """It may have a frozen layer, layers in either mode, and the gradients of its own loss."""
    first, action = nn.Linear(2, 3), draw.tensor(*draw.shape(1), 2)
    layers = first, nn.LayerNorm(3), nn.Dropout(), nn.Linear(3, draw.integer(1, 2))
    critic = draw.trained(nn.Sequential(*layers)).train(not draw.flag())
    draw.choice(*layers).train(not draw.flag())
    first.requires_grad_(not draw.flag())
    if draw.flag():
        critic(action).sum().backward()
    return critic, action.requires_grad_()


actor_loss_exercise = lab.Exercise(
    actor_loss,
    _critic_cases,
    inputs=_any_critic,
    trials=30,
    unchanged=["critic", "action"],
    run=_with_both_gradients,
    mistakes={
        lambda critic, action: -critic(action).mean(): (
            "That trains the critic to flatter the actor. Run it on detached weights."
        ),
        lambda critic, action: -critic.requires_grad_(False)(action).mean(): (
            "The critic stays frozen. `functional_call` lends it other weights for one call only."
        ),
        lambda critic, action: -critic(action).detach().mean(): (
            "Detach the weights, not the result: the gradient must pass through to the action."
        ),
    },
)


def dueling_q(value: Tensor, advantage: Tensor, x: Tensor) -> Tensor:
    # Everything here is linear, so the weights can be combined before they meet the batch.
    return x @ (value + advantage - advantage.mean(1, keepdim=True)).mT


def _dueling(value: Tensor, advantage: Tensor, x: Tensor) -> Tensor:
    a = x @ advantage.T
    return x @ value.T + a - a.mean(-1, keepdim=True)


def _critic_by_critic(value: Tensor, advantage: Tensor, x: Tensor) -> Tensor:
    return torch.stack([_dueling(v, a, x) for v, a in zip(value, advantage, strict=True)])


def _heads(critics: int, batch: int, features: int, actions: int) -> tuple[Tensor, ...]:
    shapes = (critics, 1, features), (critics, actions, features), (batch, features)
    return tuple(torch.randn(shape, requires_grad=True) for shape in shapes)


def _dueling_cases() -> Iterator[tuple[Tensor, ...]]:
    return (_heads(*size) for size in [(1, 1, 1, 2), (2, 2, 2, 2), (2, 3, 4, 5), (20, 3, 2, 20)])


class _DuelingHead(nn.Module):
    """A class of the user's own, which rlnb has no rule for."""

    def __init__(self) -> None:
        super().__init__()
        self.value, self.advantage = nn.Parameter(torch.empty(0)), nn.Parameter(torch.empty(0))

    def forward(self, x: Tensor) -> Tensor:
        return _dueling(self.value, self.advantage, x)


def _twenty_critics(answer: Callable[..., Tensor]) -> dict[str, Any]:
    value, advantage, x = case = [tensor.detach() for tensor in _heads(20, 64, 32, 4)]
    critic, data = TensorDictModule(_DuelingHead(), ["x"], ["q"]), TensorDict(x=x)
    weights = {critic.module: {"value": value, "advantage": advantage}}
    return {
        "naive loop": partial(_critic_by_critic, *case),
        "yours": partial(answer, *case),
        "rlnb without a rule": lambda: lower(critic).ensemble(weights, 20, data)["q"],
    }


def _any_heads(draw: lab.Draw) -> tuple[Tensor, ...]:
    return tuple(draw.tensor(*x.shape).requires_grad_() for x in _heads(*draw.shape(4, 4)))


speed_exercise = lab.Exercise(
    dueling_q,
    _dueling_cases,
    inputs=_any_heads,
    unchanged=["value", "advantage", "x"],
    gradients=True,
    rules=[lab.no_loop, lab.at_most(operations=30)],
    mistakes={
        _critic_by_critic: "`@` takes a stack of matrices, and `.mT` transposes each of them.",
        lambda value, advantage, x: x @ (value + advantage - advantage.mean(0)).mT: (
            "The mean is over the actions, for each critic alone."
        ),
    },
    contenders=_twenty_critics,
)
