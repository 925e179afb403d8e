"""PPO in stock TorchRL, with a schedule and clipped gradients."""

import torch
from sac_parts import make_actor
from torch.optim import Adam
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import MLP, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

import rlnb

torch.manual_seed(0)
env = GymEnv("Pendulum-v1", max_episode_steps=25)
env.set_seed(0)
actor, critic = make_actor(return_log_prob=True), ValueOperator(MLP(3, 1, num_cells=[16]))
collector = Collector(create_env_fn=env, policy=actor, frames_per_batch=40, total_frames=120)
buffer = TensorDictReplayBuffer(
    storage=LazyTensorStorage(40), sampler=SamplerWithoutReplacement(), batch_size=16
)
advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic)
loss = ClipPPOLoss(actor, critic)
optimizer = Adam(loss.parameters(), lr=1e-3)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def update(batch):
    terms = loss(batch)
    optimizer.zero_grad()
    (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
    torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
    optimizer.step()


def learn(data):
    for _ in range(3):
        with torch.no_grad():
            buffer.extend(advantage(data))
        for batch in buffer:
            update(batch)
    schedule.step()


frames = 0
with rlnb.profile(interval=0.0005) as profile:
    for data in collector:
        frames += len(data)
        learn(data)
collector.shutdown()
