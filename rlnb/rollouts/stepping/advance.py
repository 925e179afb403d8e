"""From the record of a step to the input of the next, with the env's keys looked up once."""

from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from rlnb._internals import rollouts as private
from rlnb._internals.containers import (
    copy_containers,
    device_of,
    entries_of,
    is_plain_stack,
    new_like,
)
from rlnb.mdp import step_mdp


def _paths_and_prefixes(keys: list[Any]) -> set[tuple[str, ...]]:
    paths = [(key,) if isinstance(key, str) else key for key in keys]
    return {path[:end] for path in paths for end in range(1, len(path) + 1)}


class Advance:
    """Stands in for ``env.step_mdp``: what is under "next" moves to the root.

    The action stays, so a policy may read or repeat it. An entry that no spec lists advances too,
    provided that the reset gave it. If not, it stays under "next", so that all rows are alike.
    """

    def __init__(self, env: EnvBase) -> None:
        is_special = private.overridden(env, EnvBase, ["_step_mdp"])
        self.own = None
        if is_special or private.has_static_groups(env):
            self.own = private.own_step_mdp(env)
        self.listed = _paths_and_prefixes(env.observation_keys + env.state_keys + env.done_keys)
        self.reward_keys = [key for key in env.reward_keys if key not in env.state_keys]
        self.spent = {"next", *self.reward_keys}
        self.is_flat = all(type(key) is str for key in self.spent)

    def successor(self, stepped: TensorDictBase) -> TensorDictBase:
        if self.own is not None:
            return self.own(stepped)
        following = self._merge_flat(stepped) if self.is_flat else None
        if following is None:
            following = step_mdp(stepped, exclude_action=False, reward_keys=self.reward_keys)
            self._drop_newcomers(following, stepped, ())
        return following

    def _merge_flat(self, stepped: TensorDictBase) -> TensorDict | None:
        """The usual case in one pass, or None if the outcome holds more than tensors."""
        if type(stepped) is not TensorDict:
            return None
        now, spent = entries_of(stepped), self.spent
        outcome = now["next"]
        if type(outcome) is not TensorDict or device_of(outcome) != device_of(stepped):
            return None
        entries = {}
        for key, value in now.items():
            if key not in spent:
                entries[key] = value if type(value) is Tensor else copy_containers(value)
        for key, value in entries_of(outcome).items():
            if type(value) is not Tensor:
                return None
            if key in entries or (key not in spent and (key,) in self.listed):
                entries[key] = value
        return new_like(stepped, entries)

    def _drop_newcomers(self, following: Any, previous: Any, path: tuple[str, ...]) -> None:
        if type(following) is TensorDict and (previous is None or type(previous) is TensorDict):
            entries, old = entries_of(following), {} if previous is None else entries_of(previous)
            for key, value in list(entries.items()):
                if key not in old and (*path, key) not in self.listed:
                    del entries[key]
                elif type(value) is not Tensor:
                    self._drop_newcomers(value, old.get(key), (*path, key))
        elif is_plain_stack(following) and is_plain_stack(previous):
            for pair in zip(following.tensordicts, previous.tensordicts, strict=False):
                self._drop_newcomers(*pair, path)
