"""Stored runs with captured updates, collectors, buffers and GAE still open, and go on."""

import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

import rlnb
from tests.stored.replaying_runs import RUNS, draw, start, train
from tests.stored.test_stored import load

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/uniform.pt"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@pytest.mark.parametrize("name", RUNS)
def test_a_pickled_run_goes_on(release, name):
    run, torch_state, numpy_state = load(release, name)
    torch.set_rng_state(torch_state)
    np.random.set_state(numpy_state)
    expected, _ = load(release, f"{name}.expected")
    torch.testing.assert_close(train(run), expected, atol=1e-4, rtol=1e-3)


def test_a_pickle_opens_in_a_process_that_has_not_imported_rlnb(release):
    code = "import sys, torch; print(len(torch.load(sys.argv[1], weights_only=False)))"
    command = [sys.executable, "-c", code, str(release / "uniform.pt")]
    child = subprocess.run(command, capture_output=True, text=True, cwd=release.parents[2])
    assert child.stdout.split() == ["3"], child.stderr


@pytest.mark.parametrize("name", RUNS)
def test_state_dicts_load_and_training_goes_on(release, name):
    run = start(name, rlnb.Collector)
    train(run, turns=1)  # a loss registers some buffers at its first call
    states = load(release, f"{name}.states")
    for key, state in states.items():
        run[key].load_state_dict(state)
    assert torch.equal(draw(run["buffer"]), load(release, f"{name}.expected")[1])
    now = run["loss"].state_dict()
    assert all(torch.equal(now[key], x) for key, x in states["loss"].items() if torch.is_tensor(x))
    train(run, turns=1)
    assert run["batches"].state_dict()["frames"] == 48


@pytest.mark.parametrize("name", RUNS)
def test_a_dumped_buffer_loads(release, name, tmp_path):
    with tarfile.open(release / f"{name}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    buffer = start(name)["buffer"]
    buffer.loads(tmp_path)
    assert torch.equal(draw(buffer), load(release, f"{name}.expected")[1])
