"""A lesson in real JupyterLab, in headless Chromium."""

import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

playwright = pytest.importorskip("playwright.sync_api")
pytest.importorskip("jupyterlab")
serverapp = pytest.importorskip("jupyter_server.serverapp")

CHROMIUM = shutil.which("chromium")
LESSON = Path(__file__).parents[1] / "notebooks" / "01_target_updates.ipynb"
PATIENCE_MS = 300_000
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


@pytest.fixture
def lesson_url(tmp_path):
    """Serve a copy of the lesson, with none of the user's Jupyter settings or kernels."""
    shutil.copy(LESSON, tmp_path)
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
    settings = {name: str(tmp_path / ".jupyter") for name in folders} | {"JUPYTER_TOKEN": token}
    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | settings) as server:
        try:
            # The server picks a free port, and writes this page, which leads there, once it is up.
            while not list(tmp_path.glob(".jupyter/jpserver-*-open.html")):
                assert server.poll() is None, "JupyterLab stopped"
                time.sleep(0.2)
            (info,) = serverapp.list_running_servers(str(tmp_path / ".jupyter"))
            yield f"{info['url']}lab/tree/{LESSON.name}?token={token}"
        finally:
            server.terminate()


@pytest.fixture
def page():
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        # JupyterLab draws only the cells in view, so the window is as tall as a lesson.
        page = browser.new_page(viewport={"width": 1200, "height": 20_000})
        page.set_default_timeout(PATIENCE_MS)
        yield page
        browser.close()


def test_measure_redraws_the_figure_for_a_new_setting(page, lesson_url):
    page.goto(lesson_url)
    page.get_by_text("| Idle").wait_for()
    page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")

    measure = page.get_by_role("button", name="Measure")
    explorer = page.locator(".widget-vbox", has=measure)
    figure, title = explorer.locator("img.widget-image"), explorer.locator("b")
    measure.or_(page.locator("[data-mime-type='application/vnd.jupyter.stderr']")).first.wait_for()
    assert measure.count() == 1, "a cell before the explorer failed"
    first_picture, first_title = figure.screenshot(), title.inner_text()

    explorer.locator(".noUi-handle").first.press("ArrowRight")
    measure.click()
    explorer.locator("b", has_not_text=first_title).wait_for()
    explorer.locator("button:enabled").wait_for()

    assert explorer.locator(".widget-readout").first.inner_text() in title.inner_text()
    assert figure.screenshot() != first_picture
    assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 0
