"""The README's figure: the whole-loop rows of a benchmark report."""

from typing import Any

from rlnb import lab
from rlnb.lab._machine import summarise_machine
from rlnb.lab._reports import Report
from rlnb.lessons.whole_loop._tasks import RECURRENT, TASKS

_LABELS = {
    "torchrl": "TorchRL",
    "rlnb": "TorchRL + rlnb",
    "sb3": "Stable-Baselines3",
    "floor plain PyTorch": "plain PyTorch",
}


def plot_headline(report: Report) -> Any:
    """A panel for each agent, and a bar for each library: its speed beside stock TorchRL's."""
    measured = {entry["name"]: entry for entry in report["benchmarks"] if not entry["error"]}
    if missing := [name for name in TASKS if f"loop/{name}" not in measured]:
        raise ValueError(
            f"The report has no result for loop/{missing[0]}. "
            "Write one with `python -m rlnb bench loop --json`."
        )
    figure, panels = lab.figure(len(TASKS), width=9, height=2.5, sharex=True, sharey=True)
    for panel, task in zip(panels, TASKS.values(), strict=True):
        entry = measured[f"loop/{task.name}"]
        speedups = {row["candidate"]: row["speedup"] for row in entry["rows"]}
        speedups["torchrl"] = speedups[entry["baseline"]]  # the faster of its modes
        for place, name in enumerate(_LABELS):
            if speedups.get(name):
                bar = panel.barh(place, speedups[name], 0.66, color=lab.colour(name))
                weight = "bold" if name == "rlnb" else "normal"
                panel.bar_label(bar, fmt="%.1f×", padding=3, size=10, weight=weight)
            else:
                why = "no such agent" if (name, task) == ("sb3", RECURRENT) else "not run"
                panel.text(0.15, place, why, va="center", size=9, color="#555")
        panel.set_title(task.title, fontsize=10.5)
        panel.grid(visible=False)
        panel.margins(x=0.2)
    panels[0].set_yticks(range(len(_LABELS)), list(_LABELS.values()), size=10)
    panels[0].invert_yaxis()
    machine = summarise_machine(report["machine"])
    figure.supxlabel(f"Speed of the whole training loop (TorchRL = 1). {machine}", size=9)
    return figure
