"""The plots of a comparison and of a sweep."""

import math
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from rlnb.lab._display import format_ratio, format_seconds
from rlnb.lab._statistics import median_interval
from rlnb.lab._style import colours, figure, literal

if TYPE_CHECKING:
    from rlnb.lab._comparison import Comparison
    from rlnb.lab._sweeps import Sweep

Curve = list[tuple[Any, "Comparison"]]

# Variants of one contender share its colour, and differ in line and marker.
_VARIANTS = [("-", "o"), ("--", "s"), (":", "^"), ("-.", "D")]


def plot_comparison(comparison: "Comparison") -> Any:
    """A bar for each median, and a dot for each round, so that the noise is in plain sight."""
    canvas, axes = figure(height=0.75 + 0.38 * len(comparison.names))
    palette = colours(comparison.names)
    longest = max(map(comparison.seconds, comparison.times))
    for position, row in enumerate(comparison.rows()):
        name, seconds = row["candidate"], row["seconds"] or 0.0
        rounds = comparison.times.get(name, [])
        axes.barh(position, seconds, height=0.62, color=palette[name], alpha=0.9)
        spread = position + np.linspace(-0.22, 0.22, len(rounds))
        axes.scatter(rounds, spread, s=5, color="black", alpha=0.45, linewidths=0)
        label = format_seconds(seconds) if rounds else "raised an error"
        if row["speedup"] and name != comparison.baseline:
            label += f"  ({format_ratio(row['speedup'])})"
        edge = min(max(rounds, default=0.0), seconds + 0.1 * longest)
        backing = {"facecolor": "white", "linewidth": 0, "pad": 1}
        axes.text(edge + 0.015 * longest, position, label, va="center", size=9, bbox=backing)
    axes.set_yticks(range(len(comparison.names)), map(literal, comparison.names))
    axes.set_ylim(len(comparison.names) - 0.5, -0.5)
    axes.set_xlim(0, 1.42 * longest)
    axes.grid(False, axis="y")
    axes.xaxis.set_major_formatter(lambda value, _: format_seconds(value) if value else "0")
    axes.locator_params(axis="x", nbins=6)
    axes.set_xlabel("time per call (bar: median; dots: rounds)", fontsize=9)
    return canvas


def plot_sweep(sweep: "Sweep") -> Any:
    """The first parameter runs along the x axis. Each setting of the others gets a panel."""
    parameter, *others = sweep.settings[0]
    curves: dict[str, Curve] = {}
    for setting, comparison in zip(sweep.settings, sweep.comparisons, strict=True):
        label = ", ".join(f"{name} = {setting[name]}" for name in others)
        curves.setdefault(label, []).append((setting[parameter], comparison))
    styles = _line_styles(list(dict.fromkeys(n for c in sweep.comparisons for n in c.names)))

    if others:
        columns = min(3, len(curves))
        rows = math.ceil(len(curves) / columns)
        canvas, _ = figure(columns, rows, 8.4, 0.6 + 2.7 * rows, sharey=True)
        for unused in canvas.axes[len(curves) :]:
            unused.remove()
        panels = [(label, curve, True) for label, curve in curves.items()]
    else:
        canvas, _ = figure(2, 1, 8.4, 3.3)
        panels = [("", curves[""], False), ("", curves[""], True)]

    baselines = list(dict.fromkeys(comparison.baseline for comparison in sweep.comparisons))
    against = baselines[0] if len(baselines) == 1 else "the faster baseline"
    for axes, (label, curve, relative) in zip(canvas.axes, panels, strict=True):
        _draw_curves(axes, curve, styles, relative)
        axes.set_title(literal(label), fontsize=10)
        axes.set_xlabel(literal(parameter))
        if not others or axes.get_subplotspec().is_first_col():
            axes.set_ylabel(literal(f"speed-up over {against}") if relative else "time per call")
    for axes, (_, _, relative) in zip(canvas.axes, panels, strict=True):
        _label_log_axis(axes, relative)
    lines = canvas.axes[0].get_lines()[: len(styles)]
    labels = [literal(name) for name in styles]
    columns = len(labels) if sum(len(label) + 8 for label in labels) < 115 else 3
    canvas.legend(
        lines, labels, loc="outside upper center", ncols=columns, frameon=False, fontsize=9
    )
    if sweep.title:
        canvas.supxlabel(literal(sweep.title), fontsize=10)
    return canvas


def _line_styles(names: list[str]) -> dict[str, dict[str, str]]:
    uses: Counter[str] = Counter()
    styles = {}
    for name, shade in colours(names).items():
        line, marker = _VARIANTS[uses[shade] % len(_VARIANTS)]
        uses[shade] += 1
        styles[name] = {"color": shade, "linestyle": line, "marker": marker}
    return styles


def _draw_curves(axes: Any, curve: Curve, styles: dict[str, Any], relative: bool) -> None:
    values = [value for value, _ in curve]
    logarithmic = all(type(value) in (int, float) and value > 0 for value in values)
    positions = values if logarithmic else range(len(values))
    for name, style in styles.items():
        points = np.array([_estimate(comparison, name, relative) for _, comparison in curve])
        points[~np.isfinite(points) | (points <= 0)] = np.nan
        middle, low, high = points.T
        axes.plot(positions, middle, markersize=4, **style)
        axes.fill_between(positions, low, high, color=style["color"], alpha=0.2, linewidth=0)
    if relative:
        axes.axhline(1, color="black", linewidth=0.6, zorder=1)
    axes.set_xscale("log" if logarithmic else "linear")
    axes.set_yscale("log")
    axes.set_xticks(positions, [f"{v:,}" if type(v) is int else literal(v) for v in values])
    axes.minorticks_off()
    spots = np.sort(np.log(values) if logarithmic else positions)
    widest = max(len(label.get_text()) for label in axes.get_xticklabels())
    if len(spots) > 1 and np.diff(spots).min() * 36 < widest * np.ptp(spots):  # they would touch
        axes.tick_params(axis="x", labelrotation=45)


def _estimate(comparison: "Comparison", name: str, relative: bool) -> tuple[float, float, float]:
    """A median and its interval; a gap in the curve where the candidate raised."""
    if name not in comparison.times or (relative and comparison.baseline not in comparison.times):
        return math.nan, math.nan, math.nan
    if relative:
        return comparison.speedup(name), *comparison.interval(name)
    return comparison.seconds(name), *median_interval(comparison.times[name])


def _label_log_axis(axes: Any, relative: bool) -> None:
    from matplotlib.ticker import LogLocator

    low, high = axes.get_ylim()
    steps = (1,) if high > 500 * low else (1, 2, 5) if high > 5 * low else (1, 1.5, 2, 3, 5, 7)
    axes.yaxis.set_major_locator(LogLocator(subs=steps, numticks=20))
    axes.yaxis.set_major_formatter(lambda y, _: f"{y:,g}×" if relative else format_seconds(y))
