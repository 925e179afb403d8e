"""A tape as a picture: one square for each kernel, in the order of the calls."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rlnb import lab
from rlnb.lessons.recording._exercises import only_makes_a_view

_COLOURS = {
    "matrix product": "#000000",
    "other arithmetic": "#0072B2",
    "view": "#cccccc",
    "empty tensor or copy": "#E69F00",
    "value read by Python": "#CC3311",
}
_PER_ROW = 50


def _kind_of(kernel: Any) -> str:
    op, args, _, result = kernel
    name = op.overloadpacket.__name__
    if only_makes_a_view(op, args, result):
        return "view"
    if isinstance(result, (int, float)):
        return "value read by Python"
    if name.endswith("mm"):
        return "matrix product"
    is_moving = any(word in name for word in ("empty", "clone", "copy"))
    return "empty tensor or copy" if is_moving else "other arithmetic"


def draw_tape(phases: Mapping[str, Sequence[Any]], title: str) -> Any:
    """Each phase is a list of `(op, args, kwargs, result)`, and starts a new row."""
    squares, starts, row = [], {}, 0.0
    for phase, kernels in phases.items():
        starts[f"{phase} ({len(kernels)})"] = row
        squares += [(n % _PER_ROW, row + n // _PER_ROW, _kind_of(k)) for n, k in enumerate(kernels)]
        row = squares[-1][1] + 1.6
    figure, axes = lab.figure(width=8, height=1 + 0.14 * row)
    counts = Counter(kind for _, _, kind in squares)
    for kind, colour in _COLOURS.items():
        places = [(x, y) for x, y, each in squares if each == kind]
        if places:
            label = f"{kind} ({counts[kind]})"
            axes.scatter(*zip(*places, strict=True), s=52, c=colour, marker="s", lw=0, label=label)
    axes.set(xticks=[], xlim=(-1, _PER_ROW), ylim=(row - 0.8, -0.8))
    axes.set_yticks(list(starts.values()), list(starts))
    axes.set_title(title, fontsize=10)
    axes.grid(False)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return lab.picture(figure, title)
