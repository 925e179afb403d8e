"""Reaching the members of TorchRL's batched envs, in this process or in their own."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torchrl.envs import EnvBase, GymWrapper, ParallelEnv, SerialEnv

_CALL = "_rlnb_call"


def wrapped_by(env: GymWrapper) -> Any:
    return env._env


def members_of(env: SerialEnv) -> list[EnvBase]:
    if env.is_closed:
        env.start()
    return list(env._envs)


def was_seeded(env: ParallelEnv) -> bool:
    return env._seeds is not None


def call_in_workers(
    env: ParallelEnv, function: Callable[[EnvBase, Any], Any], arguments: Sequence[Any]
) -> list[Any]:
    """``function(member, argument)`` in each worker, which can call only its member's methods."""
    if env.is_closed:
        env.start()

    def ask(method: str, rows: Sequence[tuple[Any, ...]]) -> list[Any]:
        for channel, row in zip(env.parent_channels, rows, strict=True):
            channel.send((method, (row, {})))
        return [channel.recv()[1] for channel in env.parent_channels]

    ask("__setattr__", [(_CALL, _call_with_member)] * len(arguments))
    results = ask(_CALL, [(function, argument) for argument in arguments])
    ask("__delattr__", [(_CALL,)] * len(arguments))
    return results


def _call_with_member(function: Callable[[EnvBase, Any], Any], argument: Any) -> Any:
    # A function that is set on an instance gets no `self`. Its caller is the worker's loop.
    return function(sys._getframe(1).f_locals["env"], argument)
