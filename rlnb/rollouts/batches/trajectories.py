"""A new trajectory id for each new episode."""

from typing import Any

from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from rlnb._internals import rollouts as private
from rlnb._internals.containers import new_tensordict
from rlnb.rollouts.stepping.job import NewIds


def _outermost(done_keys: list[Any]) -> list[Any]:
    """The flags that end an episode. One agent's does not, if the team has a flag too."""
    groups = {key: () if isinstance(key, str) else key[:-1] for key in done_keys}
    return [
        key
        for key, group in groups.items()
        if not any(group[:depth] in groups.values() for depth in range(len(group)))
    ]


def _ended_in(row: TensorDictBase, env: EnvBase) -> Any:
    return private.ended_members(row.get("next"), _outermost(env.done_keys))


def renumber(env: EnvBase, data: TensorDictBase, row: TensorDictBase, new_ids: NewIds) -> None:
    """Give each member whose episode ended in ``row`` a new id in ``data``, the next input."""
    ids = row.get(("collector", "traj_ids"))
    if not ids.ndim and "done" in env.done_keys and row.get(("next", "done")).any():
        ids = new_ids(1, ids.device).view(())  # a single env needs no mask
    elif count := int((ended := _ended_in(row, env).to(ids.device)).sum()):
        ids = ids.masked_scatter(ended, new_ids(count, ids.device)).view(ids.shape)
    else:
        ids = ids.clone()  # the row's tensors belong to the record
    data.set("collector", new_tensordict({"traj_ids": ids}, data.batch_size))
