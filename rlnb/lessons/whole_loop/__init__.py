"""Lesson 9: real agents, trained with stock TorchRL and with each technique switched on.

`python -m rlnb.lessons.whole_loop` checks that they learn, profiles them, and draws the headline.
"""

from rlnb.lab.profiler._phases import StackReader
from rlnb.lab.profiler._samplers import best_sampler, sample_by_timer
from rlnb.lessons.whole_loop._agent import (
    ALL_TECHNIQUES,
    TECHNIQUES,
    Agent,
    evaluate,
    greedy_return,
    load_checkpoint,
    make_agent,
    save_checkpoint,
    train,
)
from rlnb.lessons.whole_loop._benchmarks import BENCHMARKS, floor, same_outcome, weights
from rlnb.lessons.whole_loop._exercises import (
    EXERCISES,
    FAST_TRAINING,
    NEEDED_SPEEDUP,
    SHARES_AFTER,
    slow_training,
)
from rlnb.lessons.whole_loop._experiments import (
    dqn_candidates,
    dqn_memory,
    one_at_a_time,
    profile_of,
    speedups_alone,
)
from rlnb.lessons.whole_loop._figures import plot_curves, plot_gains, plot_remains
from rlnb.lessons.whole_loop._learning import Curve, learn
from rlnb.lessons.whole_loop._live import LiveCurves
from rlnb.lessons.whole_loop._tasks import ALL_TASKS, DQN, PPO, RECURRENT, SAC, SAC_256, TASKS, Task

__all__ = [
    "ALL_TASKS",
    "ALL_TECHNIQUES",
    "BENCHMARKS",
    "DQN",
    "EXERCISES",
    "FAST_TRAINING",
    "NEEDED_SPEEDUP",
    "PPO",
    "RECURRENT",
    "SAC",
    "SAC_256",
    "SHARES_AFTER",
    "TASKS",
    "TECHNIQUES",
    "Agent",
    "Curve",
    "LiveCurves",
    "StackReader",
    "Task",
    "best_sampler",
    "dqn_candidates",
    "dqn_memory",
    "evaluate",
    "floor",
    "greedy_return",
    "learn",
    "load_checkpoint",
    "make_agent",
    "one_at_a_time",
    "plot_curves",
    "plot_gains",
    "plot_remains",
    "profile_of",
    "same_outcome",
    "sample_by_timer",
    "save_checkpoint",
    "slow_training",
    "speedups_alone",
    "train",
    "weights",
]
