import os

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ.setdefault("RL_LOGGING_LEVEL", "WARNING")
os.environ.setdefault("MPLBACKEND", "Agg")
torch.set_num_threads(1)

settings.register_profile(
    "rlnb",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("rlnb")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
