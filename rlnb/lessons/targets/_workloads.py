"""The naive soft update, and the networks that it is raced on."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torchrl import objectives
from torchrl.modules import QValueActor

from rlnb.lab import Benchmark, Candidate
from rlnb.targets import HardUpdate, SoftUpdate

TAU = 0.005
OBSERVATIONS, ACTIONS = 4, 2


def mlp(width: int, depth: int) -> nn.Sequential:
    """A Q-network for CartPole with `depth` hidden layers of `width` units."""
    layers: list[nn.Module] = []
    for inputs in [OBSERVATIONS] + [width] * (depth - 1):
        layers += [nn.Linear(inputs, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, ACTIONS))


def dqn_loss(network: nn.Module) -> objectives.DQNLoss:
    """TorchRL's DQN loss on a copy of `network`, with a target that starts equal to it."""
    actor = QValueActor(deepcopy(network), in_keys=["observation"], action_space="one_hot")
    return objectives.DQNLoss(actor, action_space="one_hot", delay_value=True)


@torch.no_grad()
def naive_update(source: nn.Module, target: nn.Module, tau: float) -> None:
    for s, t in zip(source.parameters(), target.parameters(), strict=True):
        t.copy_((1 - tau) * t + tau * s)


def candidates(
    width: int,
    depth: int = 2,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    *,
    frozen_body: bool = False,
    peers: bool = False,
) -> dict[str, Candidate]:
    """One soft update of equal networks, for each contender. `peers` adds Stable-Baselines3."""
    network = mlp(width, depth).to(device, dtype)
    network[:-1].requires_grad_(not frozen_body)

    def on_loss(updater: Callable[..., Any]) -> Candidate:
        loss = dqn_loss(network)
        step = updater(loss, tau=TAU).step
        return _checked(step, loss.value_network_params, loss.target_value_network_params)

    def on_modules(prepare: Callable[[nn.Module, nn.Module], Callable[[], Any]]) -> Candidate:
        source, target = deepcopy(network), deepcopy(network)
        return _checked(prepare(source, target), source, target)

    contenders = {
        "naive loop": on_modules(lambda source, target: partial(naive_update, source, target, TAU)),
        "torchrl": on_loss(objectives.SoftUpdate),
        "rlnb": on_loss(SoftUpdate),
        "floor": on_modules(_one_long_vector),
    }
    if peers and find_spec("stable_baselines3"):
        contenders["sb3"] = on_modules(_polyak_update)
    return contenders


def _checked(step: Callable[[], Any], source: nn.Module, target: nn.Module) -> Candidate:
    """Move the trainable sources away, so that an update that does nothing fails the check."""
    for parameter in source.parameters():
        parameter.data.add_(10 if parameter.requires_grad else 0)
    # A loss keeps its targets as buffers.
    return Candidate(step, result=lambda _: [*target.parameters(), *target.buffers()])


def _one_long_vector(source: nn.Module, target: nn.Module) -> Callable[[], Any]:
    """The floor: each network's parameters are views of one vector, so one operation is enough."""
    vectors = []
    for network in (target, source):
        vectors.append(nn.utils.parameters_to_vector(network.parameters()).detach())
        nn.utils.vector_to_parameters(vectors[-1], network.parameters())
    return partial(vectors[0].lerp_, vectors[1], TAU)


def _polyak_update(source: nn.Module, target: nn.Module) -> Callable[[], Any]:
    from stable_baselines3.common.utils import polyak_update

    # Stable-Baselines3's agents call it in this way, with fresh iterators.
    return lambda: polyak_update(source.parameters(), target.parameters(), TAU)


def memory(width: int, depth: int = 2, **_: Any) -> int:
    """Bytes for about twenty float32 copies of the network: two each, and those of the check."""
    return 20 * 4 * (width + 8) * width * depth


def _soft(width: int, depth: int, **options: Any) -> Callable[[], dict[str, Candidate]]:
    return partial(candidates, width, depth, peers=True, **options)


def _hard() -> dict[str, Candidate]:
    network, contenders = mlp(64, 2), {}
    for name, updater in {"torchrl": objectives.HardUpdate, "rlnb": HardUpdate}.items():
        loss = dqn_loss(network)
        step = updater(loss, value_network_update_interval=1).step
        contenders[name] = _checked(
            step, loss.value_network_params, loss.target_value_network_params
        )
    source, target = deepcopy(network), deepcopy(network)
    contenders["naive"] = _checked(
        lambda: target.load_state_dict(source.state_dict()), source, target
    )
    return contenders


def _within_rounding(expected: list[Tensor], actual: list[Tensor]) -> None:
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=2e-2)


BENCHMARKS = [
    Benchmark("targets/64x2", "Soft update, MLP 64×2", _soft(64, 2), target=10),
    Benchmark("targets/256x2", "Soft update, MLP 256×2", _soft(256, 2), target=6),
    Benchmark("targets/64x32", "Soft update, MLP 64×32", _soft(64, 32), target=7),
    Benchmark("targets/1024x4", "Soft update, MLP 1024×4", _soft(1024, 4), target=1.2),
    Benchmark("targets/hard", "Hard update, MLP 64×2, a step that copies", _hard),
    *(
        Benchmark(
            f"targets/bfloat16-{width}x{depth}",
            f"Soft update, MLP {width}×{depth} in bfloat16",
            _soft(width, depth, dtype=torch.bfloat16),
            check=_within_rounding,
        )
        for width, depth in [(64, 2), (1024, 4)]
    ),
    Benchmark(
        "targets/frozen",
        "Soft update, MLP 1024×4, all but the last layer frozen",
        _soft(1024, 4, frozen_body=True),
    ),
]
if find_spec("stable_baselines3"):
    _title = "Soft update, MLP 64×2, against Stable-Baselines3"
    BENCHMARKS.insert(1, Benchmark("targets/sb3", _title, _soft(64, 2), target=4, baseline="sb3"))
