"""The tasks: their networks, losses and hyper-parameters, all in stock TorchRL."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import gymnasium
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import EnvBase, GymEnv, GymWrapper
from torchrl.modules import (
    EGreedyModule,
    ProbabilisticActor,
    QValueActor,
    ValueOperator,
)
from torchrl.objectives import ClipPPOLoss, DQNLoss, LossModule, SACLoss

import rlnb
from rlnb.benchmarks import cue_recall
from rlnb.benchmarks.networks import mlp, tanh_normal_actor
from rlnb.seeding import seeded

EPSILON_END, EPSILON_FRAMES = 0.1, 3000
FIRST_ALPHA = 0.3
LAMBDA, CLIP, CRITIC_WEIGHT, ENTROPY_WEIGHT, MAX_GRADIENT_NORM = 0.95, 0.2, 0.5, 0.01, 0.5

_TEST_SEED = 1000


class Parts(NamedTuple):
    env: EnvBase
    policy: nn.Module
    loss: LossModule
    exploration: EGreedyModule | None = None
    critic: nn.Module | None = None  # of an agent that estimates advantages


@dataclass(frozen=True)
class Task:
    """An agent and the problem that it learns. A frame is one step of one env."""

    name: str
    title: str
    build: Callable[["Task"], Parts]
    test_env: Callable[[nn.Module], EnvBase]  # for a policy; each member plays one test episode
    bar: float  # the return that counts as having learned the task
    frames: int  # the length of a run that reaches the bar
    short_frames: int  # the lesson's run: about when the return first reaches the bar
    frames_per_batch: int
    batch_size: int
    learning_rate: float
    tau: float
    gamma: float
    random_frames: int = 0  # collected with random actions, before any update
    updates_per_batch: int = 1
    width: int = 64  # of each hidden layer
    vmap: bool = False  # whether TorchRL's loss maps over its critics with vmap
    functional: bool = True  # whether TorchRL's PPO swaps its weights in at each call

    @property
    def algorithm(self) -> str:
        return self.name.partition("-")[0]

    @property
    def on_policy(self) -> bool:
        return self.algorithm == "ppo"

    @property
    def epochs(self) -> int:
        """How often an on-policy agent goes through each batch."""
        return self.updates_per_batch * self.batch_size // self.frames_per_batch

    def test(self, policy: nn.Module) -> float:
        """The mean return on fixed episodes. Training goes on as if this had not been called."""
        with seeded(_TEST_SEED):
            env = self.test_env(policy)
            env.set_seed(_TEST_SEED)
            return rlnb.evaluate(env, policy, episodes=env.numel()).mean().item()

    def frames_for(self, updates: int) -> int:
        """The frames in which the agent makes about that many updates: one batch at least."""
        return max(1, updates // self.updates_per_batch) * self.frames_per_batch


def epsilon(frames: int) -> float:
    """How often DQN acts at random, after that many frames."""
    return max(EPSILON_END, 1 - (1 - EPSILON_END) * frames / EPSILON_FRAMES)


def build_dqn(task: Task) -> Parts:
    env = GymEnv("CartPole-v1", categorical_action_encoding=True)
    actor = QValueActor(mlp(4, 2, task.width), in_keys=["observation"], spec=env.action_spec)
    exploration = EGreedyModule(env.action_spec, 1.0, EPSILON_END, EPSILON_FRAMES)
    loss = DQNLoss(actor, action_space="categorical", loss_function="l2")
    return Parts(env, TensorDictSequential(actor, exploration), loss, exploration)


def build_sac(task: Task) -> Parts:
    env = GymEnv("Pendulum-v1")
    actor = tanh_normal_actor(
        mlp(3, 2, task.width), spec=env.action_spec, distribution_kwargs={"low": -2.0, "high": 2.0}
    )
    critic = TensorDictModule(
        mlp(4, 1, task.width), ["observation", "action"], ["state_action_value"]
    )
    loss = SACLoss(
        actor, critic, alpha_init=FIRST_ALPHA, loss_function="l2", deactivate_vmap=not task.vmap
    )
    return Parts(env, actor, loss)


def build_ppo(task: Task, make_env: Callable[[], EnvBase] | None = None) -> Parts:
    env = make_env() if make_env else GymEnv("CartPole-v1", categorical_action_encoding=True)
    actor = ProbabilisticActor(
        TensorDictModule(mlp(4, 2, task.width), ["observation"], ["logits"]),
        in_keys=["logits"],
        spec=env.action_spec,
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    critic = ValueOperator(mlp(4, 1, task.width))
    loss = ClipPPOLoss(
        actor,
        critic,
        clip_epsilon=CLIP,
        entropy_coeff=ENTROPY_WEIGHT,
        critic_coeff=CRITIC_WEIGHT,
        loss_critic_type="l2",
        normalize_advantage=True,
        functional=task.functional,
    )
    return Parts(env, actor, loss, critic=critic)


def build_recurrent(task: Task) -> Parts:
    actor, critic = cue_recall.make_actor(task.width), cue_recall.make_critic(task.width)
    loss = cue_recall.make_loss(actor, critic, deactivate_vmap=not task.vmap)
    return Parts(cue_recall.make_env(actor), actor, loss)


def recall_tests(policy: nn.Module) -> EnvBase:
    return cue_recall.make_env(policy, envs=100)


def gymnasium_tests(name: str, policy: nn.Module) -> EnvBase:
    mode = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    envs = gymnasium.make_vec(name, 10, "sync", vector_kwargs=mode)
    return GymWrapper(envs, categorical_action_encoding=True)


DQN = Task(
    "dqn",
    "DQN on CartPole",
    build_dqn,
    partial(gymnasium_tests, "CartPole-v1"),
    bar=195,
    frames=12_000,
    short_frames=4000,
    frames_per_batch=4,
    batch_size=64,
    learning_rate=1e-3,
    tau=0.1,
    gamma=0.99,
    random_frames=500,
)

SAC = Task(
    "sac",
    "SAC on Pendulum",
    build_sac,
    partial(gymnasium_tests, "Pendulum-v1"),
    bar=-250,
    frames=2000,
    short_frames=1350,
    frames_per_batch=1,
    batch_size=256,
    learning_rate=5e-3,
    tau=0.1,
    gamma=0.98,
    random_frames=1000,
    vmap=True,
)

SAC_256 = replace(
    SAC, name="sac-256", title="SAC on Pendulum, 256×2", width=256, learning_rate=1e-3, frames=3000
)

PPO = Task(
    "ppo",
    "PPO on CartPole",
    build_ppo,
    partial(gymnasium_tests, "CartPole-v1"),
    bar=195,
    frames=24 * 512,
    short_frames=8 * 512,
    frames_per_batch=512,
    batch_size=64,
    learning_rate=1e-3,
    tau=0.0,  # it has no target network
    gamma=0.99,
    updates_per_batch=10 * 512 // 64,  # ten epochs
)

RECURRENT = Task(
    "recurrent",
    "Recurrent SAC on cue recall",
    build_recurrent,
    recall_tests,
    bar=0.95,
    frames=10 * cue_recall.ENVS * cue_recall.STEPS,
    short_frames=6 * cue_recall.ENVS * cue_recall.STEPS,
    frames_per_batch=cue_recall.ENVS * cue_recall.STEPS,
    batch_size=cue_recall.BATCH,
    learning_rate=cue_recall.LEARNING_RATE,
    tau=cue_recall.TAU,
    gamma=cue_recall.GAMMA,
    updates_per_batch=cue_recall.UPDATES,
    width=cue_recall.HIDDEN,
)

TASKS = {task.name: task for task in (DQN, SAC, RECURRENT)}  # those that lesson 9 trains
ALL_TASKS = {task.name: task for task in (DQN, PPO, SAC, SAC_256, RECURRENT)}
