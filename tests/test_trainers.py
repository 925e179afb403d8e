"""A captured trainer ends on the weights, logs and checkpoints of the plain one."""

import numpy as np
import pytest
import torch
from torchrl import objectives
from torchrl.data import LazyTensorStorage
from torchrl.envs import RewardSum
from torchrl.modules import ValueOperator
from torchrl.trainers import Trainer, trainers
from torchrl.trainers.algorithms import PPOTrainer, SACTrainer, TD3Trainer
from torchrl.trainers.algorithms.td3 import TD3OptimizationStepper

import rlnb
from tests.stored import runs

pytestmark = pytest.mark.filterwarnings("ignore")
COMMON = {"total_frames": 32, "frame_skip": 1, "optim_steps_per_batch": 6, "progress_bar": False}


def collector(env, actor):
    env = env.append_transform(RewardSum(["reward"], ["reward_sum"]))
    env.set_seed(0)
    return rlnb.Collector(env, actor, frames_per_batch=16, total_frames=32, capture=False)


def buffer():
    storage = LazyTensorStorage(50)
    return rlnb.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=storage, batch_size=8)


def by_hand(kind=Trainer, **options):
    env, actor, _, _ = runs.dqn()
    loss = objectives.DQNLoss(actor, action_space="one_hot", delay_value=False)
    options |= {"loss_module": loss, "optimizer": torch.optim.Adam(loss.parameters())}
    return kind(collector=collector(env, actor), **COMMON, **options)


def sac():
    env, actor, _, _ = runs.cql()
    loss = objectives.SACLoss(actor, runs.critic())
    return SACTrainer(
        collector=collector(env, actor),
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        replay_buffer=buffer(),
        target_net_updater=objectives.SoftUpdate(loss, tau=0.1),
        clip_norm=0.5,
        **COMMON,
    )


def td3():
    env, actor, _, _ = runs.td3()
    loss = objectives.TD3Loss(actor, runs.critic(), bounds=(-1, 1))
    parts = loss.actor_network_params, loss.qvalue_network_params
    optimizers = [torch.optim.Adam(part.parameters()) for part in parts]
    return TD3Trainer(
        collector=collector(env, actor),
        loss_module=loss,
        optimization_stepper=TD3OptimizationStepper(*optimizers),
        replay_buffer=buffer(),
        target_net_updater=objectives.SoftUpdate(loss, tau=0.1),
        **COMMON,
    )


def ppo():
    env, actor, _, _ = runs.ppo()
    loss = objectives.ClipPPOLoss(actor, ValueOperator(runs.mlp(3, 1)))
    optimizer = torch.optim.Adam(loss.parameters())
    return PPOTrainer(
        collector=collector(env, actor), loss_module=loss, optimizer=optimizer, **COMMON
    )


def with_a_hook_on_the_terms():
    trainer = by_hand()
    trainer.register_op("process_loss", lambda batch, terms: terms.set("loss", 3 * terms["loss"]))
    return trainer


def train(make, captured):
    torch.manual_seed(0)
    np.random.seed(0)
    trainer, logged = make(), []
    if captured:
        assert rlnb.capture_trainer(trainer) is trainer
    trainer.register_op("post_optim_complete_log", lambda _, terms: logged.append(terms.to_dict()))
    saved = []
    trainer.register_op("shutdown", lambda: saved.extend(trainer.state_dict()))
    trainer.train()
    return trainer, (logged, list(trainer.loss_module.parameters())), saved


def assert_trains_alike(make):
    (_, expected, keys), (trainer, actual, saved) = train(make, False), train(make, True)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert saved == keys and len(actual[0]) == 2
    return rlnb.explain(trainer)


@pytest.mark.parametrize(
    "make",
    [
        by_hand,
        lambda: by_hand(clip_grad_norm=False, clip_norm=0.01),
        lambda: by_hand(optimization_stepper=trainers.DefaultOptimizationStepper(["loss"])),
        with_a_hook_on_the_terms,
        sac,
        td3,
        ppo,
    ],
)
def test_the_step_is_replayed(make):
    explanation = assert_trains_alike(make)
    assert explanation.fast and explanation.facts["replayed"] >= 4, explanation


def test_a_hook_that_keeps_what_it_sees_is_called_between_every_loss_and_its_step():
    seen = []

    def make():
        trainer = by_hand()
        bias = list(trainer.loss_module.parameters())[-1]
        trainer.register_op("post_loss", lambda batch: seen.append(bias.sum().item()))
        return trainer

    assert not assert_trains_alike(make).fast
    assert len(seen) == 24 and seen[:12] == seen[12:]


def test_a_limit_that_changes_is_followed():
    def make():
        trainer = by_hand(clip_norm=1.0)
        trainer.register_op("post_steps", lambda: setattr(trainer, "clip_norm", 1e-9))
        return trainer

    assert_trains_alike(make)


class Twice(trainers.DefaultOptimizationStepper):
    def step(self, trainer, sub_batch):
        super().step(trainer, sub_batch)
        return super().step(trainer, sub_batch)


def test_an_unknown_stepper_runs_unchanged_and_is_named():
    (reason,) = assert_trains_alike(lambda: by_hand(optimization_stepper=Twice())).reasons
    assert reason.where == "Twice"


def test_a_method_that_is_replaced_later_is_called(monkeypatch):
    trainer, calls = rlnb.capture_trainer(by_hand()), []
    monkeypatch.setattr(trainers.OptimizerHook, "_grad_clip", lambda *_: calls.append(1) or 0.0)
    trainer.train()
    assert len(calls) == 12 and rlnb.explain(trainer).reasons[0].where == "OptimizerHook._grad_clip"


def test_a_checkpoint_of_a_captured_trainer_loads_into_a_plain_one():
    trainer, states = rlnb.capture_trainer(td3()), []
    trainer.register_op("shutdown", lambda: states.append(trainer.state_dict()))
    trainer.train()
    resumed = td3()
    resumed.optimization_stepper.load_state_dict(states[0]["optimization_stepper"])
    assert resumed.optimization_stepper.state_dict()["update_counter"] == 12


def test_what_is_not_a_captured_trainer():
    assert "capture_trainer" in rlnb.explain(by_hand()).reasons[0].cure
    with pytest.raises(TypeError, match="For a function"):
        rlnb.capture_trainer(print)
