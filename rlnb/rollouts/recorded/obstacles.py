"""What may be recorded, as far as one can tell without trying."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn
from torchrl.envs import EnvBase, GymWrapper, SerialEnv

from rlnb._internals import rollouts as private
from rlnb.explaining import Reason
from rlnb.rollouts.stepping.engine import Engine
from rlnb.rollouts.stepping.routes import envs_in
from rlnb.versions import untried

_LIBRARIES = ("torch.", "torchrl.", "tensordict.", "rlnb.subsequence.", "builtins.")
_CURE = "Pass capture=True to record it too."
_OFF = Reason("capture=False", "Nothing is recorded.", "Leave it out.")


def _foreign_code(thing: Any) -> Iterator[str]:
    """The names of the classes and functions in ``thing`` that are not torch's or TorchRL's."""
    for part in thing.modules() if isinstance(thing, nn.Module) else [thing]:
        own = getattr(part, "__dict__", {})
        hooks = [
            *own.get("_forward_pre_hooks", {}).values(),
            *own.get("_forward_hooks", {}).values(),
        ]
        held = [each for each in own.values() if callable(each) and not isinstance(each, nn.Module)]
        for code in (part, *held, *hooks):
            while isinstance(code, partial):
                code = code.func
            code = code if hasattr(code, "__name__") else type(code)
            home = f"{getattr(code, '__module__', None) or 'builtins'}."
            is_own_container = home == "weakref." or code is type(None)
            if not (home.startswith(_LIBRARIES) or is_own_container):
                yield str(code.__name__)


def _foreign_reasons(things: Any, capture: bool | None) -> list[Reason]:
    names = (
        () if capture else dict.fromkeys(name for each in things for name in _foreign_code(each))
    )
    cause = "It is not torch's or TorchRL's, so it is called at every step."
    return [Reason(name, cause, _CURE) for name in names]


def policy_obstacles(engine: Engine, capture: bool | None) -> list[Reason]:
    """Why the policy is not recorded."""
    if reason := untried() or (_OFF if capture is False else None):
        return [reason]
    if engine.policy_device is not None and engine.policy_device.type != "cpu":
        return [Reason("auto_cast_to_device", "Only steps on the CPU are recorded.")]
    return [] if engine.policy is None else _foreign_reasons([engine.policy], capture)


def env_obstacles(engine: Engine, capture: bool | None) -> list[Reason]:
    """Why the env's part of a step is not recorded."""
    route, name = engine.route, type(engine.route.inner).__name__
    if route.reasons:
        return route.reasons
    if capture is False:
        return [_OFF]
    if engine.hook is not None or engine.advance.own is not None:
        return [Reason(name, "It has its own way to make the input of the next step.")]
    if route.has_dynamic_specs:
        return [Reason(name, "Its shapes may change from step to step.")]
    if route.uses_gym and not isinstance(route.inner, SerialEnv) and route.inner.batch_size:
        cause = "What a vector env returns changes whenever an episode ends."
        return [Reason(name, cause, "A SerialEnv of GymEnvs is replayed.")]
    found = _foreign_reasons(route.transforms, capture)
    if not route.uses_gym and not capture:
        found.insert(0, Reason(name, "Its _step is called at every step.", _CURE))
    return found


def runs_foreign_simulator(env: EnvBase) -> bool:
    """Whether a Gymnasium env inside has code that is not Gymnasium's, and so might do anything."""
    for part in envs_in(env):
        layer = private.gym_env_of(part) if isinstance(part, GymWrapper) else None
        while layer is not None:
            if not type(layer).__module__.startswith("gymnasium."):
                return True
            layer = vars(layer).get("env")
    return False
