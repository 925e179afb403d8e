"""Notebooks, debuggers, profilers, threads, and the switch that turns replay off."""

import io
import os
import pdb
import subprocess
import sys
import threading
from collections import Counter

import pytest
import torch

import rlnb
from rlnb._internals.recording import torch_settings
from rlnb.recording import switch

X = torch.ones(2)


def warmed(function, **options):
    captured = rlnb.capture(function, **options)
    for _ in range(4):
        captured(X)
    return captured


def double(x):
    y = x * 2
    return y


def test_the_switch(monkeypatch):
    captured = warmed(double)
    with rlnb.eager():
        captured(X)
        assert "has turned replay off" in rlnb.explain(captured).reasons[0]
    for value in ("1", "0"):
        monkeypatch.setenv("RLNB_EAGER", value)
        captured(X)
    assert captured.counts == Counter(eager=3, recorded=1, replayed=3)


def test_under_torchs_profiler_it_replays_and_does_not_record():
    old, new = warmed(double), rlnb.capture(double)
    with torch.profiler.profile(with_stack=True):
        results = [each(X).tolist() for each in (old, new) * 3]
    assert results == [[2, 2]] * 6
    assert (old.counts["replayed"], new.counts["eager"]) == (5, 3)


@pytest.mark.parametrize("calls", [1, 4], ids=["before the recording", "after it"])
def test_a_breakpoint_is_reached_and_what_is_typed_stays_off_the_tape(calls):
    captured = rlnb.capture(double)
    for _ in range(calls):
        captured(X)
    typed = io.StringIO(f"tbreak {double.__code__.co_firstlineno + 2}\nc\n!y.zero_()\nc\n")
    debugger = pdb.Pdb(stdin=typed, stdout=io.StringIO(), nosigint=True, readrc=False)
    assert debugger.runcall(lambda: captured(X)).tolist() == [0, 0]
    assert [captured(X).tolist() for _ in range(3)] == [[2, 2]] * 3


def test_while_one_thread_records_another_runs_eagerly():
    original, other = torch.overrides.has_torch_function, rlnb.capture(double)

    @rlnb.capture
    def waits(x):
        thread = threading.Thread(target=other, args=[x])
        thread.start(), thread.join()

    waits(X), waits(X)
    assert waits.counts["recorded"] == 1 and other.counts == Counter(eager=2)
    assert torch.overrides.has_torch_function is original


def test_autocast_on_mps_is_another_signature():
    before = torch_settings()
    torch.set_autocast_enabled("mps", True)
    try:
        assert torch_settings() != before
    finally:
        torch.set_autocast_enabled("mps", False)


def test_a_wait_for_a_device_is_kept():
    waits, library = [], {"__name__": "torch.pretend"}
    library["note"] = waits.append
    exec("def synchronize(device=None): note(device)", library)
    synchronize = library["synchronize"]
    captured = warmed(lambda x: (x * 2, synchronize(1), x * 3))
    assert waits == [1] * 4 and captured.counts["replayed"] == 2


def test_after_a_cell_it_is_checked_and_keeps_its_compiled_code(monkeypatch):
    compiled = []
    monkeypatch.setattr(
        "rlnb.recording.passes.inductor.inductor_compile",
        lambda graph, *_: compiled.append(graph) or graph,
    )
    captured = warmed(lambda x: x.sin().cos().tanh() + 1, compile=True)
    (before,) = captured.cache.bindings()
    switch._after_a_cell(None)
    captured(X), captured(X)
    (after,) = captured.cache.bindings()
    assert captured.counts == Counter(eager=1, recorded=2, replayed=3)
    assert len(compiled) == 1 and after.executable is before.executable


NOTEBOOK = """
import importlib, os, pathlib, sys, time
from IPython.core.interactiveshell import InteractiveShell

if sys.version_info >= (3, 12):  # IPython 7's autoreload needs `imp.reload`, which is gone
    sys.modules['imp'] = importlib

def write(gain):
    for name, decorator in ("helper", "torch.no_grad()"), ("step", "rlnb.capture"):
        source = f"import rlnb, torch\\n@{decorator}\\ndef {name}(x): return x * {gain}\\n"
        pathlib.Path(f"{name}s.py").write_text(source)
        os.utime(f"{name}s.py", (time.time() + 9 * gain,) * 2)

def run(*cells):
    for cell in cells:
        InteractiveShell.instance().run_cell(cell).raise_error()

write(2)
run("%load_ext autoreload", "%autoreload 2", '''
import logging, rlnb, torch, torch.nn.functional as F
import helpers
from steps import step
x, logger = torch.ones(1), logging.getLogger("run")
functions = [step, *map(rlnb.capture, [lambda x: helpers.helper(x), lambda x: F.mse_loss(x, -x)])]
[each(x) for each in functions * 4];
''')
write(3)
run("F.mse_loss = F.l1_loss", "print([each(x).item() for each in functions * 3])", '''
logging.basicConfig(level=logging.INFO)
@rlnb.capture
def logs(x):
    logger.info("%f", x.sum().item())
for _ in range(8):
    logs(torch.randn(2))
print(*rlnb.explain(logs).reasons)
''')
"""


def test_in_ipython(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", NOTEBOOK],
        cwd=tmp_path,
        env=os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")},
        capture_output=True,
        text=True,
    )
    assert str([3.0, 3.0, 2.0] * 3) in done.stdout, done.stderr
    assert "`item()`" in done.stdout and "Error" not in done.stdout


@pytest.mark.skipif(not hasattr(torch.Stream, "is_capturing"), reason="torch does not ask this")
def test_a_fused_optimizer_is_replayed_on_a_machine_with_a_gpu(monkeypatch):
    """Its step then asks the GPU's stream whether a CUDA graph is being captured."""
    weight, gpu = torch.zeros(2, requires_grad=True), torch.device("cuda")
    optimizer = torch.optim.SGD([weight], 1.0, fused=True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: gpu)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda: torch.Stream(device="cpu"))

    def update(x):
        (weight * x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    assert warmed(update).counts["replayed"] == 2
    assert weight.tolist() == [-4, -4]
