"""Stable-Baselines3 and SBX, its JAX version, at the hyper-parameters of a task.

They share one interface. Neither has a recurrent off-policy agent.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from torch import nn

from rlnb.benchmarks import tasks
from rlnb.benchmarks.agents import CAPACITY
from rlnb.benchmarks.tasks import Task

Peer = tuple[Any, Callable[[int], Any]]  # the model, and a call that trains it for more frames


def make_sb3(task: Task) -> Peer:
    options = {"activation_fn": nn.ReLU, "optimizer_kwargs": {"fused": True}}
    return _make(import_module("stable_baselines3"), task, options)


def make_sbx(task: Task) -> Peer:
    jax = import_module("jax")
    # Each result is needed at once, so handing the work to another thread only adds a wait.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    return _make(import_module("sbx"), task, {"activation_fn": jax.nn.relu})


def _make(library: Any, task: Task, policy_options: dict[str, Any]) -> Peer:
    shared = {
        "learning_rate": task.learning_rate,
        "batch_size": task.batch_size,
        "gamma": task.gamma,
        "policy_kwargs": {"net_arch": [task.width] * 2, **policy_options},
        "device": "cpu",
        "seed": 0,
    }
    off_policy = shared | {
        "buffer_size": CAPACITY,
        "learning_starts": task.random_frames,
        "tau": task.tau,
        "train_freq": task.frames_per_batch,
        "gradient_steps": task.updates_per_batch,
    }
    if task.algorithm == "ppo":
        model = library.PPO(
            "MlpPolicy",
            "CartPole-v1",
            n_steps=task.frames_per_batch,
            n_epochs=task.epochs,
            gae_lambda=tasks.LAMBDA,
            clip_range=tasks.CLIP,
            ent_coef=tasks.ENTROPY_WEIGHT,
            vf_coef=tasks.CRITIC_WEIGHT,
            max_grad_norm=tasks.MAX_GRADIENT_NORM,
            **shared,
        )
    elif task.algorithm == "sac":
        alpha = f"auto_{tasks.FIRST_ALPHA}"
        model = library.SAC("MlpPolicy", "Pendulum-v1", ent_coef=alpha, **off_policy)
    else:
        model = library.DQN(
            "MlpPolicy", "CartPole-v1", target_update_interval=task.frames_per_batch, **off_policy
        )
        # Its own schedule follows the length of each call to `learn`, not the frames so far.
        model.exploration_schedule = lambda _: tasks.epsilon(model.num_timesteps)
    # Without a logger of its own, each call to `learn` makes one, and a folder for it.
    model.set_logger(import_module("stable_baselines3.common.logger").Logger(None, []))
    return model, lambda frames: model.learn(frames, reset_num_timesteps=False)
