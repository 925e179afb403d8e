"""The networks that several lessons train or time."""

from typing import Any

from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal

__all__ = ["mlp", "tanh_normal_actor"]


def mlp(
    inputs: int, outputs: int, width: int, depth: int = 2, activation: type[nn.Module] = nn.ReLU
) -> MLP:
    """`depth` hidden layers of `width` units each."""
    return MLP(inputs, outputs, num_cells=[width] * depth, activation_class=activation)


def tanh_normal_actor(body: nn.Module, **options: Any) -> ProbabilisticActor:
    """SAC's actor. `body` gives two numbers for each action; `options` go to the actor."""
    network = nn.Sequential(body, NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        **options,
    )
