"""The exercises of lesson 9."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torchrl.collectors import Collector
from torchrl.objectives import SoftUpdate

import rlnb
from rlnb import lab
from rlnb.benchmarks.loops import weights
from rlnb.benchmarks.tasks import DQN
from rlnb.lab.exercises import counting_python
from rlnb.lab.profiler import PHASES


def shares_after(shares: dict[str, float], speedups: dict[str, float]) -> dict[str, float]:
    times = {phase: share / speedups.get(phase, 1) for phase, share in shares.items()}
    total = sum(times.values())
    return {phase: time / total for phase, time in times.items()}


def needed_speedup(share: float, gain: float) -> float | None:
    room = 1 / gain - (1 - share)  # the time that is left for the part, once the rest is paid for
    return share / room if room > 0 else None


def _profiles() -> Iterator[tuple[Any, ...]]:
    yield {"policy": 0.5, "backward": 0.5}, {}
    yield {"policy": 0.75, "backward": 0.25}, {"policy": 3.0}


def _goals() -> Iterator[tuple[float, float]]:
    yield from [(0.75, 2.0), (0.5, 1.0), (0.25, 2.0), (0.5, 2.0), (1.0, 8.0)]


def _keeps_the_old_total(shares: dict[str, float], speedups: dict[str, float]) -> dict[str, float]:
    return {phase: share / speedups.get(phase, 1) for phase, share in shares.items()}


def _multiplies(shares: dict[str, float], speedups: dict[str, float]) -> dict[str, float]:
    return shares_after(shares, {phase: 1 / speedup for phase, speedup in speedups.items()})


def _forgets_the_rest(share: float, gain: float) -> float:
    return gain / share


def _passes_the_ceiling(share: float, gain: float) -> float:
    return share / (1 / gain - (1 - share))


def _any_profile(draw: lab.Draw) -> tuple[Any, ...]:
    times = {phase: draw.integer(0, 9) for phase in draw.some(PHASES, fewest=1)} | {"other": 1}
    shares = {phase: time / sum(times.values()) for phase, time in times.items()}
    return shares, {phase: draw.choice(2.0, 0.5, 1.0, 7.5, 100.0) for phase in draw.some(shares)}


shares_exercise = lab.Exercise(
    shares_after,
    _profiles,
    inputs=_any_profile,
    unchanged=["shares", "speedups"],
    mistakes={
        _keeps_the_old_total: "The whole has shrunk too. Divide by the new total.",
        _multiplies: "A phase that is faster takes less time: divide its share by its speed-up.",
    },
)


def _any_goal(draw: lab.Draw) -> tuple[float, float]:
    if draw.flag():  # at the ceiling, or just to either side of it
        gain = 2.0 ** draw.integer(1, 4)
        return 1 - 1 / gain + draw.choice(0, 1, -1) / 2 ** draw.choice(8, 16), gain
    return draw.integer(1, 16) / 16, draw.integer(4, draw.choice(8, 40)) / 4


speedup_exercise = lab.Exercise(
    needed_speedup,
    _goals,
    inputs=_any_goal,
    mistakes={
        _forgets_the_rest: "The rest still takes 1 − share, out of a new total of 1 / gain.",
        _passes_the_ceiling: "If the rest alone takes 1 / gain or more, no speed-up is enough.",
    },
)


def slow_training(env: Any, policy: Any, loss: Any, optimizer: Any, turns: int) -> list[float]:
    batches = iter(
        Collector(env, policy, frames_per_batch=32, auto_register_policy_transforms=False)
    )
    updater, log = SoftUpdate(loss, tau=0.1), []
    for _ in range(turns):
        batch = next(batches)
        log.append(sum(batch[t]["action_value"].max().item() for t in range(32)) / 32)
        loss(batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        updater.step()
    return log


def fast_training(env: Any, policy: Any, loss: Any, optimizer: Any, turns: int) -> list[float]:
    batches = iter(
        rlnb.Collector(env, policy, frames_per_batch=32, auto_register_policy_transforms=False)
    )
    loss = rlnb.non_functional(loss)
    updater, log = rlnb.SoftUpdate(loss, tau=0.1), []
    for _ in range(turns):
        batch = next(batches)
        log.append(batch["action_value"].amax(-1).mean().item())  # no TensorDict for each step
        loss(batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        updater.step()
    return log


def _skips_the_updates(env: Any, policy: Any, loss: Any, optimizer: Any, turns: int) -> list[float]:
    return fast_training(env, policy, loss, torch.optim.SGD(loss.parameters(), 0), turns)


def _forgets_the_targets(env: Any, policy: Any, loss: Any, optimizer: Any, turns: int) -> Any:
    before = loss.target_value_network_params.data.clone()
    log = fast_training(env, policy, loss, optimizer, turns)
    loss.target_value_network_params.data.update_(before)
    return log


def _dqn(seed: int) -> tuple[Any, ...]:
    torch.manual_seed(seed)
    env, policy, loss, *_ = DQN.build(DQN)
    env.set_seed(seed)
    return env, policy, loss, torch.optim.Adam(loss.parameters(), 1e-3, fused=True)


def _trained(training: Callable[..., Any], parts: tuple[Any, ...], turns: int) -> dict[str, Tensor]:
    log = training(*parts, turns)
    targets = parts[2].target_value_network_params.values(True, True)
    return {
        "log": torch.tensor([float(each) for each in log]),
        "weights": weights(parts[1]),
        "targets": torch.cat([target.flatten() for target in targets]),
    }


def _train_from(training: Callable[..., Any], seed: int, turns: int) -> dict[str, Tensor]:
    return _trained(training, _dqn(seed), turns)


def _training(training: Callable[..., Any], seed: int, turns: int) -> lab.Candidate:
    return lab.Candidate(partial(_trained, training, turns=turns), setup=partial(_dqn, seed))


@cache
def _budget(seed: int, turns: int) -> float:
    """A little more than the solution's calls, which differ between versions of TorchRL."""
    (env, policy, loss, optimizer), work = _dqn(seed), lab.Work({})
    with counting_python(work, fast_training):  # as an answer's are counted
        fast_training(env, policy, loss, optimizer, turns)
    return 1.25 * work.calls.total()


def _within_the_budget(work: lab.Work) -> str | None:
    # The message gives no count, since garbage collection changes it a little from run to run.
    over = work.calls.total() > _budget(**work.arguments)
    return "It makes over a quarter more Python calls than the solution." if over else None


training_exercise = lab.Exercise(
    fast_training,
    lambda: [(0, 4)],
    inputs=lambda draw: (draw.integer(1, 99), draw.integer(1, 6)),
    trials=2,
    run=_train_from,
    rules=[_within_the_budget],
    mistakes={
        slow_training: "Profile it again. The advice covers TorchRL's lines, but not your own.",
        _skips_the_updates: "This agent does not learn. It must end on the same weights.",
        _forgets_the_targets: "The target network must follow, as it does in the slow loop.",
    },
    contenders=lambda answer: {
        name: _training(training, 0, 8)
        for name, training in {
            "torchrl": slow_training,
            "yours": answer,
            "rlnb": fast_training,
        }.items()
    },
)
