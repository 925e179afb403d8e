"""Deciding which shortcuts an env allows.

A shortcut stands in for some of TorchRL's methods. It is taken only if the env has not replaced
any of them, and has no option on that they would act upon.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from torchrl.data import Composite, NonTensor
from torchrl.envs import (
    Compose,
    DTypeCastTransform,
    EnvBase,
    GymEnv,
    GymWrapper,
    Transform,
    TransformedEnv,
    VecGymEnvTransform,
)

from rlnb._internals import rollouts as private
from rlnb._internals.specs import specs_of
from rlnb.rollouts._checks import check_env, check_policy
from rlnb.rollouts._policy import describe_policy
from rlnb.rollouts._transforms import TransformStep, lean_step


@dataclass
class Plan:
    """How the engine steps one env."""

    inner: EnvBase  # the env whose own step is called: the base env, if transforms are unpacked
    is_direct: bool = False  # whether `env.step` is bypassed
    uses_gym: bool = False  # whether the Gymnasium wrapper is bypassed too
    delegates: bool = False  # whether the env's own `step_and_maybe_reset` must be called
    has_reset_rule: bool = False  # whether its `maybe_reset` must be asked, whatever the flags
    transforms: tuple[Transform, ...] = ()
    lean: list[TransformStep | None] = field(default_factory=list)  # one for each transform
    inverses: list[Transform] = field(default_factory=list)  # in the order in which they run
    reasons: list[str] = field(default_factory=list)

    @property
    def is_lean(self) -> bool:
        """Whether no transform runs code of its own."""
        return None not in self.lean


def plan_for(env: EnvBase) -> Plan:
    plan, name = Plan(inner=env), type(env).__name__
    if method := private.overridden(env, EnvBase, private.MDP_METHODS):
        plan.delegates = True
        plan.reasons.append(f"{name} has its own {method}, so TorchRL steps and resets it")
    elif private.resets_itself(env):
        plan.delegates = True
        plan.reasons.append(f"{name} is compiled or resets itself, so TorchRL steps it")
    elif method := private.overridden(env, EnvBase, private.STEP_METHODS):
        plan.reasons.append(f"{name} has its own {method}, so env.step is called")
    elif env.run_type_checks:
        plan.reasons.append("run_type_checks is on, so env.step is called")
    else:
        plan.is_direct = True
        if isinstance(env, TransformedEnv):
            _unpack_transforms(env, plan)
        obstacle = _gym_obstacle(plan.inner, plan.transforms)
        plan.uses_gym = obstacle is None
        plan.reasons.insert(0, obstacle or "the Gymnasium env is stepped without its wrapper")
    if not plan.delegates and (method := private.overridden(env, EnvBase, private.RULE_METHODS)):
        plan.has_reset_rule = True
        plan.reasons.append(f"{name} has its own {method}, which is asked after every step")
    return plan


def _unpack_transforms(env: TransformedEnv, plan: Plan) -> None:
    if type(env) is not TransformedEnv or private.overridden(env, TransformedEnv, ["_step"]):
        return
    if type(env.transform) is Compose and private.overridden(
        env.transform, Compose, private.TRANSFORM_METHODS
    ):
        return
    transforms, inverses = private.transforms_of(env), []
    for transform in reversed(transforms):
        # An inverse of unknown kind may ask for a step of some members only.
        base = DTypeCastTransform if isinstance(transform, DTypeCastTransform) else Transform
        if private.overridden(transform, base, ["inv", "_inv_call"]):
            plan.reasons.append(f"{type(transform).__name__} has its own inverse")
            return
        if base is DTypeCastTransform or transform.in_keys_inv:
            inverses.append(transform)
    is_flat = all(type(key) is str for key in env.done_keys) and "done" in env.base_env.done_keys
    plan.inner, plan.transforms, plan.inverses = env.base_env, transforms, inverses
    plan.lean = [lean_step(each) if is_flat else None for each in transforms]
    for transform, lean in zip(transforms, plan.lean, strict=True):
        how = "is done by the engine" if lean else "runs its own code"
        plan.reasons.append(f"{type(transform).__name__} {how}")


def _gym_obstacle(env: EnvBase, transforms: tuple[Transform, ...]) -> str | None:
    """Why ``env``'s own step must be called, or None if the Gymnasium env inside will do."""
    own_step = f"{type(env).__name__}._step is called without env.step around it"
    if not isinstance(env, GymWrapper):
        return own_step
    # Imported late: Gymnasium's import changes the warning filters and the environment.
    from gymnasium import Env
    from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

    gym, observations = private.gym_env_of(env), env.full_observation_spec
    # A vector env that resets itself comes with a reader of last observations, and a transform.
    swaps_final = VecGymEnvTransform in map(type, transforms) and bool(env.batch_size)
    if type(env) not in (GymEnv, GymWrapper):
        why = "it is a subclass"
    elif method := private.overridden(env, GymWrapper, private.GYM_METHODS):
        why = f"it has its own {method}"
    elif not isinstance(gym, VectorEnv if env.batch_size else Env):
        why = "it wraps an env of another library"
    elif not private.takes_arrays(env):
        why = "it works on tensors"
    elif env.info_dict_reader and not swaps_final:
        why = "it reads the info dict"
    elif env.batch_size and not isinstance(gym.unwrapped, (SyncVectorEnv, AsyncVectorEnv)):
        why = "it is a vector env of its own kind"
    elif env.wrapper_frame_skip != 1:
        why = "it skips frames"
    elif env.device is not None and env.device.type != "cpu":
        why = "it is not on the CPU"
    elif private.encoding_is_checked():
        why = "CHECK_SPEC_ENCODE is on"
    elif not _is_flat(observations, "final" if swaps_final else None) or not _is_flat(
        env.full_action_spec
    ):
        why = "its spaces are nested or not numeric"
    elif len(env.action_keys) != 1 or env.reward_keys != ["reward"]:
        why = "it has several actions or rewards"
    elif sorted(env.done_keys) != ["done", "terminated", "truncated"]:
        why = "its done flags were changed"
    else:
        return None
    return f"{own_step}; Gymnasium is not called directly because {why}"


def _is_flat(spec: Composite, but: str | None = None) -> bool:
    return type(spec) is Composite and not any(
        key != but and isinstance(part, (Composite, NonTensor))
        for key, part in specs_of(spec).items()
    )


@dataclass(frozen=True)
class RolloutPath:
    """The path that ``rollout`` and ``collect`` take, and the reasons. Print it to read them.

    Attributes:
        name: ``"gymnasium"`` if the Gymnasium env is called directly, ``"direct"`` if the env's
            ``_step`` is, and ``"general"`` if TorchRL's public stepping methods are.
        reasons: one sentence for the env, then one for each transform and part of the policy.
    """

    name: Literal["gymnasium", "direct", "general"]
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join([f"{self.name} path", *(f"- {reason}" for reason in self.reasons)])


def rollout_path(env: EnvBase, policy: Any = None) -> RolloutPath:
    """Say which path ``rollout`` and ``collect`` take for ``env`` and ``policy``, and why.

    Every path gives the same data. This neither steps the env nor calls the policy.
    """
    check_env(env)
    check_policy(policy)
    plan = plan_for(env)
    reasons = (*plan.reasons, *(() if policy is None else describe_policy(policy)))
    if plan.uses_gym:
        return RolloutPath("gymnasium", reasons)
    return RolloutPath("direct" if plan.is_direct else "general", reasons)
