"""Lesson 13: one script, `td3.py`, taken from stock TorchRL to rlnb a line at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlnb import lab
from rlnb.lessons.case_study import td3
from rlnb.lessons.case_study._exercises import (
    EXERCISES,
    norm_exercise,
    parted_exercise,
    repay_exercise,
)
from rlnb.lessons.case_study._versions import Run, Script, same_weights, stock, verdict

__all__ = [
    "BENCHMARKS",
    "EXERCISES",
    "Script",
    "memory",
    "norm_exercise",
    "parted_exercise",
    "plot_attempts",
    "ported",
    "repay_exercise",
    "same_weights",
    "stock",
    "stock_and_ported",
    "td3",
    "verdict",
]


def ported() -> Script:
    """The script as the lesson leaves it."""
    return (
        stock()
        .edit("    def update(", "    @rlnb.capture\n    def update(")
        .edit("= Collector(", "= rlnb.Collector(")
        .edit("test_env.rollout(", "rlnb.rollout(test_env, ")
        .edit("lr=1e-3)", "lr=1e-3, fused=True)")
    )


def stock_and_ported(width: int = 256, updates: int = 8) -> dict[str, lab.Candidate]:
    """One turn of each version, checked by the weights that it saves."""

    def candidate(run: Run) -> lab.Candidate:
        return lab.Candidate(run.turn, result=lambda _: run.weights())

    versions = {"torchrl": stock(), "rlnb": ported()}
    return {name: candidate(v.start(width=width, updates=updates)) for name, v in versions.items()}


def memory(width: int, updates: int) -> int:
    """Bytes, for two scripts: three networks with targets, gradients, moments and tapes."""
    return 2 * 3 * 8 * width * width * 4


def plot_attempts(attempts: Sequence[Mapping[str, Any]]) -> Any:
    """For each change: the gain that was measured, beside what the profile had said."""
    figure, axes = lab.figure(height=1.2 + 0.45 * len(attempts))
    rows = range(len(attempts))
    measured, low, high, expected, ceiling = (
        [attempt[key] for attempt in attempts]
        for key in ("measured", "low", "high", "expected", "ceiling")
    )
    gains = [gain - 1 for gain in measured]
    axes.barh(rows, gains, 0.5, left=1, color=lab.colour("rlnb"), label="measured")
    axes.hlines(rows, low, high, color="black", linewidth=1, label="95% interval")
    axes.plot(expected, rows, "D", color=lab.colour("naive"), label="expected")
    axes.plot(ceiling, rows, "|", color=lab.colour("floor"), markersize=16, mew=2, label="ceiling")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(rows, [attempt["change"] for attempt in attempts])
    axes.set_xlabel("gain of the whole script, over the version before")
    axes.grid(visible=False, axis="y")
    axes.invert_yaxis()
    axes.legend(frameon=False, fontsize=9, loc="lower right")
    return figure


BENCHMARKS = [
    lab.Benchmark(
        "case-study/td3",
        "Lesson 13's TD3 script (256×2, batch 256), one turn; default Adam against fused",
        stock_and_ported,
        check=same_weights,
        seconds=4,
    )
]
