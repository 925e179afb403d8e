"""The naive step, and the records that it is raced on."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import NonTensorStack, TensorDict, lazy_stack
from torchrl.envs import GymEnv
from torchrl.envs.utils import step_mdp as torchrl_step_mdp

from rlnb.lab import Benchmark, Candidate
from rlnb.mdp import step_mdp

Device = torch.device | str


def naive_step(data: TensorDict) -> TensorDict:
    result = data.clone()
    result.update(result.pop("next"))
    return result.exclude("action", "reward")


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


def candidates(data: TensorDict) -> dict[str, Any]:
    """The contenders on ``data``. The floor merges plain dicts, and builds no TensorDict."""
    members = [dict(member.items()) for member in getattr(data, "tensordicts", [data])]
    pairs = [(now, dict(now.pop("next").items())) for now in members]

    def merge_dicts() -> list[dict[str, Any]]:
        results = [{**now, **following} for now, following in pairs]
        for result in results:
            del result["action"], result["reward"]
        return results

    return {
        "naive": lambda: naive_step(data),
        "torchrl": lambda: torchrl_step_mdp(data),
        "rlnb": lambda: step_mdp(data),
        "floor": Candidate(merge_dicts, check=False),
    }


def memory(members: int, observations: int, width: int) -> int:
    """Bytes for ``differing_members``, and for the copies of the naive step and the check."""
    return 8 * members * (observations + 1) * (4 * (width + members) + 500)


def _cartpole() -> dict[str, Any]:
    env = GymEnv("CartPole-v1")
    data = env.rand_step(env.reset())
    others = candidates(data)
    return {
        "naive": Candidate(others["naive"], check=False),  # env.step_mdp keeps the action
        "torchrl": lambda: env.step_mdp(data),
        "rlnb": lambda: step_mdp(data, exclude_action=False),
        "floor": others["floor"],
    }


def _agents() -> dict[str, Any]:
    team = lazy_stack([transition(width=4 + i) for i in range(8)])
    data = TensorDict(agents=team.exclude("next"), next={"agents": team["next"]})
    keys: dict[str, Any] = {
        "action_keys": ("agents", "action"),
        "reward_keys": ("agents", "reward"),
    }
    return {
        "torchrl": lambda: torchrl_step_mdp(data, **keys),
        "rlnb": lambda: step_mdp(data, **keys),
    }


def _only_the_action() -> dict[str, Any]:
    data = transition()
    return {
        "torchrl": lambda: torchrl_step_mdp(data, keep_other=False, exclude_action=False),
        "rlnb": lambda: step_mdp(data, keep_other=False, exclude_action=False),
    }


def _on(make: Callable[..., TensorDict], size: int) -> Callable[[], dict[str, Any]]:
    return lambda: candidates(make(size))


BENCHMARKS = [
    Benchmark("mdp/obs-1", "step_mdp, 1 observation", _on(transition, 1), target=4),
    Benchmark("mdp/obs-16", "step_mdp, 16 observations", _on(transition, 16), target=5),
    Benchmark(
        "mdp/lazy-32",
        "step_mdp, lazy stack of 32 differing members",
        _on(differing_members, 32),
        target=4,
    ),
    Benchmark("mdp/cartpole", "step_mdp, CartPole, against env.step_mdp", _cartpole, target=1.5),
    Benchmark("mdp/lazy-1000", "step_mdp, 1,000 differing members", _on(differing_members, 1000)),
    Benchmark("mdp/agents-8", "step_mdp, a nested lazy stack of 8 agents", _agents),
    Benchmark("mdp/only-action", "step_mdp, keeping only the root's action", _only_the_action),
    Benchmark("mdp/strings-32", "step_mdp, a string for each of 32 rows", _on(with_strings, 32)),
]
