"""``explain`` for envs and collectors. They ask the objects that step."""

from typing import Any

from torchrl.collectors import BaseCollector
from torchrl.envs import EnvBase

from rlnb.explaining import Explanation, Reason, explain
from rlnb.rollouts._collect import Collection
from rlnb.rollouts._collector import Collector
from rlnb.rollouts.recorded.replayer import Replayer
from rlnb.rollouts.stepping.checks import check_capture, check_policy
from rlnb.rollouts.stepping.engine import Engine
from rlnb.versions import untried


@explain.register(EnvBase)
def _explain_env(env: EnvBase, policy: Any = None, *, capture: bool | None = None) -> Explanation:
    check_policy(policy)
    check_capture(capture)
    return Replayer(Engine(env, policy), capture).explanation(env, None)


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
