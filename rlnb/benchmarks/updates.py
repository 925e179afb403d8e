"""One update of each agent: the loss, backward, the optimizer and the targets."""

import warnings
from collections.abc import Callable
from functools import partial, reduce
from operator import add
from time import perf_counter
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torchrl import objectives
from torchrl.modules import ValueOperator

import rlnb
from rlnb._internals.targets import foreach_lerp_
from rlnb.benchmarks import plain_losses as plain
from rlnb.benchmarks.networks import (
    ACTIONS,
    FEATURES,
    dqn_network,
    mlp,
    sac_networks,
    td3_networks,
    transitions,
)
from rlnb.lab import Candidate
from rlnb.recording import CaptureWarning

TAU = 0.005
WITH_CRITICS = ("SAC", "TD3", "IQL", "CQL", "REDQ", "CrossQ")  # for which TorchRL uses vmap
PLAIN_LOSSES = {"DQN": plain.dqn, "SAC": plain.sac, "PPO": plain.ppo}
_WARM_UP = 6  # calls, after which a captured update replays or has been found unable to


class Learner(NamedTuple):
    loss: nn.Module
    optimizer: torch.optim.Optimizer
    update: Callable[[Any], dict[str, Tensor]]


def make_loss(agent: str, library: Any = objectives, width: int = 64, **options: Any) -> Any:
    """`library` is `torchrl.objectives` or `rlnb`."""
    if agent == "DQN":
        return library.DQNLoss(dqn_network(width), action_space="categorical")
    actor, critic = td3_networks(width) if agent in ("DDPG", "TD3") else sac_networks(width)
    value = ValueOperator(mlp(FEATURES, 1, width))
    if agent == "PPO":
        return library.ClipPPOLoss(actor, value)
    if agent == "IQL":
        return library.IQLLoss(actor, critic, value, **options)
    options |= {"bounds": (-1, 1)} if agent == "TD3" else {}
    return getattr(library, f"{agent}Loss")(actor, critic, **options)


def make_batch(agent: str, size: int) -> TensorDict:
    batch = transitions(size, discrete=agent == "DQN")
    if agent == "PPO":
        batch["advantage"], batch["value_target"] = torch.randn(2, size, 1).clone().unbind()
        batch["action_log_prob"] = -0.7 * ACTIONS + 0.1 * torch.randn(size)
    return batch


def learner(
    agent: str = "SAC",
    losses: Any = objectives,
    updaters: Any = objectives,
    width: int = 64,
    fused: bool = True,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Learner:
    """A loss from `losses` and a soft update from `updaters`, with the same weights every time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        loss = make_loss(agent, losses, width, **options).to(device)
    optimizer = torch.optim.Adam(loss.parameters(), lr=3e-4, fused=fused or None)
    updater = None if agent in ("PPO", "CrossQ") else updaters.SoftUpdate(loss, tau=TAU)

    def update(batch: TensorDictBase) -> dict[str, Tensor]:
        terms = {name: term for name, term in loss(batch).items() if name.startswith("loss")}
        reduce(add, terms.values()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if updater is not None:
            updater.step()
        return {name: term.detach() for name, term in terms.items()}

    return Learner(loss, optimizer, update)


def captured_learner(agent: str = "SAC", compile: bool = False, **options: Any) -> Learner:
    """rlnb's loss for DQN and SAC, and TorchRL's own for the rest."""
    made = learner(agent, rlnb if agent in ("DQN", "SAC") else objectives, rlnb, **options)
    return made._replace(update=rlnb.capture(made.update, compile=compile))


def plain_learner(agent: str, **options: Any) -> Learner:
    """Its update takes a dict of tensors, with flat keys such as "next.reward"."""
    loss, optimizer, _ = learner(agent, **options)
    terms_of = PLAIN_LOSSES[agent](loss)
    network = {"DQN": "value_network_params", "SAC": "qvalue_network_params"}.get(agent)
    targets, sources = (
        list(getattr(loss, prefix + network).data.values(True, True)) if network else []
        for prefix in ("target_", "")
    )

    def update(batch: plain.Batch) -> plain.Batch:
        terms = terms_of(batch)
        reduce(add, terms.values()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if targets:
            foreach_lerp_(targets, sources, TAU)
        return {name: term.detach() for name, term in terms.items()}

    return Learner(loss, optimizer, update)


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


def recording_cost(agent: str, width: int, batch: int) -> tuple[float, int]:
    """The seconds that a captured update's first calls lose, and the bytes that it then holds."""
    data, seconds = make_batch(agent, batch), []
    made = learner(agent, width=width)
    made.update(data.copy())  # builds the optimizer's state
    for update in (made.update, captured := rlnb.capture(made.update)):
        started = perf_counter()
        for _ in range(_WARM_UP):
            update(data.copy())
        seconds.append(perf_counter() - started)
    return seconds[1] - seconds[0], rlnb.explain(captured).facts["bytes held"]
