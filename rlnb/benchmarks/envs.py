"""The envs that collection is timed on."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl import envs
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import Compose, EnvBase, GymEnv, SerialEnv, TransformedEnv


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


def pendulum() -> EnvBase:
    return GymEnv("Pendulum-v1")


def serial_pendulums(count: int) -> EnvBase:
    """A batch of envs with the transforms of TorchRL's SAC script."""
    bookkeeping = envs.InitTracker(), envs.StepCounter(), envs.DoubleToFloat(), envs.RewardSum()
    return TransformedEnv(SerialEnv(count, pendulum), Compose(*bookkeeping))
