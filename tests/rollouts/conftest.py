import pytest

from rlnb.rollouts import _rollout
from rlnb.rollouts.recorded import replayer


@pytest.fixture
def records_early(monkeypatch):
    """Record after a few steps, however few are to come."""
    monkeypatch.setattr(replayer, "PAYBACK", 0)
    monkeypatch.setattr(_rollout, "_FEW_STEPS", 0)
