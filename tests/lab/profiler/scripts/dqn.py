"""DQN in stock TorchRL, in one file."""

import torch
from tensordict.nn import TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, HardUpdate

import rlnb

torch.manual_seed(0)
env, test_env = GymEnv("CartPole-v1"), GymEnv("CartPole-v1")
env.set_seed(0)
test_env.set_seed(1)
actor = QValueActor(MLP(4, 2, num_cells=[16]), spec=env.action_spec)
explore = EGreedyModule(env.action_spec, annealing_num_steps=200)
policy = TensorDictSequential(actor, explore)
collector = Collector(env, policy, frames_per_batch=16, total_frames=256)
buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100), batch_size=16)
loss = DQNLoss(actor, action_space="one_hot")
updater = HardUpdate(loss, value_network_update_interval=3)
optimizer = torch.optim.Adam(loss.parameters())


def update(batch):
    optimizer.zero_grad()
    loss(batch)["loss"].backward()
    optimizer.step()
    updater.step()


frames = 0
with rlnb.profile(interval=0.0005) as profile:
    for data in collector:
        frames += len(data)
        buffer.extend(data)
        explore.step(len(data))
        for _ in range(3):
            update(buffer.sample())
    frames += len(test_env.rollout(200, actor, break_when_any_done=False))
collector.shutdown()
