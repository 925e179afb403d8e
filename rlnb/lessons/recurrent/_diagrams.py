"""Pictures of how a batch is laid out, drawn from rlnb's own layouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from rlnb import lab
from rlnb.losses.recurrent import Layout, Unrolled

_SHADES = ["#88CCEE", "#DDCC77", "#CC99BB", "#99DDBB", "#EEAA88", "#BBBBEE"]
_EMPTY = "", "#f2f2f2"

Cell = tuple[str, str]  # its text and its colour


def draw_arrangements(x: Tensor, is_init: Tensor) -> Any:
    """A small batch of numbers as it is stored, padded, and in lanes. Each episode has a colour."""
    layout = Layout.of(is_init, x.shape[1])
    episode = np.repeat(np.arange(len(layout)), layout.lengths)
    pairs = zip(x.flatten().tolist(), episode, strict=True)
    cells = [(f"{value:g}", _SHADES[number % len(_SHADES)]) for value, number in pairs]

    rows = [cells[start : start + x.shape[1]] for start in range(0, len(cells), x.shape[1])]
    episodes = [cells[s : s + n] for s, n in zip(layout.starts, layout.lengths, strict=True)]
    padded = [row + [_EMPTY] * (layout.lengths.max() - len(row)) for row in episodes]
    plan = layout.plan(np.zeros(len(layout), bool))
    (block,) = plan.blocks
    lanes = [[[*cells, _EMPTY][n] for n in lane] for lane in plan.step_of_cell.view(block).T]

    panels = {"as stored": rows, "padded": padded, "in lanes": lanes}
    widths = [len(grid[0]) for grid in panels.values()]
    figure, axes = lab.figure(3, width=8.4, height=0.5 + 0.33 * len(padded), width_ratios=widths)
    for panel, (name, grid) in zip(axes, panels.items(), strict=True):
        _draw_cells(panel, grid, height=len(padded))
        panel.set_title(f"{name}: {len(grid) * len(grid[0])} cells", fontsize=10)
    return lab.picture(figure, "Diagram: three arrangements of one batch")


def draw_histories(episode: Any) -> Any:
    """The cue that each pass of a critic reads in one episode of cue recall."""
    root, following = episode["observation"], episode["next", "observation"]
    layout = Layout.of(episode["is_init"], len(episode))
    joined = Unrolled(layout, layout, episode.batch_size).join(root, following)[0]
    passes = {
        "the critic reads": (root, 0),
        'a target on "next" reads': (following, 1),
        "an unrolled target reads": (joined, 0),
    }
    grid = [[None] * skip + [_cue_cell(step) for step in steps] for steps, skip in passes.values()]
    figure, axes = lab.figure(width=7.5, height=2.0)
    _draw_cells(axes, grid, height=len(grid))
    for row, name in enumerate(passes):
        axes.text(-0.7, row, name, ha="right", va="center", fontsize=9)
    for step in range(len(joined)):
        axes.text(step, -0.65, f"$o_{{{step}}}$", ha="center", fontsize=10)
    axes.set_title("The cue in each observation", fontsize=10, pad=22)
    return lab.picture(figure, "Diagram: the cue in each history")


def _cue_cell(observation: Tensor) -> Cell:
    cue = int(observation[0])
    return (f"{cue:+}".replace("-", "−"), _SHADES[1]) if cue else ("0", _EMPTY[1])


def _draw_cells(axes: Any, grid: Sequence[Sequence[Cell | None]], height: int) -> None:
    for row, cells in enumerate(grid):
        for column, cell in enumerate(cells):
            if cell is not None:
                text, shade = cell
                axes.bar(column, 0.9, 0.94, row - 0.45, color=shade, edgecolor="#999", lw=0.6)
                axes.text(column, row, text, ha="center", va="center", fontsize=9)
    axes.set(xlim=(-0.6, max(map(len, grid)) - 0.4), ylim=(height - 0.4, -0.6))
    axes.set_axis_off()
