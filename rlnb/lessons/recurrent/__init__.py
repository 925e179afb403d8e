"""Workloads, benchmarks and exercises for the lesson on recurrent losses."""

from functools import partial

from rlnb.lab import Benchmark
from rlnb.lessons.recurrent._diagrams import draw_arrangements, draw_histories
from rlnb.lessons.recurrent._exercises import (
    burn_in_exercise,
    history_exercise,
    speed_exercise,
    time_exercise,
)
from rlnb.lessons.recurrent._recall import Run, plot_runs, train
from rlnb.lessons.recurrent._resets import (
    across_resets,
    across_resets_bytes,
    by_rlnb,
    by_torchrl,
    packed,
    padded,
)
from rlnb.lessons.recurrent._slices import dqn_on_slices
from rlnb.losses.recurrent._kernels import _with_reset_steps

__all__ = [
    "BENCHMARKS",
    "EXERCISES",
    "RESET_STEPS",
    "Run",
    "across_resets",
    "across_resets_bytes",
    "burn_in_exercise",
    "by_rlnb",
    "by_torchrl",
    "dqn_on_slices",
    "draw_arrangements",
    "draw_histories",
    "history_exercise",
    "packed",
    "padded",
    "plot_runs",
    "speed_exercise",
    "time_exercise",
    "train",
]

RESET_STEPS = _with_reset_steps  # the part of rlnb that the lesson shows


def _row(cell: str, percent: int, device: str = "cpu") -> Benchmark:
    prefix, suffix = ("", "") if device == "cpu" else ("cuda-", ", cuDNN")
    return Benchmark(
        f"resets/{prefix}{cell.lower()}-{percent}-percent",
        f"One {cell} 64, 16×64 steps, {percent}% start an episode{suffix}",
        partial(across_resets, percent / 100, cell=cell, device=device),
        device=device,
        seconds=4.0,
    )


BENCHMARKS = [
    _row("LSTM", 2),
    _row("LSTM", 20),
    _row("GRU", 2),
    _row("LSTM", 2, "cuda"),
    _row("GRU", 2, "cuda"),
]

EXERCISES = [time_exercise, history_exercise, burn_in_exercise, speed_exercise]
