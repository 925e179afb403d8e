"""The private parts of TorchRL's envs, transforms and modules that the stepping engine reaches."""

import os
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import tensor_specs
from torchrl.envs import (
    Compose,
    EnvBase,
    GymWrapper,
    ParallelEnv,
    SerialEnv,
    Transform,
    TransformedEnv,
)
from torchrl.envs import utils as env_utils

from rlnb._internals.methods import is_original

# The methods that each fast path stands in for. An env that replaces one of them keeps its own.
STEP_METHODS = ("step", "_step_proc_data", "_assert_tensordict_shape")
MDP_METHODS = ("step_and_maybe_reset", "_step_and_maybe_reset")
RULE_METHODS = ("maybe_reset", "any_done")
RESET_METHODS = ("reset", "_reset_proc_data", "_reset_check_done", "_resolve_set_state")
GYM_METHODS = ("_step", "read_action", "read_done", "read_obs", "read_reward")
TRANSFORM_METHODS = ("_step", "_call", "inv", "_inv_call")

ENV_METHODS = (*STEP_METHODS, *MDP_METHODS, *RULE_METHODS, *RESET_METHODS, *GYM_METHODS)

# The attributes whose values the engine reads once, when it decides how to step an env.
ENV_SETTINGS = (
    *ENV_METHODS,
    *("rand_action", "_run_type_checks", "_device", "_batch_size", "_input_spec", "_output_spec"),
    *("_compiled_step_and_maybe_reset", "_torchrl_native_autoreset", "_envs", "_env"),
    *("wrapper_frame_skip", "_info_dict_reader", "_convert_actions_to_numpy"),
)
TRANSFORM_SETTINGS = (
    *TRANSFORM_METHODS,
    *("_in_keys", "_out_keys", "_in_keys_inv"),
)


def overridden(instance: object, base: type, names: Iterable[str]) -> str | None:
    """The first of ``base``'s methods ``names`` that is replaced, on whichever object or class."""
    own, kind = vars(instance), type(instance)
    for name in names:
        if name in own or getattr(kind, name) != getattr(base, name) or not is_original(base, name):
            return name
    return None


# For `map` over the rows of a record, which then runs no Python.
entries_getter = attrgetter("_tensordict")
frame_getter = attrgetter("_batch_size", "_td_dim_names")


# Envs


def own_step(env: EnvBase, data: TensorDictBase) -> TensorDictBase:
    """The method that an env's author wrote, which returns what goes under "next"."""
    return env._step(data)


def own_reset(env: EnvBase, request: TensorDictBase) -> TensorDictBase:
    """The author's reset, called as TorchRL calls it at the end of an episode."""
    options = {"set_state": False} if env._supports_set_state else {}
    return env._reset(request, **options)


def cache_of(env: EnvBase) -> dict[str, Any]:
    """Where the env keeps what it has worked out from its specs."""
    return vars(env).setdefault("_cache", {})


def own_step_mdp(env: EnvBase) -> Callable[[TensorDictBase], TensorDictBase]:
    return env._step_mdp


def complete_flags(env: EnvBase, outcome: TensorDictBase) -> None:
    """Add the done flags that the env left out, and give all of them their spec's shape."""
    env._complete_done(env.full_done_spec, outcome)


def complete_outcome(env: EnvBase, outcome: TensorDictBase) -> TensorDictBase:
    """``complete_flags``, and give the rewards their spec's shape."""
    return env._step_proc_data(outcome)


def allows_done_after_reset(env: EnvBase) -> bool:
    return env._allow_done_after_reset


def has_dynamic_specs(env: EnvBase) -> bool:
    return env._has_dynamic_specs


def has_static_groups(env: EnvBase) -> bool:
    """Whether a nested observation is marked to be carried over whole."""
    return env._observation_keys_step_mdp != env.observation_keys


def resets_itself(env: EnvBase) -> bool:
    """Whether the env was compiled, or starts new episodes inside its step."""
    own = vars(env)
    return bool(own.get("_torchrl_native_autoreset") or own.get("_compiled_step_and_maybe_reset"))


