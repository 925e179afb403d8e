"""Noisy layers, cached parametrizations, bare RNNs, time limits, and targets that were loaded."""

import copy

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torchrl import objectives
from torchrl.envs import GymEnv, InitTracker, StepCounter, TransformedEnv
from torchrl.modules import MLP, Actor, NoisyLinear, QValueActor, ValueOperator

import rlnb
from tests.stored.runs import gaussian_actor

pytestmark = pytest.mark.filterwarnings("ignore")


class Subclass(rlnb.DQNLoss):
    """It takes the general path."""


BOTH_PATHS = pytest.mark.parametrize("kind", [rlnb.DQNLoss, Subclass])


def dqn(network, kind=rlnb.DQNLoss):
    return kind(QValueActor(network, action_space="one_hot"), action_space="one_hot")


def steps(name="CartPole-v1"):
    env = TransformedEnv(GymEnv(name), StepCounter(3)).append_transform(InitTracker())
    return env.rollout(8, break_when_any_done=False)


@BOTH_PATHS
def test_a_noisy_layer_is_noisy_while_it_trains(kind):
    layer, batch = NoisyLinear(4, 2), steps()
    loss = dqn(layer, kind)
    loss(batch.copy())["loss"].backward()
    assert torch.allclose(layer.weight_sigma.grad, layer.weight_mu.grad * layer.weight_epsilon)
    assert layer.weight_sigma.grad.any() and layer.weight is layer.weight_mu
    plain = dqn(copy.deepcopy(layer), objectives.DQNLoss)
    torch.testing.assert_close(loss.eval()(batch.copy())["loss"], plain(batch.copy())["loss"])


@pytest.mark.parametrize("kind", [objectives.TD3Loss, type("Own", (objectives.TD3Loss,), {})])
def test_each_critic_has_its_own_weight_under_parametrize_cached(kind):
    def network(inputs):
        made = MLP(inputs, 1, num_cells=[4])
        parametrizations.weight_norm(made[0])
        return made

    critic, batch = ValueOperator(network(4), ["observation", "action"]), steps("Pendulum-v1")
    loss = rlnb.non_functional(kind(Actor(network(3)), critic, bounds=(-1, 1), policy_noise=0))
    for weight in loss.parameters():
        weight.data.add_(torch.randn_like(weight))
    expected = loss(batch.copy())
    with parametrize.cached():
        torch.testing.assert_close(loss(batch.copy()).to_dict(), expected.to_dict())
        assert parametrize._cache_enabled == 1


class Bare(nn.Module):
    def __init__(self, over_frames=False):
        super().__init__()
        self.rnn, self.over_frames = (
            nn.LSTM(1 if over_frames else 4, 2, batch_first=True),
            over_frames,
        )

    def forward(self, x):
        return self.rnn(x[..., None])[0][:, -1] if self.over_frames else self.rnn(x)[0]


@BOTH_PATHS
def test_a_bare_rnn_may_not_cross_a_reset(kind):
    loss, batch = dqn(Bare(), kind), steps()
    with pytest.raises(RuntimeError, match="LSTMModule"):
        loss(batch)
    assert loss(batch[:3])["loss"].isfinite()
    assert dqn(Bare(over_frames=True), kind)(batch[:4])["loss"].isfinite()


@BOTH_PATHS
@pytest.mark.parametrize("estimator", ["TD0", "TDLambda"])
def test_a_time_limit_bootstraps_without_the_terminated_flag(kind, estimator):
    loss, batch = dqn(nn.Linear(4, 2), kind), steps()
    loss.make_value_estimator(objectives.ValueEstimators[estimator])
    bare = batch.exclude(("next", "terminated"))
    assert loss(bare)["loss"] == loss(batch)["loss"] and "terminated" not in bare["next"]


@pytest.mark.parametrize("kind", [rlnb.DQNLoss, objectives.DQNLoss])
@pytest.mark.parametrize(("sync", "keeps"), [(None, True), (False, True), (True, False)])
def test_an_updater_keeps_loaded_targets(kind, sync, keeps):
    saved, resumed = (dqn(nn.Linear(4, 2), kind) for _ in range(2))
    next(saved.parameters()).data.add_(1)
    resumed.load_state_dict(saved.state_dict())
    rlnb.SoftUpdate(resumed, tau=0.1, sync=sync)
    expected = saved.target_value_network_params if keeps else saved.value_network_params
    assert (resumed.target_value_network_params == expected).all()


def test_untouched_targets_follow_a_source_that_was_loaded():
    loss = dqn(layer := nn.Linear(4, 2))
    layer.load_state_dict(nn.Linear(4, 2).state_dict())
    rlnb.HardUpdate(loss)
    assert (loss.target_value_network_params == loss.value_network_params).all()


def test_the_headline_tells_a_loop_over_critics_from_one_product():
    def headline(*layers):
        critic = ValueOperator(nn.Sequential(nn.Linear(3, 1), *layers))
        loss = rlnb.TD3Loss(Actor(nn.Linear(3, 1)), critic, bounds=(-1, 1))
        return str(rlnb.explain(loss)).splitlines()[0]

    assert headline() == "TD3Loss takes the fast path."
    assert headline(nn.PReLU()) == "TD3Loss takes the fast path, but calls its critics one by one."


def test_an_update_that_views_its_actor_is_replayed():
    critic = ValueOperator(MLP(5, 1, num_cells=[4]), ["observation", "action", "extra"])
    loss = rlnb.REDQLoss(gaussian_actor(GymEnv("Pendulum-v1")), critic, num_qvalue_nets=3)
    extra = TensorDict(extra=torch.ones(8, 1), next={"extra": torch.ones(8, 1)}, batch_size=8)
    batch = steps("Pendulum-v1").update(extra)
    update = rlnb.capture(lambda batch: loss(batch)["loss_qvalue"].detach())
    for _ in range(6):
        update(batch.clone())
    assert rlnb.explain(update).facts["replayed"], rlnb.explain(update)
