import numpy as np
import pytest
from torchrl.data.replay_buffers.samplers import prioritized

from tests.replay.support import PlainTree


@pytest.fixture(autouse=True)
def _seed_numpy():
    np.random.seed(0)


@pytest.fixture(scope="module")
def torchrls_trees():
    """TorchRL's compiled trees where they load, and plain ones with their methods elsewhere."""
    with pytest.MonkeyPatch.context() as patch:
        if prioritized.SumSegmentTreeFp32 is None:
            for bits in ("Fp32", "Fp64"):
                patch.setattr(
                    prioritized, f"SumSegmentTree{bits}", lambda n: PlainTree(n, 0.0, np.sum)
                )
                patch.setattr(
                    prioritized, f"MinSegmentTree{bits}", lambda n: PlainTree(n, 3e38, np.min)
                )
        yield
