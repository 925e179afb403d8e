"""Whole updates, raced from the same weights."""

import warnings
from functools import partial
from typing import Any

import torch
from torchrl import objectives

import rlnb
from rlnb.lab import Benchmark, Candidate
from rlnb.lessons.recording._plain import PLAIN_LOSSES, plain_learner
from rlnb.lessons.recording._updates import (
    WITH_CRITICS,
    Learner,
    captured_learner,
    learner,
    make_batch,
)
from rlnb.recording import CaptureWarning

_WARM_UP = 6  # calls, after which a captured update replays or has been found unable to


def _weights(made: Learner) -> dict[str, torch.Tensor]:
    state = made.loss.state_dict()  # its value estimator is made at the first call, if ever
    return {k: x for k, x in state.items() if torch.is_tensor(x) and "estimator" not in k}


def _state(made: Learner) -> dict[Any, torch.Tensor]:
    moments = {
        (name, kind): tensor
        for name, weight in made.loss.named_parameters()
        for kind, tensor in made.optimizer.state.get(weight, {}).items()
    }
    return {**_weights(made), **moments}


def _racing(learners: dict[str, Learner], batch: Any, unchecked: str = "") -> dict[str, Candidate]:
    """Each is warmed up and then given the first one's state, so that a replay is checked."""
    candidates, first = {}, next(iter(learners.values()))
    for name, made in learners.items():
        data = batch.flatten_keys().to_dict() if name.startswith("floor") else batch.copy()
        for _ in range(_WARM_UP):
            made.update(data)
        model = _state(first)
        for key, tensor in _state(made).items():
            tensor.data.copy_(model[key])
        candidates[name] = Candidate(
            partial(made.update, data),
            result=lambda terms, made=made: (terms, _weights(made)),  # type: ignore[misc]
            check=name != unchecked,
        )
    return candidates


def updates(
    agent: str = "SAC",
    width: int = 64,
    batch: int = 64,
    fused: bool = True,
    compile: bool = False,
    device: torch.device | str = "cpu",
) -> dict[str, Candidate]:
    """With `compile`, rlnb compiles its tape, and torch.compile joins the race."""
    options: dict[str, Any] = {"width": width, "fused": fused, "device": device}
    learners = {"torchrl": learner(agent, **options)}
    if agent in WITH_CRITICS:
        learners["torchrl deactivate_vmap"] = learner(agent, deactivate_vmap=True, **options)
    if compile:
        stock = learner(agent, **options)
        learners["torch.compile"] = stock._replace(update=torch.compile(stock.update))
        learners["uncompiled tape"] = captured_learner(agent, **options)
    learners["rlnb"] = captured_learner(agent, compile, **options)
    if agent in PLAIN_LOSSES:
        learners["floor plain PyTorch"] = plain_learner(agent, **options)
    # Inductor draws its own random numbers for torch.compile.
    return _racing(learners, make_batch(agent, batch).to(device), unchecked="torch.compile")


def refused() -> dict[str, Candidate]:
    """An update that counts its calls, and so cannot be replayed."""

    def counting() -> Learner:
        made, calls = learner("DQN", objectives), [0]

        def update(batch: Any) -> Any:
            calls[0] += 1
            return made.update(batch)

        return made._replace(update=update)

    ours = counting()
    learners = {"torchrl": counting(), "rlnb": ours._replace(update=rlnb.capture(ours.update))}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CaptureWarning)
        return _racing(learners, make_batch("DQN", 64))


def _row(name: str, target: float | None, agent: str, note: str = "", **options: Any) -> Benchmark:
    size = f"MLP {options.get('width', 64)}×2, batch {options.get('batch', 64)}"
    title = f"One update, {agent}, {size}{note}"
    return Benchmark(name, title, partial(updates, agent, **options), target)


BENCHMARKS = [
    _row("capture/dqn", 4.5, "DQN"),
    _row("capture/sac", 3, "SAC", batch=256),
    _row("capture/sac-256", 1.8, "SAC", width=256, batch=256),
    _row("capture/ppo", 2.7, "PPO"),
    *(_row(f"capture/{agent.lower()}", 3.5, agent) for agent in ("DDPG", "TD3", "IQL")),
    *(_row(f"capture/{agent.lower()}", 2.3, agent) for agent in ("CQL", "REDQ", "CrossQ")),
    _row("capture/dqn-default-adam", 2.2, "DQN", ", default Adam", fused=False),
    _row("capture/ppo-default-adam", 1.8, "PPO", ", default Adam", fused=False),
    Benchmark("capture/refused", "One update, DQN, that cannot be captured", refused, 0.95),
    _row("capture/sac-1024", None, "SAC", width=1024, batch=256),
    _row("compiled/capture-dqn", None, "DQN", ", compile=True", compile=True),
    _row("compiled/capture-sac", 3.8, "SAC", ", compile=True", batch=256, compile=True),
    _row("compiled/capture-ppo", 5, "PPO", ", compile=True", compile=True),
]
