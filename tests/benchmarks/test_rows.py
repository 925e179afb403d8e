import pytest
import torch

from rlnb import lab
from rlnb.benchmarks import losses, targets
from rlnb.benchmarks.rows import ROWS
from rlnb.lab import _comparison
from rlnb.targets import SoftUpdate

# The loops have tests of their own, and so have worker processes.
SLOW = ("loop/", "compiled/", "rollouts/collector-workers", "capture/sac-1024")
SMALL = {"width": 8, "batch": 3}


@pytest.fixture(autouse=True)
def _no_timing(monkeypatch):
    monkeypatch.setattr(
        _comparison, "time_interleaved", lambda named, *_: (dict.fromkeys(named, (1.0,)), {})
    )


def test_names_are_unique():
    assert len({row.name for row in ROWS}) == len(ROWS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "row",
    [r for r in ROWS if r.device == "cpu" and not r.name.startswith(SLOW)],
    ids=lambda row: row.name,
)
def test_the_contenders_run_and_agree(row):
    comparison = row.run()
    assert comparison.errors == {}
    assert "rlnb" in comparison.agreed or row.name == "replay/prioritized"


def test_the_race_notices_an_update_that_does_nothing(monkeypatch):
    monkeypatch.setattr(SoftUpdate, "step", lambda self: None)
    with pytest.raises(lab.Disagreement, match="'rlnb' disagrees"):
        lab.compare(targets.soft_updates(8))


def test_with_resets_only_the_floor_goes_unchecked():
    candidates = losses.recurrent_sac(**SMALL, steps=6, resets=0.3)
    assert lab.compare(candidates).agreed == ["torchrl vmap", "torchrl loop", "rlnb"]


def test_cuda_rows_build_their_workload_on_the_device():
    rows = [row for row in ROWS if row.device == "cuda"]
    assert rows and all(row.make.keywords["device"].startswith("cuda") for row in rows)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("resets", [0.0, 0.3])
def test_the_losses_agree_on_cuda(resets):
    candidates = losses.recurrent_sac(**SMALL, steps=6, resets=resets, device="cuda")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert "rlnb" in lab.compare(candidates).agreed