def post_step_hook(env: EnvBase) -> Callable[..., tuple[TensorDictBase, TensorDictBase]] | None:
    """What TorchRL calls on a step and its successor, or None if that would do nothing."""
    name = ("_post_step_mdp_hooks",)
    if isinstance(env, TransformedEnv) and not overridden(env, TransformedEnv, name):
        hooked = any(overridden(each, Transform, name) for each in transforms_of(env))
        if not hooked and post_step_hook(env.base_env) is None:
            return None
    return env._post_step_mdp_hooks


def is_finished(env: EnvBase, data: TensorDictBase) -> bool:
    """Whether any episode is over. Of nested done flags, only the outermost count."""
    return bool(
        env_utils._terminated_or_truncated(data, full_done_spec=env.full_done_spec, key=None)
    )


def finished_members(env: EnvBase, data: TensorDictBase) -> torch.Tensor | None:
    """Where a top-level done flag is set, or None if there is no such place."""
    marked = data.copy()
    env_utils._terminated_or_truncated(marked, full_done_spec=env.full_done_spec, key="_finished")
    return marked.get("_finished", None)


def ended_members(outcome: TensorDictBase, done_keys: list[Any]) -> torch.Tensor:
    """A mask of the batch's shape: where any of these flags is set."""
    return env_utils._aggregate_end_of_traj(outcome, done_keys=done_keys)


def collections_in(env: EnvBase) -> list[Iterable[Any]]:
    """Live views of what the env holds in lists and dicts: modules, info readers and specs."""
    own = vars(env)
    views = [own["_modules"].values(), own.get("_envs", ()), own.get("_info_dict_reader") or ()]
    if isinstance(env, TransformedEnv) and type(env.transform) is Compose:
        views.append(env.transform._modules["transforms"]._modules.values())
    specs = [own.get("_input_spec"), own.get("_output_spec")]
    for spec in specs:  # it grows as groups are found
        if type(spec) is tensor_specs.Composite:
            views.append(spec._specs.values())
            specs.extend(views[-1])
    return views


def members_of(env: SerialEnv) -> list[EnvBase]:
    """The envs inside. They are built now if they do not exist yet, as at any other use."""
    if env.is_closed:
        env.state_dict()
    return env._envs


def let_start_again(env: EnvBase) -> None:
    """A closed batch of envs starts again from specs that it shares with the present ones.

    They stay locked while anyone holds those, as a recording does. So it is given a copy.
    """
    known: Any = env.meta_data if isinstance(env, (SerialEnv, ParallelEnv)) else None
    if hasattr(known, "specs") and known.specs["input_spec", "full_action_spec"].is_locked:
        known.specs = known.specs.clone()


def copies_through_buffers(env: SerialEnv) -> bool:
    """Whether its members are alike, and their outcomes are gathered in one dense batch."""
    return bool(env._use_buffers) and not env.share_individual_td


def has_worker_died(env: ParallelEnv) -> bool:
    return any(worker._closed or not worker.is_alive() for worker in env._workers)


def stop_workers(env: ParallelEnv) -> None:
    """End the worker processes without talking to them. The env starts new ones when next used."""
    env._workers = [worker for worker in env._workers if not worker._closed]
    env._terminate_and_join_workers(env._workers, timeout=2.0)
    env._cleanup_failed_worker_startup()


# Gymnasium


def gym_env_of(env: GymWrapper) -> Any:
    return env._env


def takes_arrays(env: GymWrapper) -> bool:
    return env._convert_actions_to_numpy


def encoding_is_checked() -> bool:
    return os.environ.get("CHECK_SPEC_ENCODE", "0").lower() in ("1", "true")


# Transforms


def transforms_of(env: EnvBase) -> tuple[Transform, ...]:
    """The env's transforms, in order. A nested ``Compose`` counts as one."""
    if not isinstance(env, TransformedEnv):
        return ()
    transform = env._modules["_transform"]
    if type(transform) is Compose:
        return tuple(transform._modules["transforms"]._modules.values())
    return (transform,)


def transform_step(transform: Transform, data: TensorDictBase, outcome: TensorDictBase) -> Any:
    return transform._step(data, outcome)


def invert(transform: Transform, data: TensorDictBase) -> Any:
    return transform._inv_call(data)


# Policies


def as_tensordict_policy(policy: Any, env: EnvBase, *, by_position: bool) -> Any:
    """Wrap a function of tensors. ``rollout`` matches by position, a ``Collector`` by name."""
    return env_utils._make_compatible_policy(
        policy, env.observation_spec, env=env, fast_wrap=by_position
    )
