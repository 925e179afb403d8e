"""One step at a time, for any env and any policy.

Two streams of data pass through it. The *live* TensorDict goes from the policy to the env and on
to the next step, and holds the very tensors that they made. Each step also leaves a *row*, a copy
that only the batch sees.
"""

from functools import cached_property
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torchrl.envs import EnvBase

from rlnb._internals import rollouts as private
from rlnb.networks import Caller
from rlnb.rollouts.batches.copies import Copier, deep_copy
from rlnb.rollouts.stepping import checks
from rlnb.rollouts.stepping.advance import Advance
from rlnb.rollouts.stepping.direct import DirectStep
from rlnb.rollouts.stepping.random_actions import Policy, random_policy
from rlnb.rollouts.stepping.resets import Reset
from rlnb.rollouts.stepping.routes import Settings, route_for
from rlnb.versions import untried

# The row for the batch, the input of the next step, and whether an episode may have ended.
Transition = tuple[TensorDictBase, TensorDictBase, bool]


def move(data: TensorDictBase, device: torch.device | None) -> TensorDictBase:
    """``data`` on ``device``; with None, its tensors stay where they are."""
    if device is None:
        return data.clear_device_()
    # A copy to a GPU is queued ahead of whatever reads it there, so nobody need wait for it.
    # The CPU would read a copy from a GPU before it has arrived.
    return data.to(device, non_blocking=device.type == "cuda")


def _device_of_policy(policy: Any) -> torch.device | None:
    parameters = policy.parameters() if hasattr(policy, "parameters") else ()
    return next((parameter.device for parameter in parameters), None)


def _move_back(acted: TensorDictBase, data: TensorDictBase) -> TensorDictBase:
    """Each tensor where it was in ``data``, an env's without a device; new ones beside them."""
    home = next((leaf.device for leaf in data.values(True, True)), None)
    return acted.apply(
        lambda new, old: new.to(home if old is None else old.device),
        data,
        default=None,
        device=None,
        filter_empty=False,
    )


def _step_and_reset(env: EnvBase, data: TensorDictBase) -> tuple[Any, Any]:
    """``env.step_and_maybe_reset``. Its reset may overwrite what its step has just returned."""
    own, step = vars(env), env.step
    if "step" in own or private.resets_itself(env) or untried():
        return env.step_and_maybe_reset(data)

    def step_and_copy(*args: Any, **options: Any) -> TensorDictBase:
        stepped = step(*args, **options)
        return stepped.set("next", deep_copy(stepped.get("next")))

    own["step"] = step_and_copy
    try:
        return env.step_and_maybe_reset(data)
    finally:
        del own["step"]


class Engine:
    """Steps one env with one policy. Without a policy, actions are random.

    Args:
        casts: move the data to the policy's device for the policy, and back for the env.
        is_watched: whether other code, such as a callback, is handed the data.
        is_kept: whether other code runs between its steps, as it does between two batches.
    """

    def __init__(
        self,
        env: EnvBase,
        policy: Policy | None,
        *,
        casts: bool = False,
        is_watched: bool = False,
        is_kept: bool = False,
    ) -> None:
        self.env, self.policy, self.casts, self.is_watched = env, policy, casts, is_watched
        self.call_policy = None if policy is None else Caller(policy)
        self.policy_device = _device_of_policy(policy) if casts else None
        # A callback, or a policy that is any function, may write to the data or edit the env.
        self.is_exposed = is_watched or not (
            policy is None or isinstance(policy, TensorDictModuleBase)
        )
        self.is_kept = is_kept
        self.steps = 0
        self._choose_route()

    def _choose_route(self) -> None:
        env = self.env
        self.route, self.device = route_for(env), env.device
        self.direct = None
        if self.route.is_direct:
            self.direct = DirectStep(env, self.route, share_flags=not self.is_exposed)
        self.step_env = self.direct.step if self.direct else env.step
        self.hook = private.post_step_hook(env)
        self.advance = Advance(env)
        # These may begin a new episode when no flag of the step is set.
        self.always_asks = self.route.has_reset_rule or self.hook is not None
        constant = self.direct.constant if self.direct else None
        self.copier = Copier(env.done_keys, constant, self.is_watched)
        self.settings = Settings(env) if self.is_exposed or self.is_kept else None
        for name in ("act_at_random", "reset_finished"):
            vars(self).pop(name, None)

    def follow_env(self) -> None:
        """Decide again how to step the env, if it has been changed."""
        if self.settings is not None and not self.settings.are_current():
            self._choose_route()

    # A short rollout may need neither of these, so they are made at first use.
    @cached_property
    def act_at_random(self) -> Policy:
        return random_policy(self.env)

    @cached_property
    def reset_finished(self) -> Reset:
        return Reset(self.env)

    def act(self, data: TensorDictBase) -> TensorDictBase:
        """Add the policy's action to ``data``."""
        if self.call_policy is None:
            return self.act_at_random(data)
        given = data if self.policy_device is None else move(data, self.policy_device)
        try:
            result = self.call_policy(given)
        except Exception as error:
            checks.explain_policy_failure(error, self.policy, given)
            checks.add_note(error, f"The policy raised this at step {self.steps}.")
            raise
        if result is not given:
            if not isinstance(result, (TensorDictBase, dict)):
                raise TypeError(
                    f"The policy returned {type(result).__name__}. Return the TensorDict with the "
                    "action in it, or wrap a function of tensors in a TensorDictModule."
                )
            given.update(result)
        if not self.casts:
            return given
        return _move_back(given, data) if self.device is None else move(given, self.device)

    def step(self, data: TensorDictBase, resets: bool = False) -> Transition:
        """Take the action in ``data``. With ``resets``, finished episodes are replaced."""
        if self.is_exposed:
            self.follow_env()
        inputs = self.copier.save(data)  # before the env can write to them
        stepped, following = self._take_action(data, resets)
        row, ended = self.copier.row(stepped, inputs)  # before a reset can
        ended = ended or self.always_asks
        if resets and (ended or self.route.delegates):
            following = self.restart(following)
        return row, following, ended

    def restart(self, data: TensorDictBase) -> TensorDictBase:
        """``data``, with new episodes in place of the finished ones."""
        self.copier.forget()
        return data if self.route.delegates else self.reset_finished(data)

    def _take_action(self, data: TensorDictBase, resets: bool) -> tuple[Any, Any]:
        """``data`` with its outcome under "next", and the input of the step that follows."""
        if resets and self.device is not None and data.device != self.device:
            data = move(data, self.device)  # as `step_and_maybe_reset` does, and `step` does not
        is_first, following = self.steps == 0, None
        if is_first:
            checks.check_inputs(self.env, data)
        try:
            if resets and self.route.delegates:  # some envs insist on resetting themselves
                stepped, following = _step_and_reset(self.env, data)
            else:
                stepped = self.step_env(data)
        except Exception as error:
            checks.explain_env_failure(error, self.env, data)
            checks.add_note(error, f"The env raised this at step {self.steps}.")
            raise
        if is_first and self.hook is None:
            checks.check_outcome(self.env, stepped.get("next"))
        self.steps += 1
        if following is not None:
            return stepped, following
        following = self.advance.successor(stepped)
        return (stepped, following) if self.hook is None else self.hook(stepped, following)
