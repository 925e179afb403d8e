"""Small networks, and every TorchRL loss that has targets."""

from copy import deepcopy

import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import objectives
from torchrl.data import OneHot
from torchrl.modules import DistributionalQValueActor, QMixer, QValueActor, ValueOperator
from torchrl.objectives import deprecated, multiagent

from tests.losses import builders as shared
from tests.losses.builders import ACT, OBS, gaussian_actor, mlp, q_critic


def small(*extra):
    return nn.Sequential(nn.Linear(OBS, 4), *extra, nn.Tanh(), nn.Linear(4, ACT))


def q_actor(network=None):
    return QValueActor(network or small(), in_keys=["observation"], action_space="one_hot")


def dqn(network=None, **options):
    return objectives.DQNLoss(q_actor(network), action_space="one_hot", **options)


def modules(network=None):
    network = network or small()
    return {"source": network, "target": deepcopy(network)}


def _value():
    return ValueOperator(mlp(OBS, 1))


def _distributional():
    actor = DistributionalQValueActor(mlp(OBS, (3, ACT)), torch.arange(3.0), spec=OneHot(ACT))
    return objectives.DistributionalDQNLoss(actor, gamma=0.9)


def _qmixer():
    mixer = TensorDictModule(QMixer((OBS,), 4, 2, "cpu"), ["chosen", "state"], ["total"])
    return multiagent.QMixerLoss(q_actor(), mixer, action_space="one_hot")


def _named(name, **options):
    def make():
        networks, defaults = shared.arguments(name)
        return getattr(objectives, name)(*networks, **defaults | options)

    return make


LOSSES = {name: _named(name) for name in shared.ALL if name != "CrossQLoss"} | {
    "SAC, delayed actor": _named("SACLoss", delay_actor=True),
    "SAC, value network": lambda: objectives.SACLoss(gaussian_actor(), q_critic(), _value()),
    "SAC, listed critics": lambda: objectives.SACLoss(gaussian_actor(), [q_critic(), q_critic()]),
    "DDPG": lambda: objectives.DDPGLoss(shared.deterministic_actor(), q_critic(), delay_actor=True),
    "DistributionalDQN": _distributional,
    "DiscreteCQL": lambda: objectives.DiscreteCQLLoss(q_actor(), action_space="one_hot"),
    "QMixer": _qmixer,
    "PPO": lambda: objectives.ClipPPOLoss(gaussian_actor(), _value(), delay_actor=True),
    "Reinforce": lambda: objectives.ReinforceLoss(gaussian_actor(), _value(), delay_value=True),
    "DreamerV3Value": lambda: objectives.DreamerV3ValueLoss(
        _value(), slow_critic_regularization=1.0
    ),
    "REDQ, deprecated": lambda: deprecated.DoubleREDQLoss_deprecated(gaussian_actor(), q_critic()),
}


def seeded(make):
    torch.manual_seed(0)
    return make()


def train(module, seed=0):
    """Move every trainable parameter, as an optimizer would."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn(parameter.shape, generator=generator).to(parameter))


def state(module):
    named = [*module.named_parameters(), *module.named_buffers()]
    return {name: tensor.detach().clone() for name, tensor in named}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_follows(updater, source, target):
    """One step takes every live target a share τ of the way to its live source."""
    train(source)
    before, goal = state(target), state(source)
    assert any(not torch.equal(before[name], goal[name]) for name in goal)
    updater.step()
    expected = {name: before[name].lerp(goal[name], updater.tau) for name in goal}
    torch.testing.assert_close(state(target), expected)
    assert_equal(state(source), goal)


def sides(loss):
    return loss.value_network_params, loss.target_value_network_params
