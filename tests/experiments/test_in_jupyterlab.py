"""An experiment in real JupyterLab: watched, interrupted, and resumed by a new kernel."""

import nbformat

import rlnb
from tests.test_browser import ERRORS, browser, opened, pytestmark  # noqa: F401

CELL = """
import os, time
import torch
import rlnb

NAMES = {"return", "loss"}

def train(seed, name):
    step = 0
    while step < 5 or (seed and os.path.exists("slow")):
        step += 1
        yield {"frames": step, **{key: len(name) * step + torch.randn(()) for key in sorted(NAMES)}}
        time.sleep(0.05)

results = rlnb.experiment(train, 3, {"name": ["<b>", "$x_$"]}, folder="study", workers=2)
"""


def command(page, name):
    page.evaluate(f"void jupyterapp.commands.execute('{name}')")


def test_curves_grow_and_an_interrupted_experiment_resumes(browser, tmp_path):  # noqa: F811
    notebook = tmp_path / "study.ipynb"
    cells = [nbformat.v4.new_code_cell(source) for source in (CELL, "results")]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), notebook)
    (tmp_path / "slow").touch()

    with opened(browser, notebook) as page:
        page.set_viewport_size({"width": 1200, "height": 1600})
        command(page, "notebook:run-all-cells")
        page.get_by_text("2 of 6 runs finished").wait_for()
        for _ in range(2):  # No run ends now, so a new picture shows rows of runs under way.
            shown = page.get_by_alt_text("The runs").get_attribute("src")
            page.wait_for_function(
                "old => (document.querySelector('[alt=\"The runs\"]')?.src ?? old) != old",
                arg=shown,
            )
        command(page, "notebook:interrupt-kernel")
        page.locator(ERRORS).get_by_text("2 of 6 runs are kept").wait_for()
        page.evaluate("jupyterapp.commands.execute('docmanager:save').then(() => null)")
    kept = rlnb.Results.load(tmp_path / "study").runs
    (tmp_path / "slow").unlink()

    with opened(browser, notebook) as page:
        page.set_viewport_size({"width": 1200, "height": 1600})
        page.get_by_alt_text("The runs").wait_for()
        command(page, "notebook:run-all-cells")
        page.get_by_text("6 of 6 runs finished, 2 from the folder").wait_for()
        widget = page.locator(".widget-vbox").first
        widget.get_by_label("metric").select_option("loss")
        widget.get_by_text("The last loss").wait_for()
        assert widget.locator("td", has_text="name=<b>").is_visible()
        assert widget.locator("td", has_text="name=$x_$").is_visible()
        assert page.locator(ERRORS).count() == 0
    assert rlnb.Results.load(tmp_path / "study").select(seed=0).runs == kept
