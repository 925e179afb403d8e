import pytest

from rlnb.lab import _timing


class Clock:
    """Time that passes only when a candidate says so, which makes every ratio exact."""

    def __init__(self):
        self.now = 0.0

    def taking(self, seconds, result=0):
        def call(*_):
            self.now += seconds() if callable(seconds) else seconds
            return result

        return call


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(_timing, "perf_counter", lambda: clock.now)
    return clock


@pytest.fixture
def displayed(monkeypatch):
    """What was passed to IPython's `display`."""
    outputs = []
    monkeypatch.setattr("IPython.display.display", outputs.append)
    return outputs
