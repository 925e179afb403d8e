"""One look for every figure, and one colour for each contender."""

import re
from collections.abc import Iterable
from itertools import cycle
from typing import Any
from zlib import crc32

from rlnb.lab._display import Shown

# Colours from Okabe and Ito, and from Paul Tol, which readers with colour blindness can tell apart.
_CONTENDERS = {
    "naive": "#E69F00",
    "torchrl": "#0072B2",
    "rlnb": "#009E73",
    "floor": "#777777",
    "sb3": "#CC79A7",
    "sbx": "#332288",
}
_SPARE = ["#882255", "#56B4E9", "#D55E00", "#000000", "#999933"]


def _contender(name: str) -> str:
    return re.split(r"[^a-z0-9]", name.lower())[0]


def colour(name: str) -> str:
    """The colour of a contender, chosen by the first word of its name."""
    return _CONTENDERS.get(_contender(name)) or _SPARE[crc32(name.encode()) % len(_SPARE)]


def colours(names: Iterable[str]) -> dict[str, str]:
    """Colours for one figure, in which names that are not contenders must not collide."""
    spare = cycle(_SPARE)
    return {name: _CONTENDERS.get(_contender(name)) or next(spare) for name in names}


def literal(text: Any) -> str:
    """Stop matplotlib from reading a user's text as mathematics."""
    return str(text).replace("$", r"\$")


def figure(
    columns: int = 1, rows: int = 1, width: float = 7, height: float = 3, **options: Any
) -> tuple[Any, Any]:
    """A matplotlib figure and its axes, as from `pyplot.subplots`, but outside pyplot's state."""
    from rlnb.lab._canvas import Canvas

    canvas = Canvas(figsize=(width, height), layout="constrained", facecolor="white")
    axes = canvas.subplots(rows, columns, **options)
    for panel in canvas.axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(color="#e6e6e6", linewidth=0.7)
        panel.set_axisbelow(True)
        panel.tick_params(labelsize=9)
    return canvas, axes


def picture(figure: Any, caption: str = "Figure") -> Shown:
    """Render a figure as a cell output. The caption is its plain-text form."""
    from rlnb.lab._canvas import render

    png, width = render(figure)
    return Shown(caption, png=png, width=width)
