"""The exercises of lesson 12."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from rlnb import lab
from rlnb.advantages import discounted_sums


def td_errors(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    done: Tensor,
    terminated: Tensor,
    gamma: float,
) -> Tensor:
    return reward + gamma * torch.where(terminated, 0, next_value) - value


def _stops_at_done(
    reward: Tensor, value: Tensor, next_value: Tensor, done: Tensor, _: Tensor, gamma: float
) -> Tensor:
    return td_errors(reward, value, next_value, done, done, gamma)


def _shifts_the_values(reward: Tensor, value: Tensor, next_value: Tensor, *rest: Any) -> Tensor:
    return td_errors(reward, value, torch.cat([value[1:], next_value[-1:]]), *rest)


def _one_step_at_a_time(*arguments: Any) -> Tensor:
    *columns, gamma = arguments
    errors = []
    for reward, value, next_value, done, terminated in zip(*columns, strict=True):
        errors.append(td_errors(reward, value, next_value, done, terminated, gamma))
    return torch.stack(errors)


def _steps() -> Iterator[tuple[Any, ...]]:
    reward, value, next_value = torch.ones(3), torch.tensor([4.0, 6, 2]), torch.tensor([6.0, 8, 4])
    done = torch.tensor([False, True, False])
    yield reward, value, next_value, done, done.clone(), 0.5
    yield reward, value, next_value, done, torch.zeros_like(done), 0.5
    for steps in (1, 7, 50):
        chance = torch.rand(steps)
        yield *torch.randn(3, steps), chance < 0.4, chance < 0.2, 0.9


def _any_steps(draw: lab.Draw) -> tuple[Any, ...]:
    steps = draw.length(100)
    numbers, done = [draw.tensor(steps) for _ in range(3)], draw.flags(steps)
    return *numbers, done, done & draw.flags(steps), draw.choice(0.5, 0.99, 0.0, 1.0)


errors_exercise = lab.Exercise(
    td_errors,
    _steps,
    inputs=_any_steps,
    unchanged=["reward", "value", "next_value", "done", "terminated"],
    rules=[lab.no_loop],
    mistakes={
        _stops_at_done: "A step that is done but not terminated was cut short. It has a future.",
        _shifts_the_values: "After an episode's end, value[t + 1] belongs to the next episode.",
        _one_step_at_a_time: "No error depends on another, so one expression gives them all.",
    },
)


def clipped_gain(log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor, clip: float) -> Tensor:
    ratio = (log_prob - old_log_prob).exp()
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()


def _always_clips(log_prob: Tensor, old: Tensor, advantage: Tensor, clip: float) -> Tensor:
    return ((log_prob - old).exp().clamp(1 - clip, 1 + clip) * advantage).mean()


def _takes_the_smaller_ratio(
    log_prob: Tensor, old: Tensor, advantage: Tensor, clip: float
) -> Tensor:
    return ((log_prob - old).exp().clamp(max=1 + clip) * advantage).mean()


def _loses_the_gradient(log_prob: Tensor, *rest: Any) -> Tensor:
    return clipped_gain(log_prob.detach(), *rest)


def _ratios() -> Iterator[tuple[Any, ...]]:
    for ratio, advantage in [(1.1, 2.0), (1.5, 2.0), (0.5, 2.0), (1.5, -2.0), (0.5, -2.0)]:
        old = torch.tensor([0.4]).log()
        yield (
            torch.tensor([0.4 * ratio]).log().requires_grad_(),
            old,
            torch.tensor([advantage]),
            0.2,
        )
    for size in (5, 64):
        yield (-torch.rand(size)).requires_grad_(), -torch.rand(size), torch.randn(size), 0.3


def _any_ratios(draw: lab.Draw) -> tuple[Any, ...]:
    steps = draw.length()
    old = draw.tensor(steps) * draw.choice(1, 100)  # many actions at once are very unlikely
    log_prob = (old + draw.tensor(steps) * draw.choice(0.25, 0.25, 1, 8)).requires_grad_()
    return log_prob, old, draw.tensor(steps), draw.choice(0.2, 0.1, 0.5)


gain_exercise = lab.Exercise(
    clipped_gain,
    _ratios,
    inputs=_any_ratios,
    unchanged=["log_prob", "old_log_prob", "advantage"],
    gradients=True,
    mistakes={
        _always_clips: "A move in the wrong direction must count in full, so that it is undone.",
        _takes_the_smaller_ratio: "Take the smaller of the two products: an advantage has a sign.",
        _loses_the_gradient: "The value is right, but nothing can be learned from it.",
    },
)


def returns_so_far(reward: Tensor, done: Tensor) -> Tensor:
    sums, links, reach = reward.clone(), (~done[:-1]).to(reward.dtype), 1
    while reach < len(reward):
        # links[t] is 1 if no episode ends between step t and step t + reach.
        sums[reach:] += links * sums[:-reach]
        links = links[reach:] * links[:-reach]
        reach *= 2
    return sums


def _by_loop(reward: Tensor, done: Tensor) -> Tensor:
    sums = reward.clone()
    for t in range(1, len(reward)):
        sums[t] += sums[t - 1] * ~done[t - 1]
    return sums


def _restarts_a_step_early(reward: Tensor, done: Tensor) -> Tensor:
    return returns_so_far(reward, done.roll(-1))


def _never_restarts(reward: Tensor, done: Tensor) -> Tensor:
    return reward.cumsum(0)


def _episodes() -> Iterator[tuple[Tensor, Tensor]]:
    yield torch.tensor([1.0, 2, 3, 4, 5]), torch.tensor([False, False, True, False, False])
    for steps, ends in [(1, 1), (2, 1), (9, 0), (33, 0.2), (1000, 0.01), (1000, 0.5)]:
        yield torch.randint(5, (steps,)).float(), torch.rand(steps) < ends


def _race(answer: Callable[[Tensor, Tensor], Tensor]) -> dict[str, Any]:
    reward, done = torch.randint(5, (2048,)).float(), torch.rand(2048) < 0.01
    return {
        "naive loop": lambda: _by_loop(reward, done),
        "yours": lambda: answer(reward, done),
        "rlnb's scan, reversed": lambda: discounted_sums(
            reward.flip(0), (~done.roll(1)).flip(0).float(), 0
        ).flip(0),
    }


def _any_episodes(draw: lab.Draw) -> tuple[Tensor, Tensor]:
    steps = draw.length()
    return draw.tensor(steps), draw.flags(steps)


def _takes_the_largest_total(reward: Tensor, done: Tensor) -> Tensor:
    totals = reward.cumsum(0)
    return totals - ((totals - reward) * done.roll(1)).cummax(0).values


returns_exercise = lab.Exercise(
    returns_so_far,
    _episodes,
    inputs=_any_episodes,
    trials=40,
    unchanged=["reward", "done"],
    rules=[lab.at_most(operations=200), lab.without("numpy", "tolist")],
    mistakes={
        _never_restarts: "The sum must start again after each step that is done.",
        _restarts_a_step_early: "The step that is done is the last of its own episode.",
        _by_loop: "Double the reach in each pass, or find what a cumsum has to forget.",
        _takes_the_largest_total: "With a negative reward, the latest total is not the largest.",
    },
    contenders=_race,
)
