"""Two small envs, and two policies."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase
from torchrl.modules import ProbabilisticActor

from rlnb.lessons.networks import mlp, tanh_normal_actor


class Drift(EnvBase):
    """A batch of points that the action pushes about: a few tensor operations a step.

    Each episode ends at a step with probability ``hazard``.
    """

    def __init__(
        self, batch: int = 32, size: int = 3, hazard: float = 0.0, device: Any = None
    ) -> None:
        super().__init__(batch_size=[batch], device=device)
        self.size, self.hazard = size, hazard
        self.observation_spec = Composite(observation=Unbounded((batch, size)), shape=[batch])
        self.action_spec = Bounded(-1.0, 1.0, (batch, 1))
        self.reward_spec = Unbounded((batch, 1))

    def _set_seed(self, seed: int | None) -> None:
        """It draws from torch's global generator."""

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        position = torch.randn(*self.batch_size, self.size, device=self.device)
        return TensorDict({"observation": position}, self.batch_size)

    def move(self, position: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        position = 0.9 * position + 0.1 * action
        return position, -position[:, :1].abs(), torch.rand_like(action) < self.hazard

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        position, reward, done = self.move(tensordict["observation"], tensordict["action"])
        entries = {"observation": position, "reward": reward, "done": done, "terminated": done}
        return TensorDict(entries, self.batch_size)


class Tally(EnvBase):
    """Adds up its actions. With ``in_place`` it keeps the sum in one tensor, as simulators do."""

    def __init__(self, in_place: bool = False) -> None:
        super().__init__()
        self.observation_spec = Composite(observation=Unbounded((1,)))
        self.action_spec = Unbounded((1,))
        self.reward_spec = Unbounded((1,))
        self.in_place, self.total = in_place, torch.zeros(1)

    def _set_seed(self, seed: int | None) -> None:
        """Nothing here is random."""

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        self.total = torch.zeros(1)
        return TensorDict(observation=self.total)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        action = tensordict["action"]
        self.total = self.total.add_(action) if self.in_place else self.total + action
        return TensorDict(observation=self.total, reward=torch.zeros(1))


def make_policy(width: int = 64, inputs: int = 3, device: Any = None) -> TensorDictModule:
    """An MLP with two hidden layers, from the observation to one action."""
    network = mlp(inputs, 1, width, activation=nn.Tanh).to(device)
    return TensorDictModule(network, in_keys=["observation"], out_keys=["action"])


def make_actor(bound: float = 2.0, return_log_prob: bool = True) -> ProbabilisticActor:
    """A stochastic actor, as PPO has it: an MLP 64×2 gives a normal, which tanh squashes."""
    bounds = {"low": -bound, "high": bound}
    body = mlp(3, 2, width=64, activation=nn.Tanh)
    return tanh_normal_actor(body, distribution_kwargs=bounds, return_log_prob=return_log_prob)
