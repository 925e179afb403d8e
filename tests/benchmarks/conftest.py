from dataclasses import replace

import pytest

from rlnb.benchmarks.tasks import ALL_TASKS


def shorten(task):
    """The same agent, with few random frames and few updates."""
    if task.on_policy:  # one epoch of two minibatches
        task = replace(task, frames_per_batch=32, batch_size=16)
    random_frames = min(task.random_frames, 16)
    frames = random_frames + 4 * task.frames_per_batch
    updates = min(task.updates_per_batch, 2)
    return replace(task, random_frames=random_frames, frames=frames, updates_per_batch=updates)


@pytest.fixture(params=[name for name in ALL_TASKS if name != "sac-256"])
def task(request):
    return shorten(ALL_TASKS[request.param])
