"""Files named check_*.py run on the simulated device, in a process of their own.

Run one with `pytest tests/devices/checks/check_NAME.py`. Pytest does not find them by itself.
"""

import pytest


@pytest.fixture
def device():
    import torch

    from tests.devices import cudnn, simulated  # noqa: F401

    torch.manual_seed(0)
    with simulated.events() as seen:
        yield torch.device(simulated.NAME, 0)
    assert not seen["rnn backward outside training mode"]
