"""Lesson 9: three real agents, trained with stock TorchRL and with each technique switched on.

`python -m rlnb.lessons.whole_loop` checks that they learn.
"""

from rlnb.lessons.whole_loop._agent import (
    TECHNIQUES,
    Agent,
    evaluate,
    load_checkpoint,
    make_agent,
    save_checkpoint,
    train,
)
from rlnb.lessons.whole_loop._benchmarks import (
    BENCHMARKS,
    loop_candidates,
    same_outcome,
    stint,
    stint_candidate,
)
from rlnb.lessons.whole_loop._exercises import EXERCISES, NEEDED_SPEEDUP, SHARES_AFTER
from rlnb.lessons.whole_loop._figures import plot_curves, plot_gains, save_headline
from rlnb.lessons.whole_loop._learning import Curve, learn, learning_check
from rlnb.lessons.whole_loop._live import LiveCurves
from rlnb.lessons.whole_loop._tasks import DQN, RECURRENT, SAC, TASKS, Task

__all__ = [
    "BENCHMARKS",
    "DQN",
    "EXERCISES",
    "NEEDED_SPEEDUP",
    "RECURRENT",
    "SAC",
    "SHARES_AFTER",
    "TASKS",
    "TECHNIQUES",
    "Agent",
    "Curve",
    "LiveCurves",
    "Task",
    "evaluate",
    "learn",
    "learning_check",
    "load_checkpoint",
    "loop_candidates",
    "make_agent",
    "plot_curves",
    "plot_gains",
    "same_outcome",
    "save_checkpoint",
    "save_headline",
    "stint",
    "stint_candidate",
    "train",
]
