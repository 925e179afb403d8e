"""Lessons in real JupyterLab, in headless Chromium."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

playwright = pytest.importorskip("playwright.sync_api")
pytest.importorskip("jupyterlab")
serverapp = pytest.importorskip("jupyter_server.serverapp")

CHROMIUM = shutil.which("chromium")
LESSONS = Path(__file__).parents[1] / "notebooks"
PATIENCE_MS = 300_000
ERRORS = "[data-mime-type='application/vnd.jupyter.stderr']"
SLIDER = ".noUi-handle, .ui-slider-handle"  # in ipywidgets 8, and in 7
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

pytestmark = [
    pytest.mark.browser,
    pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH"),
]


@contextmanager
def serving(notebook):
    """Serve a notebook's folder, with none of the user's Jupyter settings or kernels."""
    home = notebook.parent / ".jupyter"
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR")
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    token = secrets.token_hex()
    settings = {name: str(home) for name in folders} | {"JUPYTER_TOKEN": token}
    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(command, cwd=notebook.parent, env=os.environ | settings) as server:
        try:
            # The server picks a free port, and writes this page, which leads there, once it is up.
            while not (home / f"jpserver-{server.pid}-open.html").exists():
                assert server.poll() is None, "JupyterLab stopped"
                time.sleep(0.2)
            (info,) = serverapp.list_running_servers(str(home))
            yield f"{info['url']}lab/tree/{notebook.name}?token={token}"
        finally:
            server.terminate()


@pytest.fixture
def browser():
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        yield browser
        browser.close()


@contextmanager
def opened(browser, notebook):
    """The notebook in a JupyterLab that has just started."""
    # JupyterLab draws only the cells in view, so the window is as tall as a lesson.
    viewport = {"width": 1200, "height": 20_000}
    with serving(notebook) as url, browser.new_page(viewport=viewport) as page:
        page.set_default_timeout(PATIENCE_MS)
        page.goto(url)
        page.get_by_text("| Idle").wait_for()
        yield page


def run_all(page, button):
    """Run every cell, and return the panel that has this button."""
    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    page.locator(f"button:enabled:text-is('{button}'), {ERRORS}").first.wait_for()
    assert page.locator(ERRORS).all_inner_texts() == []
    return page.locator(".widget-vbox", has=page.get_by_role("button", name=button)).first


def test_an_explorer_measures_and_its_result_outlives_a_restart(browser, tmp_path):
    lesson = Path(shutil.copy(LESSONS / "01_target_updates.ipynb", tmp_path))
    with opened(browser, lesson) as page:
        explorer = run_all(page, "Measure")
        figure, title = explorer.locator("img.widget-image"), explorer.locator("b")
        first_picture, first_title = figure.screenshot(), title.inner_text()

        explorer.locator(SLIDER).first.press("ArrowRight")
        explorer.get_by_role("button").click()
        explorer.locator("b", has_not_text=first_title).wait_for()
        explorer.locator("button:enabled").wait_for()

        setting = title.inner_text()
        assert explorer.locator(".widget-readout").first.inner_text() in setting
        assert figure.screenshot() != first_picture
        assert not page.get_by_text("get the controls back").is_visible()
        assert page.locator(ERRORS).count() == 0
        page.evaluate("jupyterapp.commands.execute('docmanager:save').then(() => null)")

    with opened(browser, lesson) as page:
        # The explorer that is read from the file comes before the page knows that it is dead.
        dead = page.get_by_text("model not found")
        dead.wait_for(state="attached")
        assert not dead.is_visible()
        assert page.get_by_text(setting).is_visible()
        assert page.get_by_alt_text("A plot of the result").is_visible()
        assert page.get_by_text("get the controls back").is_visible()


def test_train_draws_curves_that_an_interrupt_keeps(browser, tmp_path):
    notebook = json.loads((LESSONS / "09_the_whole_loop.ipynb").read_bytes())
    set_up, *code = (cell for cell in notebook["cells"] if cell["cell_type"] == "code")
    notebook["cells"] = [set_up, *(c for c in code if "LiveCurves" in "".join(c["source"]))]
    lesson = tmp_path / "train.ipynb"
    lesson.write_text(json.dumps(notebook))

    with opened(browser, lesson) as page:
        panel = run_all(page, "Train")
        panel.get_by_label("seed").fill("3")
        panel.get_by_label("seed").press("Tab")
        # Both clicks of a double click reach the kernel before it can disable the button.
        panel.get_by_role("button").evaluate("button => { button.click(); button.click() }")
        label = panel.get_by_text("seed 3")
        label.wait_for()
        page.evaluate("void jupyterapp.commands.execute('notebook:interrupt-kernel')")
        panel.get_by_text("Interrupted").wait_for()
        panel.locator("button:enabled").wait_for()
        page.wait_for_timeout(2000)

        assert panel.get_by_text("Interrupted").is_visible(), "the second click started a run"
        assert label.is_visible()
        assert panel.locator("img.widget-image").is_visible()
        assert page.locator(ERRORS).count() == 0


def test_the_stored_advice_fits_a_laptops_window(browser, tmp_path):
    with opened(browser, Path(shutil.copy(LESSONS / "13_a_case_study.ipynb", tmp_path))) as page:
        heading = page.get_by_role("columnheader", name="change to").first
        heading.wait_for()
        output = page.locator(".jp-OutputArea-output", has=heading).first
        assert output.evaluate("box => box.scrollWidth <= box.clientWidth")
