import gc

import pytest
import torch

import rlnb
from rlnb.lessons import case_study as lesson

SMALL = {"width": 16, "updates": 6}


def weights_of(script):
    run = script.start(**SMALL)
    run.turn(2)
    return run.weights()


@pytest.fixture(scope="module")
def reference():
    return weights_of(lesson.stock())


def test_the_ported_script_ends_on_the_stock_scripts_weights(reference):
    assert any("target" in name for name in reference)
    torch.testing.assert_close(weights_of(lesson.ported()), reference, atol=1e-5, rtol=0)


def test_a_captured_script_ends_on_the_stock_scripts_bits(reference):
    captured = lesson.stock().edit("    def update(", "    @rlnb.capture\n    def update(")
    assert lesson.verdict(reference, weights_of(captured)) == "the same, bit for bit"


def test_the_ported_script_is_on_its_fast_paths():
    run = lesson.ported().start(**SMALL)
    run.turn(20)  # The first update changes the actor's modules, so the collector records twice.
    for name in ("update", "collector", "test_env"):
        assert rlnb.explain(run.variable(name)).fast, rlnb.explain(run.variable(name))


def test_the_verdict_notices_another_experiment(reference):
    other = weights_of(lesson.stock().edit("tau=0.02", "tau=0.2"))
    blown_up = {name: tensor * torch.nan for name, tensor in reference.items()}
    assert lesson.verdict(reference, other) == lesson.verdict(reference, blown_up) == "DIFFERENT"


def test_an_edit_shows_its_lines_and_leaves_the_version_before():
    stock = lesson.stock()
    lines = stock.edit("= SoftUpdate(", "= rlnb.SoftUpdate(").diff(stock).splitlines()
    assert lines == [
        "- updater = SoftUpdate(loss, tau=0.02)",
        "+ updater = rlnb.SoftUpdate(loss, tau=0.02)",
    ]
    assert "rlnb" not in stock.text
    with pytest.raises(ValueError, match="does not contain 'SAC'"):
        stock.edit("SAC", "TD3")


def test_a_runs_files_last_as_long_as_the_run():
    run = lesson.stock().start(**SMALL)
    gc.collect()
    checkpoint = run.checkpoint
    assert checkpoint.exists()
    del run
    gc.collect()
    assert not checkpoint.parent.exists()
