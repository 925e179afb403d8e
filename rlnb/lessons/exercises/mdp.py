"""The exercises of lesson 3."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, lazy_stack

from rlnb import lab
from rlnb.benchmarks.mdp import transition
from rlnb.mdp import step_mdp

Tree = dict[str, Any]


def overlay(old: Tree, new: Tree) -> Tree:
    result = {**old, **new}
    for key, value in result.items():
        if isinstance(value, dict):
            result[key] = overlay(old.get(key, {}), new.get(key, {}))
    return result


def _overlay_cases() -> Iterator[tuple[Tree, Tree]]:
    yield {"obs": 0, "memory": 7}, {"obs": 1}
    yield {"arm": {"angle": 0, "goal": 5}}, {"arm": {"angle": 1}}
    yield {"obs": 0}, {"obs": 1, "camera": {"pixels": 2}}
    yield {"plan": {"goal": 3}}, {"obs": 1}
    yield {"a": {"b": {"c": 0, "d": 1}}, "e": {"f": {"g": 2}}}, {"a": {"b": {"c": 3}}}
    yield {}, {}


def _dicts_in(tree: Any) -> set[int]:
    return {id(tree)}.union(*map(_dicts_in, tree.values())) if isinstance(tree, dict) else set()


def _run_overlay(function: Callable[..., Any], old: Tree, new: Tree) -> Tree:
    result = function(old, new)
    if _dicts_in(result) & (_dicts_in(old) | _dicts_in(new)):
        raise lab.Disagreement("The result shares a dict with the arguments.")
    return result


def _shares_lone_groups(old: Tree, new: Tree) -> Tree:
    both = {key for key in old.keys() & new.keys() if isinstance(old[key], dict)}
    return {**old, **new, **{key: _shares_lone_groups(old[key], new[key]) for key in both}}


def _any_tree(draw: lab.Draw, depth: int) -> Tree:
    """The keys "a" and "b" hold values, and "group" and "team" hold dicts."""
    keys = draw.some(["a", "b", "group", "team"] if depth else "ab", most=3)
    values = 1, 0, 2, -1, None, "", 0.5
    return {k: draw.choice(*values) if k in "ab" else _any_tree(draw, depth - 1) for k in keys}


def _any_trees(draw: lab.Draw) -> tuple[Tree, Tree]:
    return _any_tree(draw, depth=3), _any_tree(draw, depth=3)


def _skips_zeros(old: Tree, new: Tree) -> Tree:
    return {
        key: _skips_zeros(old.get(key, {}), new.get(key, {}))
        if isinstance(value, dict)
        else new.get(key) or old.get(key)
        for key, value in {**old, **new}.items()
    }


overlay_exercise = lab.Exercise(
    overlay,
    _overlay_cases,
    inputs=_any_trees,
    trials=100,
    run=_run_overlay,
    unchanged=["old", "new"],
    mistakes={
        lambda old, new: {**old, **new}: "A flat merge hands over whole groups. Merge inside them.",
        _shares_lone_groups: "A group that only one side has needs a dict of its own too.",
        lambda old, new: overlay(new, old): "Where both have a key, the new value wins.",
        _skips_zeros: "0 is a value too. Ask whether the key is there.",
    },
)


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


def _reads_the_shared_keys(now: TensorDict, following: TensorDict) -> TensorDict:
    return step_team(now, following.select(*following.keys()))


def _any_entries(draw: lab.Draw, keys: list[Any], batch: list[int], width: int) -> TensorDict:
    return TensorDict({key: draw.tensor(*batch, width) for key in keys}, batch)


def _any_team(draw: lab.Draw) -> tuple[TensorDict, TensorDict]:
    agents, batch = range(draw.integer(1, 4)), draw.shape()
    dim, keys = draw.integer(0, len(batch)), ["lidar", ("arm", "angle"), ("arm", "goal")]
    now, following = (
        [_any_entries(draw, ["obs", *draw.some(keys)], batch, width + i) for i in agents]
        for width in (1, draw.integer(1, 2))  # a new entry need not fit the old one's memory
    )
    return lazy_stack(now, dim), lazy_stack(following, dim)


team_exercise = lab.Exercise(
    step_team,
    _team_cases,
    inputs=_any_team,
    trials=30,
    unchanged=["now", "following"],
    mistakes={
        _reads_the_shared_keys: "A stack lists only the keys that all its members have.",
        lambda now, following: now.update(following): "update writes into `now`. Copy each member.",
        lambda now, following: following.copy(): "An entry that has no successor stays.",
        lambda *stacks: lazy_stack(step_team(*stacks).tensordicts): "Keep the stack_dim.",
    },
)


def step_and_centre(record: TensorDict, mean: torch.Tensor) -> TensorDict:
    result = step_mdp(record)
    result["obs"] = result["obs"] - mean  # a new tensor, in a container that is ours alone
    return result


def _centre_cases() -> Iterator[tuple[TensorDict, torch.Tensor]]:
    for width in (1, 2, 3):
        old, new, memory, mean = (torch.randn(width) for _ in range(4))
        yield TensorDict(obs=old, memory=memory, action=1, next={"obs": new, "reward": 0.0}), mean


def _any_record(draw: lab.Draw) -> tuple[TensorDict, torch.Tensor]:
    batch, width, others = draw.shape(), draw.integer(1, 3), ["goal", "done", ("arm", "angle")]
    record = _any_entries(draw, ["obs", "action", *draw.some(others)], batch, width)
    record["next"] = _any_entries(draw, ["obs", "reward", *draw.some(others)], batch, width)
    record["next", "obs"] = draw.stored(*batch, width)
    return record, draw.tensor(width)


def _run_centre(function: Callable[..., Any], record: Any, mean: Any) -> TensorDict:
    addresses = {tensor.data_ptr() for tensor in record.values(True, True)}
    result = function(record, mean)
    for key, tensor in result.items(True, True) if isinstance(result, TensorDict) else ():
        if key != "obs" and tensor.data_ptr() not in addresses:
            raise lab.Disagreement(f"The entry {key!r} was copied.")
    return result


def _centres_in_place(record: TensorDict, mean: torch.Tensor) -> TensorDict:
    result = step_mdp(record)
    result["obs"] -= mean
    return result


centre_exercise = lab.Exercise(
    step_and_centre,
    _centre_cases,
    inputs=_any_record,
    run=_run_centre,
    unchanged=["record", "mean"],
    mistakes={
        _centres_in_place: "This is the trap: `-=` edits the tensor that the record holds too.",
        lambda record, mean: _centres_in_place(record.clone(), mean): (
            "A subtraction makes a new tensor by itself, so nothing needs a clone."
        ),
    },
)


def step_flat(record: TensorDict) -> TensorDict:
    # Nothing at the root outlives the step, so there is nothing to merge. `exclude` makes a new
    # container, and does not check the entries again.
    return record["next"].exclude("reward")


def _flat_cases() -> Iterator[tuple[TensorDict]]:
    return ((transition(observations, width=1),) for observations in (1, 2, 64))


def _by_merging(record: TensorDict) -> TensorDict:
    merged = {**record, **record["next"]}
    for spent in ("next", "action", "reward"):
        del merged[spent]
    return TensorDict(merged, record.batch_size)


def _drops_the_reward_in_place(record: TensorDict) -> TensorDict:
    return record["next"].exclude("reward", inplace=True)


def _wide_record(answer: Callable[..., TensorDict]) -> dict[str, Any]:
    record = transition(observations=16)
    steps: dict[str, Any] = {"yours": answer, "rlnb": step_mdp}
    return {name: partial(step, record) for name, step in steps.items()}


def _any_flat_record(draw: lab.Draw) -> tuple[TensorDict]:
    batch, keys = draw.shape(), draw.some(["obs", "done", "reward_sum", "last_action"], fewest=1)
    record = _any_entries(draw, ["action", *draw.some(keys)], batch, 1)
    return (record.set("next", _any_entries(draw, draw.shuffled([*keys, "reward"]), batch, 1)),)


speed_exercise = lab.Exercise(
    step_flat,
    _flat_cases,
    inputs=_any_flat_record,
    unchanged=["record"],
    rules=[lab.calls(step_mdp, at_most=0), lab.at_most(operations=0, python_calls=40)],
    mistakes={
        lambda record: step_flat(record.clone()): "A clone copies every tensor.",
        _by_merging: "The constructor checks each entry. Which method of a TensorDict does not?",
        _drops_the_reward_in_place: "The record goes to the replay buffer, and needs its reward.",
        lambda record: step_mdp(record): "That is your rival. You know more about the record.",
    },
    contenders=_wide_record,
)
