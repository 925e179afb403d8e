"""What a release has stored still opens, and goes on as it would have gone on then."""

from pathlib import Path

import pytest
import torch

from tests.stored.runs import RUNS, start, train, use_tools

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/tools.pt"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def load(release, name):
    return torch.load(release / f"{name}.pt", weights_only=False)


@pytest.mark.parametrize("name", RUNS)
def test_a_pickled_run_goes_on(release, name):
    run, random_state = load(release, name)
    torch.set_rng_state(random_state)
    torch.testing.assert_close(train(*run), load(release, f"{name}.expected"), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", RUNS)
def test_state_dicts_load(release, name):
    run = batches, _, loss, _, updater = start(name)
    train(*run), train(*run)  # a loss registers some buffers at its first call
    for part, state in zip((batches, loss, updater), load(release, f"{name}.states"), strict=True):
        if part is not None:
            part.load_state_dict(state)
            now = part.state_dict()
            for key, value in state.items():
                assert torch.equal(now[key], value) if torch.is_tensor(value) else now[key] == value


def test_a_sampler_and_a_mapped_module(release):
    tools, expected = load(release, "tools")
    torch.testing.assert_close(use_tools(*tools), expected)
