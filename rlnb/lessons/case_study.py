"""Lesson 13: versions of the script `td3.py`, each a few edits away from the one before."""

import difflib
import importlib.util
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlnb import lab

Weights = dict[str, Tensor]
Log = dict[str, float]


class Run:
    """A script in the middle of its training."""

    def __init__(self, script: "Script", turns: Iterator[Log], checkpoint: Path) -> None:
        self.script = script  # Its folder holds the checkpoint, and goes when it does.
        self._turns, self.checkpoint = turns, checkpoint

    def turn(self, times: int = 1) -> Log:
        """Go round the main loop, and return the last log."""
        return [next(self._turns) for _ in range(times)][-1]

    def weights(self) -> Weights:
        """Every tensor of the last checkpoint: actor, critics and their targets."""
        state = torch.load(self.checkpoint, weights_only=False)
        return {name: value for name, value in state.items() if isinstance(value, Tensor)}

    def variable(self, name: str) -> Any:
        """A local variable of `train`, as a debugger would show it."""
        return self._turns.gi_frame.f_locals[name]  # type: ignore[attr-defined]


class Script:
    """The text of a training script, and a folder for it and its checkpoints."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._folder = Path(tempfile.mkdtemp(prefix="rlnb-"))
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self._runs = 0

    def edit(self, old: str, new: str) -> "Script":
        """The next version: `new` in every place that reads `old`."""
        if old not in self.text:
            raise ValueError(f"The script does not contain {old!r}. See its `.text`.")
        text = self.text.replace(old, new)
        if "rlnb." in text and "import rlnb" not in text:
            text = text.replace("\n\n\ndef ", "\n\nimport rlnb\n\n\ndef ", 1)
        return Script(text)

    def diff(self, before: "Script") -> str:
        """The lines that differ from those of `before`, but for the import that `edit` adds."""
        lines = difflib.unified_diff(before.text.splitlines(), self.text.splitlines(), n=0)
        changed = (
            line
            for line in list(lines)[2:]
            if line[0] in "+-" and line[1:] not in ("", "import rlnb")
        )
        return "\n".join(f"{line[0]} {line[1:].strip()}" for line in changed)

    def start(self, **options: int) -> Run:
        """Load the script, and go round once: that turn builds everything."""
        path = self._folder / "td3.py"
        path.write_text(self.text, encoding="utf-8")
        spec = importlib.util.spec_from_file_location("td3", path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        self._runs += 1
        checkpoint = self._folder / f"run-{self._runs}.pt"
        run = Run(self, module.train(checkpoint, **options), checkpoint)
        run.turn()
        return run


def stock() -> Script:
    return Script(Path(__file__).with_name("td3.py").read_text(encoding="utf-8"))


def verdict(expected: Weights, actual: Weights) -> str:
    """Whether two short runs ended on the same weights."""
    if all(torch.equal(actual[name], expected[name]) for name in expected):
        return "the same, bit for bit"
    if all(torch.allclose(actual[name], expected[name], rtol=0, atol=1e-4) for name in expected):
        return "the same, up to rounding"
    return "DIFFERENT"


def same_weights(expected: Weights, actual: Weights) -> bool:
    return verdict(expected, actual) != "DIFFERENT"


def ported() -> Script:
    """The script with the lesson's first four edits."""
    return (
        stock()
        .edit("    def update(", "    @rlnb.capture\n    def update(")
        .edit("= Collector(", "= rlnb.Collector(")
        .edit("test_env.rollout(", "rlnb.rollout(test_env, ")
        .edit("lr=1e-3)", "lr=1e-3, fused=True)")
    )


def stock_and_ported(width: int = 256, updates: int = 8) -> dict[str, lab.Candidate]:
    """One turn of each version, checked by the weights that it saves."""

    def candidate(run: Run) -> lab.Candidate:
        return lab.Candidate(run.turn, result=lambda _: run.weights())

    versions = {"torchrl": stock(), "rlnb": ported()}
    return {name: candidate(v.start(width=width, updates=updates)) for name, v in versions.items()}


def memory(width: int, updates: int) -> int:
    """Bytes, for two scripts: three networks with targets, gradients, moments and tapes."""
    return 2 * 3 * 8 * width * width * 4


def plot_attempts(attempts: Sequence[Mapping[str, Any]]) -> Any:
    """For each change: the gain that was measured, beside what the profile had said."""
    figure, axes = lab.figure(height=1.2 + 0.45 * len(attempts))
    rows = range(len(attempts))
    measured, low, high, expected, ceiling = (
        [attempt[key] for attempt in attempts]
        for key in ("measured", "low", "high", "expected", "ceiling")
    )
    gains = [gain - 1 for gain in measured]
    axes.barh(rows, gains, 0.5, left=1, color=lab.colour("rlnb"), label="measured")
    axes.hlines(rows, low, high, color="black", linewidth=1, label="95% interval")
    axes.plot(expected, rows, "D", color=lab.colour("naive"), label="expected")
    axes.plot(ceiling, rows, "|", color=lab.colour("floor"), markersize=16, mew=2, label="ceiling")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(rows, [attempt["change"] for attempt in attempts])
    axes.set_xlabel("gain of the whole script, over the version before")
    axes.grid(visible=False, axis="y")
    axes.invert_yaxis()
    axes.legend(frameon=False, fontsize=9, loc="lower right")
    return figure
