"""``rollout``: the arguments and the result of ``EnvBase.rollout``, on rlnb's loop."""

from collections.abc import Callable, Iterable, Sized
from typing import Any

import torch
from tensordict import TensorDictBase, is_tensor_collection
from torchrl.envs import EnvBase

from rlnb._internals import rollouts as private
from rlnb._internals.containers import copy_containers
from rlnb.rollouts._keeping import run_on_kept_loop
from rlnb.rollouts.loop import Loop
from rlnb.rollouts.stepping import checks
from rlnb.rollouts.stepping.engine import Engine
from rlnb.rollouts.stepping.job import Callback, Job
from rlnb.rollouts.stepping.random_actions import Policy
from rlnb.versions import untried

_FEW_STEPS = 10  # too few to be worth looking for a recording


@torch.compiler.disable
def rollout(
    env: EnvBase,
    max_steps: int,
    policy: Callable[..., Any] | None = None,
    callback: Callback | None = None,
    *,
    actions: Iterable[Any] | None = None,
    auto_reset: bool = True,
    auto_cast_to_device: bool = False,
    break_when_any_done: bool | None = None,
    break_when_all_done: bool | None = None,
    return_contiguous: bool | None = False,
    tensordict: TensorDictBase | None = None,
    set_truncated: bool = False,
    out: TensorDictBase | None = None,
    trust_policy: bool = False,
    storing_device: torch.device | str | int | None = None,
    set_state: bool | None = False,
    capture: bool | None = None,
) -> TensorDictBase:
    """Run ``policy`` in ``env`` and return what ``env.rollout`` returns for the same seed.

    Args:
        env: any TorchRL env. ``rlnb.explain`` says how it will be stepped.
        max_steps: the most steps to take.
        policy: a function or module on a TensorDict, or one from observations to actions.
            Without one, actions are random.
        callback: called with the env and the data between steps.
        actions: actions to play in order, in place of a policy.
        auto_reset: whether to reset first. If not, ``tensordict`` is the first step's input.
        auto_cast_to_device: move the data to the policy's device and back at each step.
        break_when_any_done: stop when any episode ends; the default. If this and the next are
            both false, finished episodes are reset and all ``max_steps`` are taken.
        break_when_all_done: stop when all have ended. Finished members repeat their last step.
        return_contiguous: raise if the steps differ in keys or shapes, and do not stack lazily.
        tensordict: the input of the reset, or of the first step. It gains no entries.
        set_truncated: mark the last step as truncated and done.
        out: a TensorDict to write the result into.
        trust_policy: call the policy on the TensorDict, whatever its signature.
        storing_device: the device of the result.
        set_state: passed to ``env.reset``.
        capture: whose code a long rollout without gradients may record once and then replay.
            None: torch's and TorchRL's. True: yours too. False: nobody's.

    Returns:
        The steps, with batch size ``[*env.batch_size, steps]``; the last dimension is "time".
    """
    checks.check_env(env)
    if untried():
        given = {name: value for name, value in locals().items() if name not in ("env", "capture")}
        return env.rollout(**given)
    checks.check_policy(policy)
    checks.check_capture(capture)
    max_steps = checks.as_count("max_steps", max_steps, least=1)
    if break_when_any_done and break_when_all_done:
        raise TypeError("Set at most one of break_when_any_done and break_when_all_done.")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function or None, not {type(callback).__name__}.")
    for name, value in (("tensordict", tensordict), ("out", out)):
        if value is not None and not is_tensor_collection(value):
            raise TypeError(f"{name} must be a TensorDict, not {type(value).__name__}.")
    if tensordict is None and not auto_reset:
        raise RuntimeError("With auto_reset=False, pass the first step's input as tensordict.")
    truncation_keys = _truncation_keys(env) if set_truncated else []
    device = None if storing_device is None else torch.device(storing_device)
    if actions is not None:
        if policy is not None:
            raise ValueError("Pass a policy or actions, not both.")
        if isinstance(actions, Sized):
            max_steps = min(max_steps, checks.as_count("len(actions)", len(actions), least=1))
        policy = _play(env, actions)
    elif policy is not None and not trust_policy:
        policy = private.as_tensordict_policy(policy, env, by_position=True)
    if return_contiguous is None:
        return_contiguous = not private.has_dynamic_specs(env)

    job = Job(max_steps, stands_alone=True, callback=callback, device=device)
    job.dense = return_contiguous
    if break_when_all_done:
        job.until = "all"
    elif break_when_any_done or break_when_any_done is None:
        job.until = "any"
    try:
        data = None if tensordict is None else copy_containers(tensordict)
        data = env.reset(data, set_state=set_state) if auto_reset else env.maybe_reset(data)
        checks.warn_of_lost_memory(policy, data)
        data = copy_containers(data)
        if job.needs_each_row or torch.is_grad_enabled() or max_steps < _FEW_STEPS:
            engine = Engine(env, policy, casts=auto_cast_to_device, is_watched=callback is not None)
            result, _ = Loop(engine, capture).run(data, job, replays=False)
        else:
            result = run_on_kept_loop(env, policy, auto_cast_to_device, capture, data, job)
    except BaseException as error:
        checks.recover(env, error)
        raise

    for key in truncation_keys:
        _truncate_last_step(result, key)
    return result if out is None else _write_into(out, result)


def _play(env: EnvBase, actions: Iterable[Any]) -> Policy:
    key, remaining = next(iter(env.full_action_spec.keys())), iter(actions)

    def play(data: TensorDictBase) -> TensorDictBase:
        try:
            return data.set(key, next(remaining))
        except StopIteration:
            raise ValueError("actions ran out. Give more, or lower max_steps.") from None

    return play


def _truncation_keys(env: EnvBase) -> list[tuple[str, ...]]:
    paths = [(key,) if isinstance(key, str) else key for key in env.done_keys]
    keys = [path for path in paths if path[-1] == "truncated"]
    if not keys:
        raise RuntimeError(
            "set_truncated=True needs a 'truncated' flag. Call env.add_truncated_keys() first."
        )
    return keys


def _truncate_last_step(result: TensorDictBase, key: tuple[str, ...]) -> None:
    truncated_key, done_key = ("next", *key), ("next", *key[:-1], "done")
    truncated = result.get(truncated_key)
    truncated.select(result.ndim - 1, -1).fill_(True)
    result.set(truncated_key, truncated)  # a lazy stack gave a copy
    result.set(done_key, result.get(done_key) | truncated)


def _write_into(out: TensorDictBase, result: TensorDictBase) -> TensorDictBase:
    if out.batch_size != result.batch_size:
        raise RuntimeError(
            f"out has batch size {tuple(out.batch_size)}, but the rollout has "
            f"{tuple(result.batch_size)}. For a fixed length, pass break_when_any_done=False."
        )
    out.update_(result.select(*out.keys(True, True), strict=False))
    return out.refine_names(..., "time")
