"""Errors that name their cause.

The data is compared with the specs at the first step only. Other causes are looked for after
something has failed, so a sound rollout pays nothing for them.
"""

import operator
import warnings
from collections.abc import Iterator
from typing import Any

from tensordict import TensorDict, TensorDictBase, unravel_key
from tensordict.nn import TensorDictModuleBase
from torch import Size, Tensor
from torchrl.data import Composite, NonTensor, OneHot, StackedComposite, TensorSpec
from torchrl.envs import EnvBase, GymWrapper, ParallelEnv, TransformedEnv

from rlnb._internals import rollouts as private
from rlnb._internals.containers import entries_of, is_plain_stack
from rlnb._internals.specs import specs_of


def check_env(env: object) -> None:
    if not isinstance(env, EnvBase):
        raise TypeError(
            f"env must be a TorchRL env, not {type(env).__name__}. Wrap a Gymnasium env in "
            "torchrl.envs.GymWrapper; call a function that makes an env."
        )


def check_policy(policy: object) -> None:
    if policy is not None and not callable(policy):
        raise TypeError(
            f"policy must be a module, a function or None, not {type(policy).__name__}. "
            "Check the order of the arguments."
        )


def check_capture(capture: object) -> None:
    if capture is not None and not isinstance(capture, bool):
        raise TypeError(f"capture must be None, True or False, not {capture!r}.")


def as_count(name: str, value: Any, least: int) -> int:
    """``value`` as an int. A whole float such as 1e6 will do."""
    try:
        count = int(value) if isinstance(value, float) and value % 1 == 0 else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}.") from None
    if count < least:
        raise ValueError(f"{name} must be at least {least}, not {count}.")
    return count


def _leaves(spec: Any, data: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[Any, Any, Any]]:
    """Each leaf of ``spec`` as (key, spec, the value in ``data`` or None)."""
    if type(spec) is StackedComposite and is_plain_stack(data):
        if spec.shape == data.batch_size:
            for pair in zip(spec.unbind(data.stack_dim), data.tensordicts, strict=True):
                # A batched env may pass on only the entries that all members have.
                yield from (leaf for leaf in _leaves(*pair, path) if leaf[2] is not None)
    elif type(spec) is Composite:
        if data is None or type(data) is TensorDict:
            entries = {} if data is None else entries_of(data)
            for name, part in specs_of(spec).items():
                yield from _leaves(part, entries.get(name), (*path, name))
    elif isinstance(spec, TensorSpec) and not isinstance(spec, (Composite, NonTensor)):
        yield (path[0] if len(path) == 1 else path), spec, data


def _misfit(author: str, key: Any, spec: TensorSpec, value: Any, leading: Size) -> str | None:
    if not isinstance(value, Tensor) or value.is_nested:
        return None
    expected = leading + spec.shape
    # TorchRL runs with a missing or a spare dimension of one, and -1 stands for any size.
    if -1 in expected or value.numel() == expected.numel():
        return None
    return (
        f"The {author} wrote {key!r} with shape {tuple(value.shape)}, but the env's spec says "
        f"{tuple(expected)}. Change the {author} or the spec so that they agree."
    )


def _leading(env: EnvBase, data: TensorDictBase) -> Size:
    return data.batch_size[: data.ndim - len(env.batch_size)]


def _misfits(author: str, specs: Composite, env: EnvBase, data: TensorDictBase) -> list[str]:
    leading = _leading(env, data)
    return [text for leaf in _leaves(specs, data) if (text := _misfit(author, *leaf, leading))]


def check_inputs(env: EnvBase, data: TensorDictBase) -> None:
    """Compare the first observation and action with their specs. TorchRL runs if they differ."""
    misfits = _misfits("env", env.full_observation_spec, env, data)
    for text in misfits + _misfits("policy", env.full_action_spec, env, data):
        warnings.warn(text, stacklevel=2)


def check_outcome(env: EnvBase, outcome: TensorDictBase) -> None:
    """Compare the observations that the first step returned with their specs."""
    leading = _leading(env, outcome)
    for key, spec, value in _leaves(env.full_observation_spec, outcome):
        if value is None:
            text: str | None = (
                f"The env's step did not return {key!r}, which its observation spec lists. "
                "Return it, or remove it from the spec."
            )
        elif isinstance(value, Tensor) and value.dtype != spec.dtype:
            text = (
                f"The env wrote {key!r} as {value.dtype}, but its spec says {spec.dtype}. "
                "Change the env or the spec so that they agree."
            )
        else:
            text = _misfit("env", key, spec, value, leading)
        if text:
            warnings.warn(text, stacklevel=2)


