from dataclasses import replace

import pytest

from rlnb.lessons.whole_loop import TASKS


def shorten(task):
    """The same agent, with few random frames and few updates."""
    random_frames = min(task.random_frames, 16)
    frames = random_frames + 4 * task.frames_per_batch
    updates = min(task.updates_per_batch, 2)
    return replace(task, random_frames=random_frames, frames=frames, updates_per_batch=updates)


@pytest.fixture(params=list(TASKS))
def task(request):
    return shorten(TASKS[request.param])
