"""Lesson 10: a tape as a picture, and what compiling an update costs."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any

import torch

from rlnb import lab
from rlnb.benchmarks.updates import captured_learner, learner, make_batch

_FIRST_CALLS = 6  # within which every contender has recorded and compiled

_COLOURS = {
    "matrix product": "#000000",
    "other arithmetic": "#0072B2",
    "view": "#cccccc",
    "empty tensor or copy": "#E69F00",
    "value read by Python": "#CC3311",
}
_PER_ROW = 50


def _kind_of(kernel: Any) -> str:
    op, _, _, result = kernel
    name = op.overloadpacket.__name__
    if op.is_view:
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


def _prepared(agent: str, batch: int) -> Iterator[tuple[str, Any, float]]:
    """Each contender, and the time that its first calls took."""
    contenders = {
        "torchrl": lambda: learner(agent).update,
        "rlnb.capture": lambda: captured_learner(agent).update,
        "torch.compile": lambda: torch.compile(learner(agent).update),
        "rlnb.capture, compile=True": lambda: captured_learner(agent, compile=True).update,
    }
    for name, make in contenders.items():
        update, data = make(), make_batch(agent, batch)
        started = perf_counter()
        for _ in range(_FIRST_CALLS):
            update(data)
        yield name, lambda update=update, data=data: update(data), perf_counter() - started


def compiling_costs(agent: str = "SAC", batch: int = 256) -> list[dict[str, str]]:
    """A row for each way to run the update. The two that compile take about a minute each."""
    prepared = list(_prepared(agent, batch))
    # The `compiled/` benchmarks check these results. torch.compile draws other random numbers.
    race = lab.compare({name: run for name, run, _ in prepared}, check=False, seconds=3, threads=1)
    rows = []
    for name, _, first_calls in prepared:
        saved = race.seconds("torchrl") - race.seconds(name)
        extra = max(0.0, first_calls - prepared[0][2])
        rows.append(
            {
                "update": name,
                "time to prepare": f"{extra:.1f} s",
                "one update": f"{1e3 * race.seconds(name):.2f} ms",
                "speed-up": f"{race.speedup(name):.2f}×",
                "updates to repay": f"{math.ceil(extra / saved):,}" if saved > 0 else "",
            }
        )
    return rows


class CompileRace(lab.ButtonPanel):
    """`compiling_costs` behind a button."""

    def __init__(self) -> None:
        import ipywidgets as widgets

        self.agent = widgets.Dropdown(options=["DQN", "PPO", "SAC"], description="agent")
        super().__init__([self.agent], "Compile and race")
        self.show("Nothing has been compiled yet.")

    def work(self) -> None:
        agent, batch = self.agent.value, 256 if self.agent.value == "SAC" else 64
        self.say(f"Compiling {agent} in two ways. This takes a minute or two the first time.")
        title = f"One {agent} update, batch {batch}"
        self.show(str(lab.table(compiling_costs(agent, batch), title).html))

    def __repr__(self) -> str:
        return "A button that races torch.compile"
