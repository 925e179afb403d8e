"""Figures of learning curves, of predicted against measured gains, and of what remains."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rlnb import lab
from rlnb.lab.profiler import PHASES, Profile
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
                width = 5 if (x, name) == ("frames", "torchrl") else 1.7
                style = {"color": lab.colour(name), "lw": width, "alpha": 0.45 if width > 2 else 1}
                (lines[_LABELS[name]],) = panel.plot([], [], **style | {"lw": 2, "alpha": 1})
                for curve in curves:
                    if (curve.task.name, curve.contender) == (task.name, name):
                        # One test alone makes no line, so it gets a dot.
                        marker = "o" if len(curve.returns) == 1 else ""
                        panel.plot(getattr(curve, x), curve.returns, marker=marker, **style)
            panel.set_xlabel(_UNITS[x])
            panel.set_xlim(left=0)
    for panel in axes[:, 0]:
        panel.set_ylabel("test return")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=3, frameon=False)
    return figure


def plot_gains(
    predicted: Mapping[str, Mapping[str, float]], measured: Mapping[str, lab.Comparison]
) -> Any:
    """A panel for each task. `measured[title]` compares the steps that `predicted[title]` names."""
    figure, axes = lab.figure(len(predicted), width=9, height=3.4, squeeze=False, sharey=True)
    for panel, (title, steps) in zip(axes[0], predicted.items(), strict=True):
        comparison, places = measured[title], range(1 + len(steps))
        names = [comparison.baseline, *steps]
        colours = [lab.colour("torchrl")] + [lab.colour("rlnb")] * len(steps)
        bars = panel.bar(places, list(map(comparison.speedup, names)), 0.6, color=colours)
        lows, highs = zip(*map(comparison.interval, names), strict=True)
        panel.vlines(places, lows, highs, color="black", lw=1)
        beside = [place - 0.16 for place in places[1:]]
        (marks,) = panel.plot(beside, list(steps.values()), "D", color="white", mec="black")
        labels = ["stock", *(f"+ {step}" for step in steps)]
        panel.set_xticks(places, labels, rotation=25, ha="right", rotation_mode="anchor")
        panel.set_title(title, fontsize=10)
        panel.grid(visible=False, axis="x")
    axes[0, 0].set_ylabel("whole-loop gain (×)")
    labels = ["measured, with its 95% interval", "predicted"]
    figure.legend([bars[-1], marks], labels, loc="outside lower center", ncols=2, frameon=False)
    return figure


def plot_remains(profiles: Mapping[str, Profile], updates: int) -> Any:
    """The time of each phase, side by side for contenders that each made that many updates."""
    figure, axes = lab.figure(height=3.8)
    thickness = 0.8 / len(profiles)
    for order, (name, profile) in enumerate(profiles.items()):
        places = [place - 0.4 + (order + 0.5) * thickness for place in range(len(PHASES))]
        times = [1e6 * profile.seconds[phase] / updates for phase in PHASES]
        axes.barh(places, times, thickness, color=lab.colour(name), label=_LABELS[name])
    axes.set_yticks(range(len(PHASES)), PHASES)
    axes.set_xlabel("time per update (µs)")
    axes.invert_yaxis()
    axes.grid(visible=False, axis="y")
    axes.legend(frameon=False, loc="lower right")
    return figure
