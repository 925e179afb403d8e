"""Stepping the MDP: from the record of one transition to the input of the next.

After ``env.step`` a TensorDict holds time t at its root and time t + 1 under ``"next"``. To step is
to lay the second over the first and leave out what is spent. No tensor has to be touched for that:
the work is one dict merge for each group of entries.
"""

from typing import Any

from tensordict import (
    NestedKey,
    TensorDict,
    TensorDictBase,
    UnbatchedTensor,
    is_tensor_collection,
    is_tensorclass,
    unravel_key,
)
from tensordict.utils import is_non_tensor
from torch import Tensor
from torchrl import envs

from rlnb._internals.containers import (
    batch_size_of,
    copy_containers,
    device_of,
    entries_of,
    has_members,
    names_of,
    new_like,
    new_stack,
    new_tensorclass_like,
    read,
    read_names,
    rebuild,
    stack_name_of,
    tensorclass_fields,
    tensorclass_storage,
)
from rlnb.versions import untried

__all__ = ["step_mdp"]

#: The keys to leave out of one group. None drops the entry; a dict lists what to drop inside it.
Spent = dict[str, "Spent | None"]
_NOTHING: dict[str, Any] = {}


def step_mdp(
    tensordict: TensorDictBase,
    next_tensordict: TensorDictBase | None = None,
    keep_other: bool = True,
    exclude_reward: bool = True,
    exclude_done: bool = False,
    exclude_action: bool = True,
    reward_keys: NestedKey | list[NestedKey] = "reward",
    done_keys: NestedKey | list[NestedKey] = "done",
    action_keys: NestedKey | list[NestedKey] = "action",
) -> TensorDictBase:
    """Move the entries under ``"next"`` to the root of a new TensorDict.

    The result shares its tensors with ``tensordict`` and none of its containers. Lazy stacks are
    stepped member by member, so their members may differ in keys and shapes.

    Args:
        tensordict: a transition, with a ``"next"`` entry. It is not changed.
        next_tensordict: if given, it is updated with the result and returned.
        keep_other: keep the root's entries where ``"next"`` has none to replace them.
        exclude_reward, exclude_done, exclude_action: leave out those keys.
        reward_keys, done_keys, action_keys: a key or a list of keys. A tuple is one nested key.
    """
    if untried():
        flags = keep_other, exclude_reward, exclude_done, exclude_action
        keys = reward_keys, done_keys, action_keys
        return envs.step_mdp(tensordict, next_tensordict, *flags, *keys)
    spent: Spent = {}
    if exclude_reward:
        _mark(spent, reward_keys, "reward_keys")
    if exclude_done:
        _mark(spent, done_keys, "done_keys")
    if exclude_action:
        _mark(spent, action_keys, "action_keys")
    kept = None if keep_other else [] if exclude_action else _paths(action_keys, "action_keys")

    result = _step(tensordict, spent, kept)
    return result if next_tensordict is None else _write(result, next_tensordict)


def _step(data: Any, spent: Spent, kept: list[tuple[str, ...]] | None) -> Any:
    """Step one transition. Of its root only ``kept`` survives, or everything if that is None."""
    if type(data) is not TensorDict:
        if has_members(data):
            members = [_step(member, spent, kept) for member in data.tensordicts]
            return new_stack(members, data.stack_dim, stack_name_of(data))
        if not _is_group(data):
            raise TypeError(f"step_mdp takes a TensorDict or a tensorclass, not {_kind(data)}.")
        if is_tensorclass(data):
            return _step(tensorclass_storage(data), spent, kept)
        data = rebuild(None, read(data), data.batch_size, data.device, read_names(data))

    now = entries_of(data).copy()
    following = now.pop("next", None)
    if type(following) is not TensorDict and not _is_group(following):
        if following is None:
            raise KeyError(
                f"step_mdp needs a 'next' entry, but the keys are {sorted(now)}. "
                "Pass what env.step returns, and step it once."
            )
        raise TypeError(f"The 'next' entry must be a TensorDict, not {_kind(following)}.")
    if kept is None:
        return _overlay(new_like(data, now), following, spent)
    return _overlay(data.select(*kept, strict=False) if kept else None, following, spent)


def _overlay_entries(old: dict[str, Any], new: dict[str, Any], spent: Spent) -> dict[str, Any]:
    """``{**old, **new}`` at every depth, without the spent keys or the groups that they empty."""
    result = {}
    for key, value in {**old, **new}.items():
        spent_inside = spent.get(key, _NOTHING)
        if spent_inside is None:
            continue
        if type(value) is Tensor:
            result[key] = value
        elif type(value) is TensorDict or _is_group(value):
            under = old.get(key) if key in new else None
            group = _overlay(under if _is_group(under) else None, value, spent_inside)
            if not _is_empty(group):
                result[key] = group
        else:
            result[key] = copy_containers(value)  # non-tensor data sits in a container of its own
    return result


def _overlay(old: Any, new: Any, spent: Spent) -> Any:
    """Lay the group ``new`` over the group ``old``, which may be None, in a new container."""
    if type(new) is TensorDict:
        if old is None:
            return new_like(new, _overlay_entries(_NOTHING, entries_of(new), spent))
        if (
            type(old) is TensorDict
            and batch_size_of(old) == batch_size_of(new)
            and device_of(old) == device_of(new)
            and names_of(old) == names_of(new)
        ):
            return new_like(new, _overlay_entries(entries_of(old), entries_of(new), spent))
    if is_tensorclass(new) or is_tensorclass(old):
        return _overlay_tensorclasses(old, new, spent)
    if has_members(new) or has_members(old):
        return _overlay_stacks(old, new, spent)
    return _overlay_unlike(old, new, spent)


