"""Keeping a runner between rollouts, so that many short ones can share a recording.

It lies in the env's own cache. So it lives no longer than the env, and is dropped when TorchRL
empties that cache.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torchrl.envs import EnvBase

from rlnb._internals.rollouts import cache_of
from rlnb.rollouts.loop import Runner
from rlnb.rollouts.recorded.parts import Unwatched
from rlnb.rollouts.stepping.engine import Engine
from rlnb.rollouts.stepping.random_actions import Policy

_KEY = "rlnb.rollout"


class _Kept(Unwatched):
    def __init__(self, runner: Runner, choices: tuple[Any, ...]) -> None:
        self.runner, self.choices = runner, choices
        self.is_in_use = False

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            tuple,
            (),
        )  # a copy of the env starts without it, and its pickle names nothing of rlnb


@contextmanager
def stepper_for(
    env: EnvBase, policy: Policy | None, casts: bool, capture: bool | None
) -> Iterator[Runner | Engine]:
    """The runner of the env's last rollout, or a new one; its engine if nothing can be replayed."""
    kept, choices = cache_of(env).get(_KEY), (id(env), id(policy), casts, capture)
    if not isinstance(kept, _Kept) or kept.choices != choices or kept.is_in_use:
        runner = Runner(Engine(env, policy, casts=casts, is_kept=True), capture)
        if runner.obstacles(None):
            yield runner.engine if runner.is_bare else runner
            return
        kept = cache_of(env)[_KEY] = _Kept(runner, choices)
    kept.runner.engine.follow_env()
    kept.runner.engine.steps = 0
    kept.is_in_use = True  # and stays so after an error, which may have left it half way
    yield kept.runner
    kept.is_in_use = False
