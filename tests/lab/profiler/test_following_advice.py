"""Each piece of advice, applied word for word to a script, leaves what the script computes."""

import linecache
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.losses.builders import tensors_of

EVERY_SCRIPT = {"capture", "collect", "ReplayBuffer", "fused"}
ADVISED = {
    "dqn": EVERY_SCRIPT | {"non_functional", "SoftUpdate", "rollout"},
    "sac": EVERY_SCRIPT | {"non_functional", "SoftUpdate"},
    "ppo": EVERY_SCRIPT | {"GAE"},
}
ROUNDS_DIFFERENTLY = {"fused", "non_functional", "GAE"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    restore(tmp_path)
    return tmp_path


def restore(folder):
    shutil.copytree(Path(__file__).parent / "scripts", folder, dirs_exist_ok=True)


def run(script):
    linecache.checkcache()
    try:
        return runpy.run_path(str(script))
    finally:
        sys.modules.pop("sac_parts", None)


def follow(edits):
    for edit in sorted(set(edits), reverse=True):
        lines = Path(edit.file).read_text().splitlines()
        indent, source, _ = lines[edit.line - 1].partition(edit.source)
        assert source and not indent.strip()
        lines[edit.line - 1] = "\n".join(indent + line for line in edit.change.split("\n"))
        Path(edit.file).write_text("\n".join(lines) + "\n")


def assert_ends_alike(actual, expected, exactly):
    tolerance = {"atol": 0, "rtol": 0} if exactly else {"atol": 1e-4, "rtol": 1e-3}
    assert actual["frames"] == expected["frames"]
    torch.testing.assert_close(*(tensors_of(r["loss"]) for r in (actual, expected)), **tolerance)


@pytest.mark.parametrize("name", ADVISED)
def test_each_piece_of_advice_and_then_all(folder, name):
    script = folder / f"{name}.py"
    stock = run(script)
    advice = stock["profile"].advice
    assert set(advice) == ADVISED[name]
    for technique, piece in advice.items():
        follow(piece.edits)
        changed = run(script)
        assert_ends_alike(changed, stock, exactly=technique not in ROUNDS_DIFFERENTLY)
        assert technique not in changed["profile"].advice
        restore(folder)

    follow(edit for piece in advice.values() for edit in piece.edits)
    changed = run(script)
    assert_ends_alike(changed, stock, exactly=False)
    assert changed["profile"].advice == {}
    assert changed["profile"].general_paths == []
