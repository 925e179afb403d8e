"""``explain`` for envs and collectors, and ``rollout_path``. They ask the objects that step."""

from dataclasses import dataclass
from typing import Any, Literal

from torchrl.collectors import BaseCollector
from torchrl.envs import EnvBase

from rlnb.explaining import Explanation, Reason, explain
from rlnb.rollouts._collect import Collection
from rlnb.rollouts._collector import Collector
from rlnb.rollouts.loop import Runner
from rlnb.rollouts.stepping.checks import check_capture, check_env, check_policy
from rlnb.rollouts.stepping.engine import Engine
from rlnb.rollouts.stepping.routes import CALLS
from rlnb.versions import untried


@explain.register(EnvBase)
def _explain_env(env: EnvBase, policy: Any = None, *, capture: bool | None = None) -> Explanation:
    check_policy(policy)
    check_capture(capture)
    return Runner(Engine(env, policy), capture).explanation(env, None)


@explain.register(Collection)
def _explain_collection(collection: Collection) -> Explanation:
    return collection._explanation()  # noqa: SLF001


@explain.register(Collector)
def _explain_collector(collector: Collector) -> Explanation:
    return collector._explanation()  # noqa: SLF001


@explain.register(BaseCollector)
def _explain_torchrls_collector(collector: BaseCollector) -> Explanation:
    name, workers = type(collector).__name__, getattr(collector, "collector_class", False)
    if reason := untried():
        return Explanation(name, False, (reason,))
    if isinstance(workers, type) and issubclass(workers, Collector):
        facts = {"workers": "rlnb.Collector; explain their env and policy for the rest"}
        return Explanation(name, True, (), facts)
    cure = "Use rlnb.Collector." if workers is False else "Pass collector_class=rlnb.Collector."
    return Explanation(name, False, (Reason(name, "It takes its steps in TorchRL's loop.", cure),))


@dataclass(frozen=True)
class RolloutPath:
    """How an env is stepped, and why. Print it to read the reasons.

    Attributes:
        name: ``"gymnasium"`` if the Gymnasium env is called directly, ``"direct"`` if the env's
            ``_step`` is, and ``"general"`` if TorchRL's public stepping methods are.
        reasons: what each step calls, then the reasons that ``rlnb.explain(env, policy)`` gives.
    """

    name: Literal["gymnasium", "direct", "general"]
    reasons: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join([f"{self.name} path", *(f"- {reason}" for reason in self.reasons)])


def rollout_path(env: EnvBase, policy: Any = None) -> RolloutPath:
    """``rlnb.explain(env, policy)``, with a short name for the way in which ``env`` is stepped.

    Every way gives the same data. This neither steps the env nor calls the policy.
    """
    check_env(env)
    explanation = explain(env, policy)
    calls = explanation.facts["each step calls"]
    name: Any = next(name for name, words in CALLS.items() if words == calls)
    return RolloutPath(name, (f"Each step calls {calls}.", *explanation.reasons))
