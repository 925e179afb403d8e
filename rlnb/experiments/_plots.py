"""Learning curves and final scores, each saying what it rests on."""

from textwrap import fill, shorten
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rlnb.experiments._statistics import mean_interval
from rlnb.experiments._tables import NO_INTERVAL, Groups, aligned, scores
from rlnb.lab._style import figure, literal

# Okabe and Ito's, which readers with colour blindness can tell apart.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_MOST_LABELS = 16


def plot(groups: Groups, metric: str, x: str | None, seeds: bool, confidence: float) -> Figure:
    runs = [run for runs in groups.values() for run in runs]
    has_curves = any(len(run.series(metric, x)[0]) > 1 for run in runs if run.traceback is None)
    if has_curves:
        canvas, counts = _curves(groups, metric, x, seeds, confidence)
    else:
        canvas, counts = _scores(groups, metric, confidence)
    shape = "Bands" if has_curves else "Bars"
    notes = [f"{shape}: {100 * confidence:g}% intervals of the mean."] if max(counts) > 1 else []
    notes += [f"{NO_INTERVAL.capitalize()}."] if 1 in counts else []
    if failed := sum(run.traceback is not None for run in runs):
        notes.append(f"Failed runs left out: {failed}.")
    if has_curves and len(groups) > _MOST_LABELS:
        notes.append(f"{len(groups)} settings, dark to light; `select` picks some.")
    canvas.supxlabel(fill(" ".join(notes), 110), fontsize=8, color="#555555", x=0.01, ha="left")
    return canvas


def _curves(
    groups: Groups, metric: str, x: str | None, seeds: bool, confidence: float
) -> tuple[Figure, list[int]]:
    curves = [aligned(runs, metric, x) for runs in groups.values()]
    counts = [np.isfinite(values).sum(0) for _, values in curves]
    most = [int(count.max(initial=0)) for count in counts]
    if any(len(set(count)) > 1 for count in counts):
        canvas, (top, bottom) = figure(rows=2, width=8, height=4, sharex=True, height_ratios=[4, 1])
        bottom.set(ylabel="runs", ylim=(-0.1 * max(most), 1.15 * max(most)))
        bottom.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    else:
        canvas, top = figure(width=8, height=3.4)
        bottom = top
    lines = []
    for (axis, values), count, colour in zip(curves, counts, _colours(len(groups)), strict=True):
        mean, low, high = mean_interval(values, confidence)
        lines += top.plot(axis, mean, color=colour, marker="." if len(axis) <= 25 else None)
        if seeds:
            paths = [np.column_stack([axis, row]) for row in values]
            top.add_collection(LineCollection(paths, color=colour, linewidth=0.6, alpha=0.45))
        top.fill_between(axis, low, high, color=colour, alpha=0.16, linewidth=0)
        if bottom is not top:
            bottom.plot(axis, count, color=colour, drawstyle="steps-mid", alpha=0.7)
    _limit(top, np.concatenate([values[np.isfinite(values)] for _, values in curves]))
    top.set_ylabel(literal(metric))
    bottom.set_xlabel(literal(x or "row"))
    if len(groups) <= _MOST_LABELS:
        labels = [_label(label, count) for label, count in zip(groups, most, strict=True)]
        canvas.legend(lines, labels, loc="outside right upper", frameon=False, fontsize=9)
    return canvas, most


def _limit(axes: Any, values: np.ndarray) -> None:
    """Where two runs are left, the band is so wide that it would flatten every curve."""
    if len(values) and (room := np.ptp(values) / 2):
        low, high = axes.get_ylim()
        axes.set_ylim(max(low, values.min() - room), min(high, values.max() + room))


def _scores(groups: Groups, metric: str, confidence: float) -> tuple[Figure, list[int]]:
    canvas, axes = figure(height=min(1.2 + 0.4 * len(groups), 30))
    values = [scores(runs, metric) for runs in groups.values()]
    for place, (each, colour) in enumerate(zip(values, _colours(len(groups)), strict=True)):
        mean, low, high = mean_interval(each, confidence)
        axes.plot(each, np.full(len(each), place + 0.2), ".", color=colour, alpha=0.5)
        axes.plot([low, high], [place, place], color=colour, linewidth=2)
        axes.plot(mean, place, "o", color=colour)
    counts = [len(each) for each in values]
    axes.set_yticks(range(len(groups)), map(_label, groups, counts))
    axes.set(xlabel=literal(metric), ylim=(len(groups) - 0.4, -0.5))
    return canvas, counts


def _label(label: str, runs: int) -> str:
    text = f"{shorten(label, 120, placeholder=' …')} ({runs}\xa0run{'s' * (runs != 1)})"
    return literal(fill(text, 32))


def _colours(count: int) -> list[Any]:
    if count <= len(_COLOURS):
        return _COLOURS[:count]
    return list(colormaps["viridis"](np.linspace(0, 0.95, count)))
