"""Versions of the script: each is a file of its own, a few edits away from the one before."""

import difflib
import importlib.util
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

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
        """The lines that differ from those of `before`."""
        lines = difflib.unified_diff(before.text.splitlines(), self.text.splitlines(), n=0)
        changed = (line for line in list(lines)[2:] if line[0] in "+-" and line[1:].strip())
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
