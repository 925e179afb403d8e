"""Deciding how an env is stepped.

A fast path stands in for some of TorchRL's methods. It is taken only if the env has not replaced
any of them, and has no option on that they would act upon.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torchrl.data import Composite, NonTensor
from torchrl.envs import (
    ActionMask,
    Compose,
    DTypeCastTransform,
    EnvBase,
    GymEnv,
    GymWrapper,
    ParallelEnv,
    SerialEnv,
    Transform,
    TransformedEnv,
    VecGymEnvTransform,
)

from rlnb._internals import rollouts as private
from rlnb._internals.seeding import call_in_workers
from rlnb._internals.specs import specs_of
from rlnb.explaining import Reason
from rlnb.rollouts.stepping.checks import check_spaces
from rlnb.rollouts.stepping.gym import resets_late
from rlnb.versions import untried


@dataclass
class Route:
    """How the engine steps one env."""

    inner: EnvBase  # the env whose own step is called: the base env, if transforms are unpacked
    is_direct: bool = False  # whether `env.step` is bypassed
    uses_gym: bool = False  # whether the Gymnasium wrapper is bypassed too
    delegates: bool = False  # whether the env's own `step_and_maybe_reset` must be called
    has_reset_rule: bool = False  # whether its `maybe_reset` must be asked, whatever the flags
    has_dynamic_specs: bool = False
    transforms: tuple[Transform, ...] = ()
    inverses: list[Transform] = field(default_factory=list)  # in the order in which they run
    reasons: list[Reason] = field(default_factory=list)

    @property
    def calls(self) -> str:
        if self.uses_gym:
            return "Gymnasium's step, without TorchRL's wrapper"
        if self.is_direct:
            return "the env's _step, without env.step around it"
        return "the env's own public methods"


def envs_in(env: EnvBase) -> Iterator[EnvBase]:
    """``env``, and the envs inside it that live in this process."""
    yield env
    if isinstance(env, TransformedEnv):
        yield from envs_in(env.base_env)
    elif isinstance(env, SerialEnv):
        for member in private.members_of(env):
            yield from envs_in(member)


def _maps_actions(parts: list[EnvBase]) -> bool:
    return any(each.in_keys_inv for part in parts for each in private.transforms_of(part))


def masks_of(env: EnvBase) -> dict[Any, Any]:
    """For each action that an ``ActionMask`` anywhere in ``env`` governs, the key of its mask."""
    masks: dict[Any, Any] = {}
    for part in envs_in(env):
        transforms = private.transforms_of(part)
        masks.update(each.in_keys for each in transforms if isinstance(each, ActionMask))
        if isinstance(part, ParallelEnv) and not part.is_closed and not untried():
            masks.update(_ask_workers(part, maps_actions=True))
    return masks


def _ask_workers(env: ParallelEnv, maps_actions: bool) -> dict[Any, Any]:
    """Check the spaces of the envs in other processes, once, and learn of their masks."""
    cache, key = private.cache_of(env), f"rlnb.workers.{maps_actions}"
    if key not in cache:
        answers = call_in_workers(env, _look_inside_worker, [maps_actions] * env.num_workers)
        for answer in answers:
            if isinstance(answer, ValueError):
                raise answer
        cache[key] = answers[0]
    return cache[key]


def _look_inside_worker(env: EnvBase, maps_actions: bool) -> dict[Any, Any] | ValueError:
    parts = list(envs_in(env))
    try:
        for part in parts:
            if isinstance(part, GymWrapper):
                check_spaces(part, maps_actions or _maps_actions(parts))
    except ValueError as error:  # raised here, it would end the worker
        return error
    return masks_of(env)


def forgets_when_copied(env: EnvBase) -> bool:
    """Whether a copy of `env` has simulators that were built anew, as MuJoCo's and Box2D's are."""
    from gymnasium.utils import EzPickle  # late: the import changes the warning filters

    def forgets(simulator: Any) -> bool:
        kind, own = type(simulator), vars(simulator)
        inner = [each for each in (own.get("env"), *own.get("envs", ())) if hasattr(each, "step")]
        is_rebuilt = getattr(kind, "__setstate__", None) is EzPickle.__setstate__
        return is_rebuilt or kind.__reduce__ is not object.__reduce__ or any(map(forgets, inner))

    if isinstance(env, TransformedEnv):
        return forgets_when_copied(env.base_env)
    if isinstance(env, (SerialEnv, ParallelEnv)) and env.is_closed:
        return True
    if isinstance(env, SerialEnv):
        return any(map(forgets_when_copied, private.members_of(env)))
    return isinstance(env, GymWrapper) and forgets(private.gym_env_of(env))


def route_for(env: EnvBase) -> Route:
    route, name = Route(inner=env), type(env).__name__
    if reason := untried():
        return Route(env, delegates=True, reasons=[reason])
    parts = list(envs_in(env))
    for part in parts:
        if isinstance(part, GymWrapper):
            check_spaces(part, _maps_actions(parts))
        elif isinstance(part, ParallelEnv) and not part.is_closed:
            _ask_workers(part, _maps_actions(parts))
    cause = None
    if method := private.overridden(env, EnvBase, private.MDP_METHODS):
        route.delegates, cause = True, f"has its own {method}, so TorchRL steps and resets it."
    elif private.resets_itself(env):
        route.delegates, cause = True, "is compiled or resets itself, so TorchRL steps it."
    elif method := private.overridden(env, EnvBase, private.STEP_METHODS):
        cause = f"has its own {method}, so env.step is called."
    elif env.run_type_checks:
        cause = "has run_type_checks on, so env.step is called."
    else:
        route.is_direct, route.has_dynamic_specs = True, private.has_dynamic_specs(env)
        if isinstance(env, TransformedEnv):
            _unpack_transforms(env, route)
        _find_gym(route)
    if not route.uses_gym and any(map(resets_late, parts)):
        raise ValueError(
            "This vector env resets in the step after an episode's last, and TorchRL would record "
            "that as a transition. Use a SerialEnv or a ParallelEnv, or wrap a vector env whose "
            "autoreset_mode is SAME_STEP."
        )
    if cause:
        route.reasons.append(Reason(name, f"{name} {cause}"))
    if not route.delegates and (method := private.overridden(env, EnvBase, private.RULE_METHODS)):
        route.has_reset_rule = True
        cause = f"{name} has its own {method}, which is asked after every step."
        route.reasons.append(Reason(name, cause, "Set the done flags in its _step."))
    return route


def _unpack_transforms(env: TransformedEnv, route: Route) -> None:
    own_steps = type(env) is not TransformedEnv or private.overridden(
        env, TransformedEnv, ["_step"]
    )
    if own_steps or (
        type(env.transform) is Compose
        and private.overridden(env.transform, Compose, private.TRANSFORM_METHODS)
    ):
        route.reasons.append(Reason(type(env).__name__, "It applies transforms in its own way."))
        return
    transforms, inverses = private.transforms_of(env), []
    for transform in reversed(transforms):
        # An inverse of unknown kind may ask for a step of some members only.
        base = DTypeCastTransform if isinstance(transform, DTypeCastTransform) else Transform
        if private.overridden(transform, base, ["inv", "_inv_call"]):
            name = type(transform).__name__
            cause = f"{name} has its own inverse, so TorchRL applies all the transforms."
            route.reasons.append(Reason(name, cause))
            return
        if transform.in_keys_inv != []:
            inverses.append(transform)
    route.inner, route.transforms, route.inverses = env.base_env, transforms, inverses


def _find_gym(route: Route) -> None:
    env, cure = route.inner, ""
    if isinstance(env, GymWrapper):
        why = _gym_obstacle(env, route.transforms)
    elif isinstance(env, SerialEnv):
        why = _serial_obstacle(env)
        if isinstance(private.members_of(env)[0], TransformedEnv):
            why, cure = "its members have transforms", "Put the transforms around the SerialEnv."
    else:
        return
    route.uses_gym = why is None
    if why is not None:
        cause = f"Gymnasium is not called directly because {why}."
        route.reasons.append(Reason(type(env).__name__, cause, cure))


def _serial_obstacle(env: SerialEnv) -> str | None:
    members = private.members_of(env)
    if type(env) is not SerialEnv or private.overridden(env, SerialEnv, ["_step"]):
        return "it has its own _step"
    if not all(isinstance(each, GymWrapper) and not each.batch_size for each in members):
        return "its members are not single Gymnasium envs"
    if not private.copies_through_buffers(env) or not _is_flat(env.full_observation_spec):
        return "its members differ, or it keeps no buffers"
    if env.device is not None and env.device.type != "cpu":
        return "it is not on the CPU"
    return next(filter(None, (_gym_obstacle(each, ()) for each in members)), None)


def _gym_obstacle(env: GymWrapper, transforms: tuple[Transform, ...]) -> str | None:
    """Why ``env``'s own step must be called, or None if the Gymnasium env inside will do."""
    # Imported late: Gymnasium's import changes the warning filters and the environment.
    from gymnasium import Env
    from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

    gym, observations = private.gym_env_of(env), env.full_observation_spec
    # A vector env that resets itself comes with a reader of last observations, and a transform.
    swaps_final = VecGymEnvTransform in map(type, transforms) and bool(env.batch_size)
    if type(env) not in (GymEnv, GymWrapper):
        return "it is a subclass"
    if method := private.overridden(env, GymWrapper, private.GYM_METHODS):
        return f"it has its own {method}"
    if not isinstance(gym, VectorEnv if env.batch_size else Env):
        return "it wraps an env of another library"
    if not private.takes_arrays(env):
        return "it works on tensors"
    if env.info_dict_reader and not swaps_final:
        return "it reads the info dict"
    if env.batch_size and not isinstance(gym.unwrapped, (SyncVectorEnv, AsyncVectorEnv)):
        return "it is a vector env of its own kind"
    if env.wrapper_frame_skip != 1:
        return "it skips frames"
    if env.device is not None and env.device.type != "cpu":
        return "it is not on the CPU"
    if private.encoding_is_checked():
        return "CHECK_SPEC_ENCODE is on"
    if not (
        _is_flat(observations, "final" if swaps_final else None) and _is_flat(env.full_action_spec)
    ):
        return "its spaces are nested or not numeric"
    if len(env.action_keys) != 1 or env.reward_keys != ["reward"]:
        return "it has several actions or rewards"
    if sorted(env.done_keys) != ["done", "terminated", "truncated"]:
        return "its done flags were changed"
    return None


