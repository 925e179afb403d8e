import gc
import weakref
from types import SimpleNamespace

import pytest
import torch

import rlnb
from rlnb.lab import _explorer
from rlnb.lab._canvas import Canvas
from rlnb.lab._display import Shown


@pytest.fixture
def explorer(clock):
    def make(size):
        if size == "broken":
            raise ValueError("<script>")
        if size == "interrupted":
            raise KeyboardInterrupt
        torch.empty(size, size)
        return {"a": clock.taking(0.01 * size), "b": clock.taking(0.01)}

    return rlnb.explore(make, size=[2, 4, "broken", "interrupted", 10**7])


def press(explorer, size):
    explorer.controls["size"].value = size
    explorer.button.click()


@pytest.fixture
def outputs(explorer, monkeypatch):
    """The explorer's outputs, as a saved notebook would hold them."""
    bundles = []

    def display(bundle, **_):
        bundles.append(bundle)
        return SimpleNamespace(update=lambda new, **_: bundle.update(new))

    monkeypatch.setattr("IPython.display.display", display)
    explorer._ipython_display_()
    return bundles


def test_the_first_result_is_there_at_once_and_outside_the_widget_too(explorer, outputs):
    assert explorer.comparison.speedup("b") == pytest.approx(2)
    controls, saved = outputs
    assert controls["text/plain"] == "Explorer of size. Results agree: a, b."
    assert controls["application/vnd.jupyter.widget-view+json"]["model_id"]
    assert "size = 2" in saved["text/html"]
    assert "data:image/png;base64,iVBOR" in saved["text/html"]


def test_measure_uses_the_controls_and_replaces_the_saved_result(explorer, outputs):
    before = bytes(explorer.image.value)
    press(explorer, 4)
    assert explorer.comparison.speedup("b") == pytest.approx(4)
    assert bytes(explorer.image.value) != before
    assert "size = 4" in outputs[1]["text/html"]
    press(explorer, "broken")
    assert "size = 4" not in outputs[1]["text/html"]
    assert "<img" not in outputs[1]["text/html"]


def test_a_title_heads_the_setting_and_a_list_of_titles_is_a_parameter(clock):
    def make(n=1, title=""):
        return {"a": clock.taking(0.01)}

    assert "&lt;Returns&gt;: n = 1" in rlnb.explore(make, title="<Returns>", n=[1]).caption.value
    assert rlnb.explore(make, title=["x", "y"]).comparison.title == "title = x"


@pytest.mark.parametrize(
    ("size", "message"),
    [("broken", "&lt;script&gt;"), ("interrupted", "Interrupted"), (10**7, "400,000.0 GB")],
)
def test_a_failure_is_shown_and_leaves_it_usable(explorer, size, message):
    press(explorer, size)
    assert message in explorer.status.value
    assert explorer.comparison is None
    assert not explorer.button.disabled
    press(explorer, 4)
    assert explorer.status.value == ""
    assert explorer.comparison.speedup("b") == pytest.approx(4)


def test_an_estimate_refuses_before_anything_is_built():
    built = []
    explorer = rlnb.explore(lambda n: built.append(n), memory=lambda n: 1e15 * n, n=[1])
    assert "Choose smaller values" in explorer.status.value
    assert built == []


def test_a_hundred_presses_keep_nothing_alive(clock, monkeypatch):
    alive = weakref.WeakSet()

    def make(n):
        workload = torch.nn.Linear(n, n)
        workload.cycle = [workload]
        alive.add(workload)
        return {"a": clock.taking(0.1), "b": lambda: workload.missing}

    monkeypatch.setattr(_explorer, "picture", lambda _: Shown("", png=b"png", width=1))
    gc.collect()
    gc.freeze()  # so that each collection looks only at what the presses made
    try:
        explorer = rlnb.explore(make, n=[2])
        for _ in range(100):
            explorer.button.click()
        assert len(alive) <= 1
        assert sum(type(thing) is Canvas for thing in gc.get_objects()) <= 1
    finally:
        gc.unfreeze()


def test_the_second_click_of_a_double_click_does_nothing(explorer):
    pressed = explorer.button
    pressed.click()
    result = explorer.comparison
    pressed.click()
    assert explorer.comparison is result
    explorer.button.click()
    assert explorer.comparison is not result


def test_a_slow_setting_shows_its_progress_and_the_time_that_is_left(clock, monkeypatch):
    monkeypatch.setattr(_explorer, "perf_counter", lambda: clock.now)
    explorer, said = rlnb.explore(lambda size: {"a": clock.taking(size)}, size=[10]), []
    explorer.status.observe(lambda change: said.append(change.new), "value")
    explorer.button.click()
    assert "Round 1 of 7: about 70 s left" in said[2] and "about 10 s left" in said[-2]
    assert said[-1] == ""