def check_rewards(env: EnvBase, outcome: TensorDictBase) -> None:
    for key, spec, value in _leaves(env.full_reward_spec, outcome):
        if value is None:
            raise KeyError(
                f"The env's step did not return {key!r}, which its reward spec lists. Return it."
            )
        if text := _misfit("env", key, spec, value, _leading(env, outcome)):
            raise ValueError(text)


def _is_shifted(space: Any) -> bool:
    parts = getattr(space, "spaces", None)
    if parts is not None:
        return any(map(_is_shifted, parts.values() if isinstance(parts, dict) else parts))
    start = getattr(space, "start", None)
    return start is not None and bool(start.any())


def check_spaces(env: GymWrapper, maps_actions: bool) -> None:
    """Refuse ``Discrete(n, start=k)``: TorchRL's spec for it counts from 0 whatever ``k`` is."""
    gym = private.gym_env_of(env)
    maps_actions = maps_actions or bool(private.overridden(env, GymWrapper, ["read_action"]))
    space = getattr(gym, "action_space", None)
    if not maps_actions and _is_shifted(space):
        raise ValueError(
            f"The actions of {space} do not start at 0, but TorchRL would send ones that do. "
            "Wrap the env in gymnasium.wrappers.TransformAction, with a space that starts at 0."
        )
    space = getattr(gym, "observation_space", None)
    if _is_shifted(space) and any(
        isinstance(spec, OneHot) for spec in env.full_observation_spec.values(True, True)
    ):
        raise ValueError(
            f"The observations of {space} do not start at 0, so TorchRL would encode them wrongly. "
            "Wrap the env in gymnasium.wrappers.TransformObservation, with a space that does."
        )


def _memory_keys(policy: TensorDictModuleBase) -> list[Any]:
    """The keys that a policy reads, and writes under "next" for its own next call."""
    return [key for key in policy.in_keys if unravel_key(("next", key)) in policy.out_keys]


def warn_of_lost_memory(policy: Any, data: TensorDictBase) -> None:
    if isinstance(policy, TensorDictModuleBase) and hasattr(policy, "in_keys"):
        lost = [key for key in _memory_keys(policy) if data.get(key, None) is None]
        if lost:
            warnings.warn(
                f"The env does not carry {lost}, so the policy forgets everything at each step. "
                "Append torchrl.modules.get_primers_from_module(policy) to the env.",
                stacklevel=2,
            )


def _listing(data: TensorDictBase) -> list[Any]:
    return sorted(data.keys(True, True), key=str)


def explain_policy_failure(error: Exception, policy: Any, data: TensorDictBase) -> None:
    """Raise a ``KeyError`` from ``error`` if the policy lacks an input."""
    if not isinstance(policy, TensorDictModuleBase) or getattr(policy, "partial_tolerant", False):
        return
    optional, present = _memory_keys(policy), data.keys(True)
    missing = [key for key in policy.in_keys if key not in present and key not in optional]
    if missing:
        cure = "Append InitTracker() to the env" if "is_init" in missing else "Change its in_keys"
        raise KeyError(
            f"The policy reads {missing}, but the env gives {_listing(data)}. {cure}."
        ) from error


def check_writes_actions(policy: Any, env: EnvBase) -> None:
    """After random frames, the env would not miss the action: it would repeat the last one."""
    if not isinstance(policy, TensorDictModuleBase) or not getattr(policy, "out_keys", None):
        return
    written = {key if isinstance(key, str) else key[0] for key in policy.out_keys}
    if not any((key if isinstance(key, str) else key[0]) in written for key in env.action_keys):
        raise KeyError(
            f"The env needs the action {env.action_keys}, but the policy writes "
            f"{policy.out_keys}. Change the policy's out_keys."
        )


def explain_env_failure(error: Exception, env: EnvBase, data: TensorDictBase) -> None:
    """Raise a ``KeyError`` from ``error`` if the env lacks an action."""
    missing = [key for key, _, value in _leaves(env.full_action_spec, data) if value is None]
    if missing:
        raise KeyError(
            f"The env needs the action {missing}, but after the policy the data holds "
            f"{_listing(data)}. Change the policy's out_keys."
        ) from error


def add_note(error: BaseException, note: str) -> None:
    """``error.add_note(note)``, which Python 3.10 lacks. The error keeps its type."""
    vars(error).setdefault("__notes__", []).append(note)


def recover(env: EnvBase, error: BaseException) -> None:
    """Leave ``env`` usable after ``error``.

    Only worker processes need it: one may have died, or a reply may have been left unread.
    """
    while isinstance(env, TransformedEnv):
        env = env.base_env
    if type(env) is not ParallelEnv or env.is_closed:
        return
    if isinstance(error, (KeyboardInterrupt, EOFError, ConnectionError)) or private.has_worker_died(
        env
    ):
        private.stop_workers(env)
        add_note(error, "The ParallelEnv will start new workers when next used. Seed it again.")
