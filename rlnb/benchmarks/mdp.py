"""One `step_mdp`, on records of several shapes."""

from typing import Any

import torch
from tensordict import NonTensorStack, TensorDict, lazy_stack
from torchrl.envs.utils import step_mdp as torchrl_step_mdp

from rlnb.lab import Candidate
from rlnb.mdp import step_mdp

Device = torch.device | str


def transition(observations: int = 1, width: int = 4, device: Device = "cpu") -> TensorDict:
    """What one ``env.step`` returns, with ``observations`` entries of ``width`` numbers each."""

    def moment(signal: str) -> TensorDict:
        entries = {f"obs_{i}": torch.randn(width, device=device) for i in range(observations)}
        entries[signal] = torch.randn(1, device=device)
        entries["done"] = torch.zeros(1, dtype=torch.bool, device=device)
        return TensorDict(entries)

    return moment("action").set("next", moment("reward"))


def differing_members(
    members: int = 32, observations: int = 1, width: int = 4, device: Device = "cpu"
) -> TensorDict:
    """A lazy stack of transitions. No two have one width, and every other has an extra entry."""
    return lazy_stack([transition(observations + i % 2, width + i, device) for i in range(members)])


def with_strings(rows: int, device: Device = "cpu") -> TensorDict:
    """A batch of transitions whose next observations include one string each."""
    data = transition(device=device).expand(rows).clone()
    return data.set(("next", "text"), NonTensorStack(*(f"row {i}" for i in range(rows))))


def steps(data: TensorDict) -> dict[str, Any]:
    """The contenders on ``data``. The floor merges plain dicts, and builds no TensorDict."""
    members = [dict(member.items()) for member in getattr(data, "tensordicts", [data])]
    pairs = [(now, dict(now.pop("next").items())) for now in members]

    def merge_dicts() -> list[dict[str, Any]]:
        results = [{**now, **following} for now, following in pairs]
        for result in results:
            del result["action"], result["reward"]
        return results

    return {
        "torchrl": lambda: torchrl_step_mdp(data),
        "rlnb": lambda: step_mdp(data),
        "floor": Candidate(merge_dicts, check=False),
    }
