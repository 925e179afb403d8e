"""The networks that the workloads train or time, and random batches for them."""

from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.data import Bounded
from torchrl.modules import (
    MLP,
    GRUModule,
    LSTMModule,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)

FEATURES, ACTIONS = 16, 4
RNN_MODULES = {"LSTM": LSTMModule, "GRU": GRUModule}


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


def make_policy(width: int = 64, inputs: int = 3, device: Any = None) -> TensorDictModule:
    """An MLP with two hidden layers, from the observation to one action."""
    network = mlp(inputs, 1, width, activation=nn.Tanh).to(device)
    return TensorDictModule(network, in_keys=["observation"], out_keys=["action"])


def make_actor(bound: float = 2.0, return_log_prob: bool = True) -> ProbabilisticActor:
    """A stochastic actor, as PPO has it: an MLP 64×2 gives a normal, which tanh squashes."""
    bounds = {"low": -bound, "high": bound}
    body = mlp(3, 2, width=64, activation=nn.Tanh)
    return tanh_normal_actor(body, distribution_kwargs=bounds, return_log_prob=return_log_prob)


class CustomCritic(nn.Module):
    """An MLP behind a `forward` of the user's own, which rlnb can call but cannot look into."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*mlp(FEATURES + ACTIONS, 1, width))

    def forward(self, observation: Tensor, action: Tensor) -> Tensor:
        return self.layers(torch.cat([observation, action], -1))


def sac_networks(width: int, custom: bool = False) -> tuple[nn.Module, nn.Module]:
    """A squashed Gaussian actor and a critic of observation and action."""
    actor = tanh_normal_actor(mlp(FEATURES, 2 * ACTIONS, width), spec=Bounded(-1, 1, (ACTIONS,)))
    critic = CustomCritic(width) if custom else mlp(FEATURES + ACTIONS, 1, width)
    return actor, ValueOperator(critic, in_keys=["observation", "action"])


def td3_networks(width: int) -> tuple[nn.Module, nn.Module]:
    body = nn.Sequential(mlp(FEATURES, ACTIONS, width), nn.Tanh())
    return TensorDictModule(body, ["observation"], ["action"]), sac_networks(width)[1]


def dqn_network(width: int) -> nn.Module:
    return QValueActor(mlp(FEATURES, ACTIONS, width), action_space="categorical")


def state_keys(name: str, cell: str) -> list[str]:
    return [f"{name}_h", f"{name}_c"] if cell == "LSTM" else [f"{name}_h"]


def recurrent_networks(
    width: int, cell: str = "LSTM", python_based: bool = False
) -> tuple[nn.Module, nn.Module]:
    """An actor and a critic for discrete actions, each an RNN and an MLP."""

    def network(name: str, out_key: str) -> TensorDictSequential:
        states = state_keys(name, cell)
        rnn = RNN_MODULES[cell](
            input_size=FEATURES,
            hidden_size=width,
            python_based=python_based,
            in_keys=["observation", *states],
            out_keys=[name, *[("next", key) for key in states]],
        )
        head = TensorDictModule(mlp(width, ACTIONS, width, depth=1), [name], [out_key])
        return TensorDictSequential(rnn, head)

    actor = ProbabilisticActor(
        network("actor", "logits"),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
    )
    return actor, network("critic", "action_value")


def transitions(*shape: int, discrete: bool = False) -> TensorDict:
    """Random transitions. Along the last dimension each goes on from the one before."""
    observations = torch.randn(*shape[:-1], shape[-1] + 1, FEATURES)
    done = torch.rand(*shape, 1) < 0.05
    entries: dict[str, Any] = {
        "observation": observations[..., :-1, :].contiguous(),
        "action": torch.randint(ACTIONS, shape) if discrete else torch.rand(*shape, ACTIONS) - 0.5,
        "next": {
            "observation": observations[..., 1:, :].contiguous(),
            "reward": torch.randn(*shape, 1),
            "done": done,
            "terminated": done.clone(),
        },
    }
    return TensorDict(entries, shape)


def sequences(
    batch: int, steps: int, resets: float = 0.0, width: int | None = None, cell: str = "LSTM"
) -> TensorDict:
    """Rows of steps, of which the fraction `resets` end an episode.

    With a `width` it stores the states of the actor and the critic, and marks the resets under
    "next" as well. TorchRL's targets are then right, so both libraries compute the same loss.
    """
    data = transitions(batch, steps, discrete=True)
    done = torch.rand(batch, steps, 1) < resets
    is_init = done.roll(1, 1)
    data["observation"] = torch.where(
        is_init, torch.randn(batch, steps, FEATURES), data["observation"]
    )
    data["is_init"] = is_init
    data["next"].update({"done": done, "terminated": done.clone(), "is_init": is_init.clone()})
    if width is not None:
        for key in state_keys("actor", cell) + state_keys("critic", cell):
            after = torch.rand(batch, steps, 1, width) - 0.5
            data[key] = after.roll(1, 1) * ~is_init.unsqueeze(-1)
            data["next", key] = after
    return data
