"""Lesson 3, stepping the MDP: the naive step, the workloads and the exercises."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import NonTensorStack, TensorDict, lazy_stack
from torchrl.envs import GymEnv
from torchrl.envs.utils import step_mdp as torchrl_step_mdp

from rlnb._internals.containers import new_like
from rlnb.lab import Benchmark, Candidate, Exercise
from rlnb.mdp import _overlay_entries as overlay_entries
from rlnb.mdp import step_mdp

__all__ = [
    "BENCHMARKS",
    "EXERCISES",
    "candidates",
    "centre_exercise",
    "differing_members",
    "memory",
    "naive_step",
    "new_like",
    "overlay_entries",
    "overlay_exercise",
    "team_exercise",
    "transition",
    "with_strings",
]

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


def overlay(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    result = {**old, **new}
    for key, value in result.items():
        if isinstance(value, dict):
            result[key] = overlay(old.get(key, {}), new.get(key, {}))
    return result


def _overlay_cases() -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    yield {"obs": 0, "memory": 7}, {"obs": 1}
    yield {"arm": {"angle": 0, "goal": 5}}, {"arm": {"angle": 1}}
    yield {"obs": 0}, {"obs": 1, "camera": {"pixels": 2}}
    yield {"plan": {"goal": 3}}, {"obs": 1}
    yield {"a": {"b": {"c": 0, "d": 1}}, "e": {"f": {"g": 2}}}, {"a": {"b": {"c": 3}}}
    yield {}, {}


def _dicts_in(tree: Any) -> set[int]:
    return {id(tree)}.union(*map(_dicts_in, tree.values())) if isinstance(tree, dict) else set()


def _run_overlay(function: Callable[..., Any], old: Any, new: Any) -> dict[str, Any]:
    result = function(old, new)
    shared = _dicts_in(result) & (_dicts_in(old) | _dicts_in(new))
    return {"result": result, "dicts shared with the inputs": len(shared), "inputs": (old, new)}


def step_team(now: TensorDict, following: TensorDict) -> TensorDict:
    pairs = zip(now.tensordicts, following.tensordicts, strict=True)
    members = [old.copy().update(new) for old, new in pairs]
    return lazy_stack(members, following.stack_dim)


def _team_cases() -> Iterator[tuple[TensorDict, TensorDict]]:
    for agents, lidar, batch, dim in [(2, 0, [], 0), (2, 1, [], 0), (3, 1, [2], 0), (3, 1, [2], 1)]:
        now, following = (
            [TensorDict(obs=torch.randn(*batch, 1 + i), batch_size=batch) for i in range(agents)]
            for _ in range(2)
        )
        if lidar:
            now[0]["memory"], following[1]["lidar"] = torch.randn(2, *batch, 2)
        yield lazy_stack(now, dim), lazy_stack(following, dim)


def _run_team(function: Callable[..., Any], now: Any, following: Any) -> dict[str, Any]:
    return {"result": function(now, following), "now afterwards": now}


def step_and_centre(record: TensorDict, mean: torch.Tensor) -> TensorDict:
    result = step_mdp(record)
    result["obs"] = result["obs"] - mean  # a new tensor, in a container that is ours alone
    return result


def _centre_cases() -> Iterator[tuple[TensorDict, torch.Tensor]]:
    for width in (1, 2, 3):
        old, new, memory, mean = torch.randn(4, width)
        yield TensorDict(obs=old, memory=memory, action=1, next={"obs": new, "reward": 0.0}), mean


def _run_centre(function: Callable[..., Any], record: Any, mean: Any) -> dict[str, Any]:
    result = function(record, mean)
    copied = result["memory"] is not record["memory"]
    return {"result": result, "record afterwards": record, "memory was copied": copied}


overlay_exercise = Exercise(overlay, _overlay_cases, run=_run_overlay)
team_exercise = Exercise(step_team, _team_cases, run=_run_team)
centre_exercise = Exercise(step_and_centre, _centre_cases, run=_run_centre)
EXERCISES = [overlay_exercise, team_exercise, centre_exercise]
