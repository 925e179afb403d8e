import pytest

from rlnb.lab.profiler import _samplers
from rlnb.lab.profiler._samplers import timer_is_free


@pytest.fixture(params=["timer", "thread"])
def method(request, monkeypatch):
    """Run a test with each sampler. The second is the one that Windows gets."""
    if request.param == "thread":
        monkeypatch.setattr(_samplers, "timer_is_free", lambda: False)
    elif not timer_is_free():
        pytest.skip("the alarm signal is not available")
    return request.param
