"""Lessons put timings in HTML and pictures, and verdicts in plain text: compare only the latter."""


def pytest_collectstart(collector):
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("text/html",)
