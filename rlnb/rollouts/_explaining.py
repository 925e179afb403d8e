"""``explain`` for envs and collectors, and ``rollout_path``."""

from dataclasses import dataclass
from typing import Any, Literal

from torchrl.envs import EnvBase

from rlnb.rollouts._checks import check_env, check_policy
from rlnb.rollouts._paths import route_for
from rlnb.rollouts._policy import describe_policy


@dataclass(frozen=True)
class RolloutPath:
    name: Literal["gymnasium", "direct", "general"]
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join([f"{self.name} path", *(f"- {reason}" for reason in self.reasons)])


def rollout_path(env: EnvBase, policy: Any = None) -> RolloutPath:
    check_env(env)
    check_policy(policy)
    route = route_for(env)
    reasons = (*route.reasons, *(() if policy is None else describe_policy(policy)))
    if route.uses_gym:
        return RolloutPath("gymnasium", reasons)
    return RolloutPath("direct" if route.is_direct else "general", reasons)
