"""Figures of learning curves, and of predicted against measured gains."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from rlnb import lab
from rlnb.lessons.whole_loop._learning import CONTENDERS, Curve
from rlnb.lessons.whole_loop._tasks import Task

_LABELS = {"torchrl": "TorchRL", "rlnb": "with rlnb"}
_UNITS = {"frames": "env steps", "seconds": "training time (s)"}


def plot_curves(
    curves: Collection[Curve], tasks: Collection[Task], against: Sequence[str] = tuple(_UNITS)
) -> Any:
    """A column for each task, and a row for each of "frames" and "seconds" in `against`."""
    figure, axes = lab.figure(
        len(tasks), len(against), 9, 0.6 + 2.2 * len(against), squeeze=False, sharey="col"
    )
    for column, task in zip(axes.T, tasks, strict=True):
        column[0].set_title(task.title, fontsize=10)
        for panel, x in zip(column, against, strict=True):
            lines = {"bar to pass": panel.axhline(task.bar, color="#555", ls=":", lw=1)}
            for name in CONTENDERS:
                # Where the two curves coincide, the wider one still shows beneath.
                width = 3.5 if (x, name) == ("frames", "torchrl") else 1.5
                style = {"color": lab.colour(name), "lw": width, "alpha": 0.85}
                (lines[_LABELS[name]],) = panel.plot([], [], **style | {"lw": 2})
                for curve in curves:
                    if (curve.task.name, curve.contender) == (task.name, name):
                        panel.plot(getattr(curve, x), curve.returns, **style)
            panel.set_xlabel(_UNITS[x])
            panel.set_xlim(left=0)
    for panel in axes[:, 0]:
        panel.set_ylabel("test return")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=3, frameon=False)
    return figure


def gain(curves: Collection[Curve], task: Task) -> float:
    """How many times sooner rlnb finished a whole run of the task: the median over seeds."""
    own = {(c.contender, c.seed): c.seconds[-1] for c in curves if c.task.name == task.name}
    return median(own["torchrl", seed] / own[name, seed] for name, seed in own if name == "rlnb")


def save_headline(curves: Collection[Curve], path: str | Path) -> None:
    """Write a PNG of return against seconds, from the runs of the learning check."""
    tasks = list({curve.task.name: curve.task for curve in curves}.values())
    figure = plot_curves(curves, tasks, ["seconds"])
    for panel, task in zip(figure.axes, tasks, strict=True):
        title = f"{task.title}\nthe same steps, {gain(curves, task):.1f}× as fast"
        panel.set_title(title, fontsize=10)
    Path(path).write_bytes(lab.picture(figure).png or b"")


def plot_gains(predicted: Mapping[str, Mapping[str, float]], measured: Mapping[str, Any]) -> Any:
    """A panel for each task. `measured[title]` compares the steps that `predicted[title]` names."""
    figure, axes = lab.figure(len(predicted), width=9, height=3.2, squeeze=False, sharey=True)
    for panel, (title, steps) in zip(axes[0], predicted.items(), strict=True):
        comparison, places = measured[title], range(len(steps))
        gains = [comparison.speedup(step) for step in steps]
        colours = [lab.colour("torchrl")] + [lab.colour("rlnb")] * (len(steps) - 1)
        bars = panel.bar(places, gains, 0.6, color=colours)
        lows, highs = zip(*map(comparison.interval, steps), strict=True)
        panel.vlines(places, lows, highs, color="black", lw=1)
        (marks,) = panel.plot(places, list(steps.values()), "D", color="#D55E00", mec="white")
        panel.set_xticks(places, list(steps), rotation=25, ha="right", rotation_mode="anchor")
        panel.set_title(title, fontsize=10)
        panel.grid(visible=False, axis="x")
    axes[0, 0].set_ylabel("whole-loop gain (×)")
    labels = ["measured, with its 95% interval", "predicted"]
    figure.legend([bars[-1], marks], labels, loc="outside lower center", ncols=2, frameon=False)
    return figure
