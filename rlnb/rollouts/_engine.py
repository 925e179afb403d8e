"""The stepping engine that ``rollout`` and ``collect`` share.

Two streams of data pass through it. The *live* TensorDict goes from the policy to the env and on
to the next step, and holds the very tensors that they made. Each step also leaves a *row*, a copy
that only the record sees.
"""

from functools import cached_property
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs import EnvBase

from rlnb._internals import rollouts as private
from rlnb._internals.containers import entries_of
from rlnb.rollouts import _checks
from rlnb.rollouts._advance import Advance
from rlnb.rollouts._copies import Copies, save_inputs, snapshot
from rlnb.rollouts._direct import DirectStep
from rlnb.rollouts._paths import plan_for
from rlnb.rollouts._policy import Policy, random_policy, run_policy
from rlnb.rollouts._resets import Reset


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


class Engine:
    """Steps one env with one policy. Without a policy, actions are random.

    Args:
        casts: move the data to the policy's device for the policy, and back for the env.
        is_watched: whether other code, such as a callback, is handed the data.
    """

    def __init__(
        self, env: EnvBase, policy: Policy | None, *, casts: bool = False, is_watched: bool = False
    ) -> None:
        plan = plan_for(env)
        self.env, self.policy, self.casts = env, policy, casts
        self.transforms = private.transforms_of(env)
        self.policy_device = _device_of_policy(policy) if casts else None
        self.delegates, self.has_reset_rule = plan.delegates, plan.has_reset_rule
        self.transition, self.constant = env.step, None
        if plan.is_direct:
            # A flag can be shared only if nobody who might write to it is handed the data.
            declares_keys = policy is None or isinstance(policy, TensorDictModuleBase)
            direct = DirectStep(env, plan, declares_keys and not is_watched)
            self.transition, self.constant = direct.step, direct.constant
        self.hook = private.post_step_hook(env)
        self.advance = Advance(env).successor
        self.steps = 0

        self.done_keys = env.done_keys
        self.has_flat_flags = all(type(key) is str for key in self.done_keys)
        self.blanks: dict[Any, Tensor] = {}  # an unset flag for each key
        self.outcomes: Copies = {}  # the copies of the last step's outcome
        self.is_watched, self.device = is_watched, env.device

    # A short rollout may need neither of these, so they are planned at first use.
    @cached_property
    def act_at_random(self) -> Policy:
        return random_policy(self.env)

    @cached_property
    def reset_finished(self) -> Reset:
        return Reset(self.env)

    def act(self, data: TensorDictBase) -> TensorDictBase:
        """Add the policy's action to ``data``."""
        if self.casts:
            data = move(data, self.policy_device)
        if self.policy is None:
            result = self.act_at_random(data)
        else:
            try:
                result = run_policy(self.policy, data)
            except Exception as error:
                _checks.explain_policy_failure(error, self.policy, data)
                _checks.add_note(error, f"The policy raised this at step {self.steps}.")
                raise
        if result is not data:
            if not isinstance(result, (TensorDictBase, dict)):
                raise TypeError(
                    f"The policy returned {type(result).__name__}. Return the TensorDict with the "
                    "action in it, or wrap a function of tensors in a TensorDictModule."
                )
            data.update(result)
        return move(data, self.env.device) if self.casts else data

    def step(
        self, data: TensorDictBase, resets: bool = False
    ) -> tuple[TensorDictBase, TensorDictBase, bool]:
        """Take the action in ``data``.

        Returns the row to record, the input of the next step, and whether any done flag is set.
        With ``resets``, finished episodes are replaced by new ones in that input.
        """
        if resets and self.device is not None and data.device != self.device:
            data = move(data, self.device)  # as `step_and_maybe_reset` does, and `step` does not
        delegates = resets and self.delegates  # some envs insist on resetting themselves

        inputs: Copies = {}
        save_inputs(data, inputs, self.outcomes)
        stepped, following = self._step_and_advance(data, delegates)

        self.outcomes = {}
        ended = self._read_flags(stepped.get("next") if delegates else following)
        row = snapshot(stepped, inputs, self.outcomes)
        if self.is_watched or delegates:
            self.outcomes = {}  # other code may change them before the next step

        if resets and not delegates and (ended or self.has_reset_rule):
            following, self.outcomes = self.reset_finished(following), {}
        return row, following, ended

    def _step_and_advance(
        self, data: TensorDictBase, delegates: bool
    ) -> tuple[TensorDictBase, TensorDictBase]:
        is_first = self.steps == 0
        if is_first:
            _checks.check_inputs(self.env, data)
        try:
            if delegates:
                stepped, following = self.env.step_and_maybe_reset(data)
            else:
                stepped = self.transition(data)
        except Exception as error:
            _checks.explain_env_failure(error, self.env, data)
            _checks.add_note(error, f"The env raised this at step {self.steps}.")
            raise
        if is_first and self.hook is None:
            _checks.check_outcome(self.env, stepped.get("next"))
        self.steps += 1
        if delegates:
            return stepped, following
        following = self.advance(stepped)
        return (stepped, following) if self.hook is None else self.hook(stepped, following)

    def _read_flags(self, data: TensorDictBase) -> bool:
        """Whether any done flag is set. One that is not needs no copy: all rows share a blank."""
        is_flat, ended = self.has_flat_flags and type(data) is TensorDict, False
        for key in self.done_keys:
            flag = entries_of(data).get(key) if is_flat else data.get(key, None)
            if flag is None or id(flag) in self.outcomes:
                continue
            blank = flag if flag is self.constant else self.blanks.get(key)
            if blank is not flag and (blank is None or not flag.equal(blank)):
                if flag.any():
                    ended = True
                    continue
                blank = self.blanks[key] = flag.clone()
            if not self.is_watched:
                self.outcomes[id(flag)] = blank, private.version_of(flag), flag
        return ended
