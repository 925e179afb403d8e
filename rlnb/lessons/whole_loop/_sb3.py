"""Stable-Baselines3 at the hyper-parameters of a task. It has no recurrent off-policy agent."""

from collections.abc import Callable
from typing import Any

from rlnb.lessons.whole_loop._agent import CAPACITY
from rlnb.lessons.whole_loop._tasks import EPSILON_END, EPSILON_FRAMES, FIRST_ALPHA, Task


def make_sb3(task: Task) -> tuple[Any, Callable[[int], Any]]:
    """The model, and a function that trains it for a number of frames more."""
    import stable_baselines3 as sb3

    shared = {
        "learning_rate": task.learning_rate,
        "buffer_size": CAPACITY,
        "learning_starts": task.random_frames,
        "batch_size": task.batch_size,
        "tau": task.tau,
        "gamma": task.gamma,
        "train_freq": task.frames_per_batch,
        "gradient_steps": task.updates_per_batch,
        "policy_kwargs": {"net_arch": [task.width] * 2, "optimizer_kwargs": {"fused": True}},
        "device": "cpu",
        "seed": 0,
    }
    if task.name == "sac":
        model = sb3.SAC("MlpPolicy", "Pendulum-v1", ent_coef=f"auto_{FIRST_ALPHA}", **shared)
    else:
        model = sb3.DQN(
            "MlpPolicy", "CartPole-v1", target_update_interval=task.frames_per_batch, **shared
        )
        # Its own schedule follows the length of each call to `learn`, not the frames so far.
        model.exploration_schedule = lambda _: max(
            EPSILON_END, 1 - (1 - EPSILON_END) * model.num_timesteps / EPSILON_FRAMES
        )
    # Without a logger of its own, each call to `learn` makes one, and a folder for it.
    model.set_logger(sb3.common.logger.Logger(None, []))
    return model, lambda frames: model.learn(frames, reset_num_timesteps=False)