def _is_flat(spec: Composite, but: str | None = None) -> bool:
    return type(spec) is Composite and not any(
        key != but and isinstance(part, (Composite, NonTensor))
        for key, part in specs_of(spec).items()
    )


class Settings:
    """All that a ``Route`` was decided from: transforms, specs, options and replaced methods."""

    def __init__(self, env: EnvBase) -> None:
        self.attributes: list[tuple[Any, tuple[str, ...]]] = []
        self.collections = []
        methods: dict[tuple[type, str], None] = {}
        for part in envs_in(env):
            private.let_start_again(part)
            kind = type(part)
            methods |= {(kind, name): None for name in private.ENV_METHODS if hasattr(kind, name)}
            self.attributes.append((vars(part).get, private.ENV_SETTINGS))
            self.collections += private.collections_in(part)
            for transform in private.transforms_of(part):
                self.attributes.append((vars(transform).get, private.TRANSFORM_SETTINGS))
                methods |= {(type(transform), name): None for name in ("inv", "_inv_call")}
            if isinstance(part, TransformedEnv):
                kind = type(part.transform)
                methods |= {(kind, name): None for name in private.TRANSFORM_METHODS}
        self.methods = tuple(zip(*methods, strict=True))  # the classes, and the names
        self.values = self._read()

    def _read(self) -> list[Any]:
        values: list[Any] = [*map(getattr, *self.methods)]
        for get, names in self.attributes:
            values += map(get, names)
        for collection in self.collections:
            values += collection
        return values

    def are_current(self) -> bool:
        """Whether each is still the very object that it was."""
        values = self._read()
        return len(values) == len(self.values) and all(map(operator.is_, values, self.values))
