"""Lesson 9: each technique alone and in turn, their figures, and curves that grow on the page."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from html import escape
from itertools import product
from time import perf_counter
from typing import Any

import rlnb
from rlnb import lab
from rlnb.benchmarks.agents import TECHNIQUES, Agent, backward
from rlnb.benchmarks.learning import CONTENDERS, learn
from rlnb.benchmarks.loops import same_outcome, training
from rlnb.benchmarks.profiles import quick_to_start, warm_agent
from rlnb.benchmarks.tasks import DQN, Task
from rlnb.lab import Candidate, Comparison
from rlnb.lab.profiler import PHASES, Profile

_LABELS = {"torchrl": "TorchRL", "rlnb": "with rlnb"}
Curves = dict[tuple[str, str], list[dict[str, float]]]  # rows, by the task's name and the library

_UNITS = {"frames": "env steps", "seconds": "training time (s)"}
_DRAWING_SHARE = 0.1  # of the wall time, at most
_LENGTHS = {"short": None, "full": 1, "three times as long": 3}  # in units of `Task.frames`


def speedups_alone(task: Task) -> dict[str, float]:
    """By technique: how many times faster its own line of the loop runs, timed by itself."""

    def lines(agent: Agent) -> dict[str, Candidate]:
        batch = agent.buffer.sample()
        return {
            "SoftUpdate": Candidate(agent.updater.step),
            "collect": Candidate(partial(next, agent.batches)),
            "non_functional": Candidate(lambda: backward(agent.loss(batch))),
        }

    stock, fast = lines(warm_agent(task, ())), lines(warm_agent(task, TECHNIQUES))
    pairs = {name: {"torchrl": stock[name], "rlnb": fast[name]} for name in TECHNIQUES}
    return {
        name: rlnb.compare(pair, check=False, seconds=0.1).speedup("rlnb")
        for name, pair in pairs.items()
    }


def one_at_a_time(task: Task) -> Comparison:
    """Time the whole loop: stock, and then with each of `TECHNIQUES` added to those before it."""
    task = quick_to_start(task)
    steps = {
        name: training(task, TECHNIQUES[:count], updates=4)
        for count, name in enumerate(["torchrl", *TECHNIQUES])
    }
    return rlnb.compare(steps, check=same_outcome, seconds=0.7, title=task.title)


def dqn_candidates(
    width: int = 64, batch_size: int = 64, steps_per_update: int = 4
) -> dict[str, Candidate]:
    """One update of DQN on CartPole, and the env steps before it."""
    task = replace(DQN, width=width, batch_size=batch_size, frames_per_batch=steps_per_update)
    task = replace(task, random_frames=steps_per_update)
    return {"torchrl": training(task, (), 1), "rlnb": training(task, TECHNIQUES, 1)}


def memory(width: int, batch_size: int, steps_per_update: int) -> int:
    """Bytes for two agents: weights, targets, gradients and Adam's moments, and activations."""
    return 2 * 4 * (6 * width**2 + 8 * width * batch_size + 32 * steps_per_update)


def plot_curves(
    curves: Curves, tasks: Collection[Task], against: Sequence[str] = tuple(_UNITS)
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
                rows = curves.get((task.name, name), [])
                marker = "o" if len(rows) == 1 else ""  # one test alone makes no line
                panel.plot(
                    [r[x] for r in rows], [r["return"] for r in rows], marker=marker, **style
                )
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


class LiveCurves(lab.ButtonPanel):
    """Trains each task with each library. Its controls start another run, or a longer one."""

    def __init__(self, tasks: Collection[Task]) -> None:
        import ipywidgets as widgets

        self.tasks, self._setting = list(tasks), "Not trained yet."
        self.curves: Curves = {}
        self.length = widgets.Dropdown(options=list(_LENGTHS), description="length")
        self.seed = widgets.BoundedIntText(0, min=0, max=999, description="seed")
        super().__init__([widgets.HBox([self.length, self.seed])], "Train")
        self._draw()

    def work(self) -> None:
        """Train at the setting of the controls, and redraw the picture along the way."""
        self.curves, next_drawing = {}, 0.0
        seed, times = self.seed.value, _LENGTHS[self.length.value]
        self._setting = f"Runs from seed {seed}; length: {self.length.value}."
        try:
            for task, library in product(self.tasks, CONTENDERS):
                self.say(f"Training {task.title} with {library}…")
                run = replace(task, frames=times * task.frames if times else task.short_frames)
                for row in learn(run, library, seed, 20 if times else 7):
                    self.curves.setdefault((task.name, library), []).append(row)
                    if (started := perf_counter()) >= next_drawing:
                        self._draw()
                        next_drawing = started + (perf_counter() - started) / _DRAWING_SHARE
        except BaseException:
            self._setting += " Stopped early."
            raise
        finally:
            self._draw()

    def _draw(self) -> None:
        picture = lab.picture(plot_curves(self.curves, self.tasks, ["seconds"]))
        self.show(escape(self._setting), picture)

    def __repr__(self) -> str:
        return "Live learning curves"
