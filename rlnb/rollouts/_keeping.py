"""Keeping a loop between rollouts, so that many short ones can share a recording.

It lies in the env's own cache. So it lives no longer than the env, and is dropped when TorchRL
empties that cache.
"""

from typing import Any

from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from rlnb._internals.rollouts import cache_of
from rlnb.rollouts.loop import Loop
from rlnb.rollouts.recorded.parts import Unwatched
from rlnb.rollouts.stepping.engine import Engine
from rlnb.rollouts.stepping.job import Job

_KEY = "rlnb.rollout"


class _Kept(Unwatched):
    def __init__(self, loop: Loop, choices: tuple[Any, ...]) -> None:
        self.loop, self.choices = loop, choices
        self.is_in_use = False

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # a copy of the env starts without it


def run_on_kept_loop(
    env: EnvBase, policy: Any, casts: bool, capture: bool | None, data: TensorDictBase, job: Job
) -> TensorDictBase:
    """Take the job's steps with the loop of the env's last rollout, or with a new one."""
    kept, choices = cache_of(env).get(_KEY), (id(env), id(policy), casts, capture)
    if not isinstance(kept, _Kept) or kept.choices != choices or kept.is_in_use:
        loop = Loop(Engine(env, policy, casts=casts, is_kept=True), capture)
        if loop.replayer.obstacles(None):
            return loop.run(data, job, replays=False)[0]
        kept = cache_of(env)[_KEY] = _Kept(loop, choices)
    kept.loop.engine.follow_env()
    kept.loop.engine.steps = 0
    job.later = kept.loop.steps  # as many are guessed to follow as earlier rollouts have taken
    kept.is_in_use = True  # and stays so after an error, which may have left it half way
    steps, _ = kept.loop.run(data, job)
    kept.is_in_use = False
    return steps