def _overlay_stacks(old: Any, new: Any, spent: Spent) -> Any:
    """Pair the members. Reading a key of a whole stack would copy, or fail where they differ."""
    if has_members(new) and (old is None or (has_members(old) and _layout(old) == _layout(new))):
        olds = [None] * len(new.tensordicts) if old is None else old.tensordicts
        members = [_overlay(a, b, spent) for a, b in zip(olds, new.tensordicts, strict=True)]
        name = stack_name_of(new) or (None if old is None else stack_name_of(old))
        return new_stack(members, new.stack_dim, name)

    old = _leftovers(_overlay(None, old, spent), new)
    if old is None:
        return _overlay(None, new, spent)
    dim = (new if has_members(new) else old).stack_dim
    pairs = zip(old.unbind(dim), new.unbind(dim), strict=True)  # views, where a side is dense
    result = new_stack([_overlay(a, b, spent) for a, b in pairs], dim)
    names = [name or old_name for name, old_name in zip(new.names, old.names, strict=True)]
    return result.rename_(*names) if any(names) else result


def _leftovers(old: Any, new: Any) -> Any:
    """The part of ``old`` that can be split in the same way as ``new``, or None."""
    if _is_empty(old):
        return None
    if old.batch_size == new.batch_size:
        return old
    if not has_members(old):
        entries = {key: value for key, value in read(old).items() if _fits(value, new)}
        return rebuild(old, entries, new.batch_size, old.device, None)
    if old.batch_dims == new.batch_dims:
        return None  # the group changed size, and nothing says which members are still there
    raise ValueError(
        f"A lazy stack of batch size {list(old.batch_size)} is a group of batch size "
        f'{list(new.batch_size)} under "next". Give both the same number of batch dimensions.'
    )


def _overlay_tensorclasses(old: Any, new: Any, spent: Spent) -> Any:
    """The result is a tensorclass too, provided that it has a field for every entry."""
    below, above = (tensorclass_storage(x) if is_tensorclass(x) else x for x in (old, new))
    result = _overlay(below, above, spent)
    for template in (new, old):
        if is_tensorclass(template) and tensorclass_fields(template).issuperset(result.keys()):
            return new_tensorclass_like(template, result)
    return result


def _overlay_unlike(old: Any, new: Any, spent: Spent) -> Any:
    """The general path: subclasses, and groups whose batch size, device or names change."""
    entries = _overlay_entries(_NOTHING if old is None else read(old), read(new), spent)
    shaped = new
    if old is not None and old.batch_size != new.batch_size:
        fitting = {key: value for key, value in entries.items() if _fits(value, new)}
        if len(fitting) < len(entries) and all(_fits(value, old) for value in entries.values()):
            shaped = old
        else:
            entries = fitting  # the rest describes a set of agents that no longer exists
    names = read_names(shaped)
    if names is None and old is not None and old.batch_dims == shaped.batch_dims:
        names = read_names(old)
    on_one_device = all(value.device == new.device for value in entries.values())
    return rebuild(new, entries, shaped.batch_size, new.device if on_one_device else None, names)


def _write(result: Any, destination: Any) -> Any:
    if not _is_group(destination):
        raise TypeError(f"next_tensordict must be a TensorDict or None, not {_kind(destination)}.")
    shared_dims = min(destination.batch_dims, result.batch_dims)
    if destination.batch_size[:shared_dims] != result.batch_size[:shared_dims]:
        raise ValueError(
            f"next_tensordict has batch size {list(destination.batch_size)}, but the step has "
            f"{list(result.batch_size)}. Pass one that matches, or None."
        )
    return destination.update(result)


def _mark(spent: Spent, keys: NestedKey | list[NestedKey], argument: str) -> None:
    if type(keys) is str:
        spent[keys] = None
        return
    for path in _paths(keys, argument):
        group: Any = spent
        for part in path[:-1]:
            group = group.setdefault(part, {})
            if group is None:  # the whole group is spent already
                break
        else:
            group[path[-1]] = None


def _paths(keys: NestedKey | list[NestedKey], argument: str) -> list[tuple[str, ...]]:
    paths = []
    for key in keys if isinstance(keys, list) else [keys]:
        if not _is_key(key):
            raise TypeError(
                f"{argument} takes a string, a tuple of strings for one nested key, "
                f"or a list of such keys, not {key!r}."
            )
        path = unravel_key(key)
        paths.append((path,) if isinstance(path, str) else path)
    return paths


def _is_key(key: object) -> bool:
    return isinstance(key, str) or (isinstance(key, tuple) and bool(key) and all(map(_is_key, key)))


def _is_group(value: object) -> bool:
    return type(value) is TensorDict or (
        value is not None and is_tensor_collection(value) and not is_non_tensor(value)
    )


def _is_empty(group: Any) -> bool:
    if type(group) is TensorDict:
        return not entries_of(group)
    if has_members(group):
        return all(_is_empty(member) for member in group.tensordicts)
    return _is_empty(tensorclass_storage(group)) if is_tensorclass(group) else not read(group)


def _fits(value: Any, group: Any) -> bool:
    return isinstance(value, UnbatchedTensor) or value.shape[: group.batch_dims] == group.batch_size


def _layout(stack: Any) -> tuple[int, int]:
    return stack.stack_dim, len(stack.tensordicts)


def _kind(value: object) -> str:
    return type(value).__name__
