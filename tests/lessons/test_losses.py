import pytest
import torch

from rlnb import lab
from rlnb.lessons import losses as lesson

SMALL = {"width": 8, "batch": 3}


def agreeing(candidates, check=True):
    comparison = lab.compare(candidates, check=check, rounds=1, seconds=1e-6)
    assert comparison.errors == {}
    return comparison.agreed


@pytest.mark.parametrize(
    "workload, options",
    [
        (lesson.dqn, {}),
        (lesson.td3, {}),
        (lesson.sac, {"critics": 1}),
        (lesson.sac, {"critics": 3, "critic": "custom class"}),
        (lesson.recurrent_sac, {"steps": 5}),
        (lesson.recurrent_sac, {"steps": 5, "critics": 3, "cell": "GRU"}),
        (lesson.lstm_ensemble, {"steps": 5}),
    ],
)
def test_every_contender_gives_torchrls_terms_and_gradients(workload, options):
    candidates = workload(**SMALL, **options)
    assert agreeing(candidates) == list(candidates)


def test_with_resets_only_the_floor_goes_unchecked():
    candidates = lesson.recurrent_sac(**SMALL, steps=6, resets=0.3)
    assert agreeing(candidates) == ["naive", "torchrl vmap", "torchrl loop", "rlnb"]


def test_without_stored_states_the_targets_differ_and_the_actors_loss_does_not():
    candidates = lesson.recurrent_sac(**SMALL, steps=6, stored=False)
    with pytest.raises(lab.Disagreement, match="loss_qvalue"):
        agreeing(candidates)
    assert "rlnb" in agreeing(candidates, lesson.same_actor_loss)


def test_cuda_rows_build_their_workload_on_the_device():
    rows = [row for row in lesson.BENCHMARKS if row.device == "cuda"]
    assert rows and all(row.make.keywords["device"] == "cuda" for row in rows)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("resets", [0.0, 0.3])
def test_the_contenders_agree_on_cuda(resets):
    candidates = lesson.recurrent_sac(**SMALL, steps=6, resets=resets, device="cuda")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert "rlnb" in agreeing(candidates)
