"""The envs that collection is timed on."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl import envs
from torchrl.data import Bounded, Categorical, Composite, Unbounded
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


class TorchCartPole(EnvBase):
    """The cart and pole of Barto, Sutton and Anderson, with the constants of CartPole-v1."""

    def __init__(self) -> None:
        super().__init__()
        self.observation_spec = Composite(observation=Unbounded(4), age=Unbounded(1))
        self.action_spec = Categorical(2)
        self.reward_spec = Unbounded(1)
        flags = ("done", "terminated", "truncated")
        self.done_spec = Composite({name: Categorical(2, (1,), dtype=torch.bool) for name in flags})

    def _set_seed(self, seed: int | None) -> None:
        """It draws from torch's global generator."""

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        return TensorDict(observation=0.1 * torch.rand(4) - 0.05, age=torch.zeros(1))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        state = tensordict["observation"]
        _, speed, angle, spin = state.unbind()
        sin, cos = angle.sin(), angle.cos()
        push = (20.0 * tensordict["action"] - 10 + 0.05 * spin * spin * sin) / 1.1
        turning = (9.8 * sin - cos * push) / (2 / 3 - 0.05 / 1.1 * cos * cos)
        rates = torch.stack([speed, push - 0.05 / 1.1 * turning * cos, spin, turning])
        state, age = state + 0.02 * rates, tensordict["age"] + 1
        fallen, is_old = (state[:1].abs() > 2.4) | (state[2:3].abs() > 0.2094), age >= 500
        flags = {"done": fallen | is_old, "terminated": fallen, "truncated": is_old}
        return TensorDict(observation=state, age=age, reward=torch.ones(1), **flags)
