"""The README's figure: the whole-loop rows of a benchmark report."""

from typing import Any

from rlnb import lab
from rlnb.benchmarks.tasks import ALL_TASKS, RECURRENT, Task
from rlnb.lab._machine import summarise_machine
from rlnb.lab._reports import Report

# Each bar: whether it comes from a row that compiles, and the contender's name there.
_BARS = {
    "TorchRL": (False, "torchrl"),
    "Stable-Baselines3": (False, "sb3"),
    "plain PyTorch": (False, "floor plain PyTorch"),
    "TorchRL + rlnb": (False, "rlnb"),
    "TorchRL + torch.compile": (True, "torch.compile"),
    "SBX (JAX)": (True, "sbx"),
    "TorchRL + rlnb, compile=True": (True, "rlnb"),
}


def plot_headline(report: Report) -> Any:
    """A panel for each agent, and a bar for each library: its speed beside stock TorchRL's."""
    measured = {entry["name"]: entry for entry in report["benchmarks"] if not entry["error"]}
    # A report from an earlier version has fewer agents.
    listed = {entry["name"] for entry in report["benchmarks"]}
    tasks = [task for name, task in ALL_TASKS.items() if f"loop/{name}" in listed]
    if missing := [t.name for t in tasks or ALL_TASKS.values() if f"loop/{t.name}" not in measured]:
        raise ValueError(
            f"The report has no result for loop/{missing[0]}. "
            "Write one with `python -m rlnb bench loop --json`."
        )
    compiles = any(name.startswith("compiled/loop-") for name in measured)
    bars = {label: bar for label, bar in _BARS.items() if compiles or not bar[0]}
    places = [order + 0.5 * compiled for order, (compiled, _) in enumerate(bars.values())]
    figure, (panels,) = lab.figure(
        len(tasks), 1, 10, 1.3 + 0.3 * len(bars), sharex=True, sharey=True, squeeze=False
    )
    for panel, task in zip(panels, tasks, strict=True):
        for place, (compiled, name) in zip(places, bars.values(), strict=True):
            entry = measured.get(f"compiled/loop-{task.name}" if compiled else f"loop/{task.name}")
            _draw_bar(panel, place, task, name, entry)
        panel.set_title(_title(task), fontsize=10)
        panel.grid(visible=False)
        panel.margins(x=0.35)
        panel.set_xticks([])
        panel.spines["bottom"].set_visible(False)
    panels[0].set_yticks(places, list(bars), size=10)
    panels[0].invert_yaxis()
    machine = summarise_machine(report["machine"])
    figure.supxlabel(f"Speed of the whole training loop (TorchRL = 1). {machine}", size=9)
    return figure


def _title(task: Task) -> str:
    algorithm, _, problem = task.title.partition(",")[0].partition(" on ")
    size = f"LSTM {task.width}" if task is RECURRENT else f"{task.width}×2"
    return f"{algorithm}\n{problem}, {size}"


def _draw_bar(panel: Any, place: float, task: Task, name: str, entry: Any) -> None:
    speedups = {row["candidate"]: row["speedup"] for row in entry["rows"]} if entry else {}
    if speedup := speedups.get(entry["baseline"] if name == "torchrl" else name):
        colour = lab.colour("torchrl" if name == "torch.compile" else name)
        bar = panel.barh(place, speedup, 0.7, color=colour)
        weight = "bold" if name == "rlnb" else "normal"
        panel.bar_label(bar, fmt="%.1f×", padding=3, size=10, weight=weight)
    else:
        why = "no such agent" if task is RECURRENT and name in ("sb3", "sbx") else "not run"
        panel.text(0.15, place, why, va="center", size=9, color="#555")
