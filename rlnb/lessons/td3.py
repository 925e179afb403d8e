"""TD3 on Pendulum, in stock TorchRL."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torch.optim import Adam
from torch.optim.lr_scheduler import LinearLR
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import EnvBase, GymEnv, InitTracker, ObservationNorm, RewardSum, SerialEnv
from torchrl.modules import MLP, AdditiveGaussianModule, TanhModule, ValueOperator
from torchrl.objectives import SoftUpdate, TD3Loss


def make_env(copies: int, seed: int) -> EnvBase:
    env = SerialEnv(copies, partial(GymEnv, "Pendulum-v1"))
    scale = ObservationNorm(0.0, torch.tensor([1, 1, 1 / 8]), in_keys=["observation"])
    for transform in (scale, InitTracker(), RewardSum()):
        env = env.append_transform(transform)
    env.set_seed(seed)
    return env


def train(checkpoint: Path, width: int = 256, updates: int = 8) -> Iterator[dict[str, float]]:
    """Collect, learn, evaluate and save, over and over. Yield what a logger would get."""
    torch.manual_seed(0)
    env, test_env = make_env(4, seed=0), make_env(1, seed=1)
    spec = env.action_spec_unbatched
    mlp = partial(MLP, out_features=1, num_cells=[width, width], activation_class=nn.ReLU)
    actor = TensorDictSequential(
        TensorDictModule(mlp(in_features=3), ["observation"], ["action"]),
        TanhModule(["action"], spec=spec),
    )
    critic = ValueOperator(mlp(in_features=4), in_keys=["observation", "action"])
    explorer = TensorDictSequential(actor, AdditiveGaussianModule(spec, std=0.3))

    collector = Collector(env, explorer, frames_per_batch=32)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100_000), batch_size=256)
    loss = TD3Loss(actor, critic, action_spec=spec, loss_function="l2")
    updater = SoftUpdate(loss, tau=0.02)
    actor_optimizer = Adam(loss.actor_network_params.values(True, True), lr=1e-3)
    critic_optimizer = Adam(loss.qvalue_network_params.values(True, True), lr=1e-3)
    schedules = [LinearLR(each, 1.0, 0.3, 300) for each in (actor_optimizer, critic_optimizer)]

    def update(batch: TensorDict, actor_too: bool) -> Tensor:
        critic_loss, _ = loss.value_loss(batch)
        critic_optimizer.zero_grad()
        critic_loss.backward()
        critic_optimizer.step()
        if actor_too:
            actor_loss, _ = loss.actor_loss(batch)
            actor_optimizer.zero_grad()
            actor_loss.backward()
            actor_optimizer.step()
            updater.step()
        return critic_loss.detach()

    for data in collector:
        buffer.extend(data.reshape(-1))
        losses = [update(buffer.sample(), number % 2 == 1) for number in range(updates)]
        for schedule in schedules:
            schedule.step()
        with torch.no_grad():
            test = test_env.rollout(16, actor)
        torch.save(loss.state_dict(), checkpoint)
        reward = test["next", "reward"].mean().item()
        yield {"critic loss": torch.stack(losses).mean().item(), "test reward": reward}
