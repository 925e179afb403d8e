"""A small stock TorchRL loop, into any phase of which a delay can be planted."""

import time

import gymnasium as gym
import numpy as np
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymWrapper, Transform, TransformedEnv
from torchrl.modules import QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

DELAY = 0.05


def until_sampled(profile, count=3):
    goal = profile.samples + count
    while profile.samples < goal:
        time.sleep(0.001)


def delay(profile):
    """Sleep between two samples. However busy the machine, all of `DELAY` is then charged here."""
    until_sampled(profile, 2)
    time.sleep(DELAY)
    until_sampled(profile, 2)


class Plant:
    """Delays once, the first time that the armed phase is reached."""

    def __init__(self):
        self.phase = self.profile = None

    def __call__(self, phase):
        if phase and phase == self.phase:
            self.phase = None
            delay(self.profile)


def make_loop(plant):
    """Return the loop as a function, with its loss and its env."""

    class Walk(gym.Env):
        observation_space = gym.spaces.Box(-1, 1, (2,))
        action_space = gym.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return np.zeros(2, np.float32), {}

        def step(self, action):
            plant("env")
            return np.zeros(2, np.float32), 1.0, False, False, {}

    class Slow(Transform):
        def _call(self, data):
            plant("wrapper")
            return data

    class Layer(nn.Linear):
        def forward(self, x):
            plant("loss layers" if torch.is_grad_enabled() else None)
            y = super().forward(x)
            if y.requires_grad:
                y.register_hook(lambda _: plant("backward"))
            return y

    class Explore(nn.Module):
        def forward(self, action):
            plant("policy")
            return action

    class Buffer(ReplayBuffer):
        def sample(self):
            plant("replay buffer")
            return super().sample()

    class Loss(DQNLoss):
        def forward(self, batch):
            plant("loss overhead")
            return super().forward(batch)

    class Updater(SoftUpdate):
        def _step(self, source, target):
            plant("target update")
            super()._step(source, target)

    env = TransformedEnv(GymWrapper(Walk()), Slow())
    actor = QValueActor(Layer(2, 2), in_keys=["observation"], spec=env.action_spec)
    policy = TensorDictSequential(actor, TensorDictModule(Explore(), ["action"], ["action"]))
    collector = Collector(env, policy, frames_per_batch=2, auto_register_policy_transforms=False)
    collector.post_collect_hook = lambda _: plant("collection")
    batches = iter(collector)
    buffer = Buffer(storage=LazyTensorStorage(100), batch_size=4)
    loss = Loss(actor, action_space="one_hot")
    updater = Updater(loss, tau=0.1)
    optimizer = torch.optim.SGD(loss.parameters(), lr=0.01)
    optimizer.register_step_pre_hook(lambda *_: plant("optimizer"))

    def loop():
        buffer.extend(next(batches))
        loss(buffer.sample())["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        updater.step()
        plant("other")

    return loop, loss, env
