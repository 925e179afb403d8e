"""Lesson 11: numbered steps, and pictures of a ring and a sum tree."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rlnb import lab
from rlnb.replay._trees import SumTree

_EPISODE_COLOURS = ["#BBDDEE", "#F5D9A8", "#CDE6C7", "#E8CCE0"]


def numbered(first: int, stop: int, episode_length: int = 100) -> TensorDict:
    """The steps from `first` to `stop`, each of which says when it happened."""
    time = torch.arange(first, stop)
    return TensorDict(time=time, episode=time // episode_length, batch_size=len(time))


def memory(rows: int, width: int = 8, batch_size: int = 256) -> int:
    """Bytes for the data, the contenders' buffers and their batches."""
    return (8 * width + 40) * (5 * rows + 12 * batch_size)


def draw_ring(buffer: Any) -> Any:
    """A buffer's rows around a circle, with the entry "time" in each, coloured by episode."""
    capacity, rows = buffer.storage.max_size, buffer[:]
    times, ids = rows["time"].tolist(), rows["episode"].tolist()
    figure, axes = lab.figure(width=5, height=3.6)
    colours = [_EPISODE_COLOURS[episode % 4] for episode in ids] + ["white"] * (capacity - len(ids))
    wedges = {"width": 0.42, "edgecolor": "#555555"}
    axes.pie([1] * capacity, colors=colours, startangle=90, counterclock=False, wedgeprops=wedges)

    def at(row: float, radius: float) -> tuple[float, float]:
        angle = 2 * np.pi * row / capacity
        return radius * np.sin(angle), radius * np.cos(angle)

    centred = {"ha": "center", "va": "center"}
    for row in range(capacity):
        axes.text(*at(row + 0.5, 1.2), f"row {row}", color="#555555", size=8, **centred)
    for row, time in enumerate(times):
        axes.text(*at(row + 0.5, 0.79), f"t={time}", size=10, **centred)
    cursor = buffer.write_count % capacity
    arrow = {"arrowstyle": "-|>", "color": "#D55E00", "linewidth": 2}
    axes.annotate("next\nwrite", at(cursor, 0.58), (0, 0), arrowprops=arrow, **centred)
    axes.plot(*zip(at(cursor, 0.58), at(cursor, 1.0), strict=True), color="#D55E00", linewidth=3)
    return lab.picture(figure, "The ring")


def draw_sum_tree(tree: SumTree, mass: float) -> Any:
    """A small tree with a single root, its rows laid end to end, and the way down to `mass`."""
    figure, (top, line) = lab.figure(rows=2, width=7.5, height=4.2, height_ratios=[4, 1])
    (found,) = tree.find(np.array([mass / tree.total()]))
    leaves, green = tree.levels[0], lab.colour("rlnb")
    for depth, level in enumerate(tree.levels):
        span = tree.fan_out**depth
        for node, value in enumerate(level):
            x, on_path = (node + 0.5) * span, found // span == node
            if depth + 1 < len(tree.levels):
                parent = (node // tree.fan_out + 0.5) * span * tree.fan_out
                style = {"color": green, "lw": 3} if on_path else {"color": "#AAAAAA", "lw": 1}
                top.plot([x, parent], [depth, depth + 1], zorder=1, **style)
            box = {"boxstyle": "round,pad=0.4", "fc": "#CDEBDD" if on_path else "white"}
            top.text(x, depth, f"{value:g}", ha="center", va="center", bbox=box)
            if on_path:
                left = mass - leaves[: node * span].sum()
                side, align = (1, "left") if node % tree.fan_out else (-1, "right")  # off the line
                label = {"color": "#006B4D", "size": 9, "ha": align}
                top.text(x + 0.22 * side, depth + 0.25, f"mass {left:g}", **label)
    for row, (value, end) in enumerate(zip(leaves, leaves.cumsum(), strict=True)):
        top.text(row + 0.5, -0.45, f"row {row}", ha="center", color="#555555", size=8)
        if value:
            colour = "#CDEBDD" if row == found else "white"
            line.barh(0, value, left=end - value, color=colour, edgecolor="#555555")
            line.text(end - value / 2, 0, str(row), ha="center", va="center", size=9)
    line.axvline(mass, color=green, linewidth=2)
    line.set(xlim=(0, tree.total()), yticks=[], xticks=np.unique([0, *leaves.cumsum()]))
    line.set_xlabel("The rows laid end to end, each as long as its priority")
    line.grid(False)
    top.set(xlim=(0, len(leaves)), ylim=(-0.6, len(tree.levels) - 0.6))
    top.axis("off")
    return lab.picture(figure, "A sum tree")
