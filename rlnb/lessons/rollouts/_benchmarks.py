"""The rows with a target, then those that show where the gain shrinks."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.envs import (
    EnvBase,
    GymEnv,
    InitTracker,
    ObservationNorm,
    RewardSum,
    SerialEnv,
    StepCounter,
)
from torchrl.modules import MLP, EGreedyModule, QValueActor

from rlnb.lab import Benchmark, Candidate
from rlnb.lessons import cue_recall
from rlnb.lessons.rollouts._collectors import (
    as_in_ppo,
    as_in_sac,
    collector_race,
    vector_pendulums,
    worker_race,
)
from rlnb.lessons.rollouts._envs import Drift, make_actor, make_policy
from rlnb.lessons.rollouts._workloads import (
    Candidates,
    collections,
    pendulum_collection,
    pendulum_rollouts,
    race,
    torch_rollouts,
)

_pendulum = partial(GymEnv, "Pendulum-v1")


def _other_rollouts(make_env: Callable[[], EnvBase]) -> Candidates:
    return race(make_env(), make_policy(), 50, naive=False, break_when_any_done=False)


def _large_observations() -> Candidates:
    policy = TensorDictModule(lambda position: position[:, :1].tanh(), ["observation"], ["action"])
    return race(Drift(batch=8, size=84 * 84), policy, steps=50, naive=False)


def _type_checked_pendulum() -> EnvBase:
    env = _pendulum()
    env.run_type_checks = True
    return env


def _dqn_collection() -> Candidates:
    make_env = partial(GymEnv, "CartPole-v1", categorical_action_encoding=True)
    spec = make_env().action_spec
    actor = QValueActor(MLP(4, 2, num_cells=[64, 64]), spec=spec)
    return collections(make_env, TensorDictSequential(actor, EGreedyModule(spec)), frames=4)


def _sac_collection() -> Candidates:
    return collections(_pendulum, make_actor(return_log_prob=False), frames=1)


def _recurrent_collection() -> Candidates:
    actor, frames = cue_recall.make_actor(), cue_recall.ENVS * cue_recall.STEPS
    return collections(partial(cue_recall.make_env, actor), actor, frames)


def _bookkeeping() -> list[Any]:
    return [StepCounter(), InitTracker(), RewardSum()]


def _normalised() -> list[Any]:
    return [ObservationNorm(0.0, 2.0, in_keys=["observation"])]


def _warmed_up(make: Callable[[], Candidates]) -> Candidates:
    """Let rlnb run for long enough to record, if it will. The rows named "off" never record."""
    candidates = make()
    ours = candidates["rlnb"]
    for _ in range(20 if isinstance(ours, Candidate) else 0):
        ours.prepare()()
    return candidates


def _row(
    name: str, title: str, make: Any, target: float | None = None, **options: Any
) -> Benchmark:
    make = partial(_warmed_up, partial(make, **options))
    return Benchmark(f"rollouts/{name}", title, make, target, seconds=6.0)


BENCHMARKS = [
    _row("pendulum", "Rollout, Pendulum, MLP policy, 200 steps", pendulum_rollouts, 3),
    _row(
        "pendulum-transforms",
        "Rollout, Pendulum with StepCounter, InitTracker and RewardSum",
        pendulum_rollouts,
        2,
        transforms=_bookkeeping,
    ),
    _row("torch-32", "Rollout, a light torch env, batch 32, random", torch_rollouts, 2, width=None),
    _row("torch-32-mlp", "Rollout, a light torch env, batch 32, MLP policy", torch_rollouts, 2),
    _row(
        "torch-32-captured",
        "Rollout, the same with capture=True",
        torch_rollouts,
        2,
        capture=True,
    ),
    _row("collect-4", "collect, Pendulum, MLP policy, 4 frames a batch", pendulum_collection, 2.5),
    _row("collector", "Collector, Pendulum, PPO actor, 200 frames a batch", collector_race, 5),
    _row("collector-4", "Collector, the same, 4 frames a batch", collector_race, 4, frames=4),
    _row(
        "collector-transforms",
        "Collector, with ObservationNorm, ClipTransform, RewardSum and StepCounter",
        collector_race,
        4,
        make_env=as_in_ppo,
    ),
    _row(
        "collector-one-worker",
        "Collector, ParallelEnv(1, serial_for_single=True) with four transforms",
        collector_race,
        4,
        make_env=partial(as_in_sac, 1),
    ),
    _row(
        "collector-serial",
        "Collector, SerialEnv(8) with the same transforms",
        collector_race,
        3.5,
        make_env=partial(as_in_sac, 8),
    ),
    _row(
        "collector-torch",
        "Collector, a light torch env, batch 32, capture=True",
        collector_race,
        4,
        make_env=Drift,
        frames=32 * 200,
        capture=True,
    ),
    _row(
        "collector-policy",
        "Collector, the same without capture=True: the policy alone is replayed",
        collector_race,
        make_env=Drift,
        frames=32 * 200,
    ),
    _row("collector-off", "Collector, Pendulum, capture=False", collector_race, capture=False),
    _row("collector-workers", "Two worker processes, Pendulum, 2,000 frames a batch", worker_race),
    _row(
        "pendulum-off",
        "Rollout, Pendulum, MLP policy, capture=False",
        pendulum_rollouts,
        capture=False,
    ),
    _row("collect-dqn", "collect, CartPole, ε-greedy, 4 frames a batch", _dqn_collection),
    _row("collect-sac", "collect, Pendulum, TanhNormal actor, 1 frame a batch", _sac_collection),
    _row("collect-lstm", "collect, cue recall, LSTM actor, 32 episodes", _recurrent_collection),
    _row(
        "resets", "Rollout, the torch env, 2% of steps end an episode", torch_rollouts, hazard=0.02
    ),
    _row(
        "normalised",
        "Rollout, Pendulum with ObservationNorm",
        pendulum_rollouts,
        transforms=_normalised,
    ),
    _row(
        "vector",
        "Rollout, a vector env of 4 Pendulums",
        _other_rollouts,
        make_env=partial(vector_pendulums, 4),
    ),
    _row(
        "serial",
        "Rollout, a SerialEnv of 4 Pendulums",
        _other_rollouts,
        make_env=partial(SerialEnv, 4, _pendulum),
    ),
    _row(
        "general",
        "Rollout, Pendulum on the general path",
        _other_rollouts,
        make_env=_type_checked_pendulum,
    ),
    _row("one-step", "Rollout, Pendulum, 1 step", pendulum_rollouts, steps=1),
    _row("wide-policy", "Rollout, the torch env, MLP 1024×2", torch_rollouts, width=1024, steps=20),
    _row("large-observations", "Rollout, 8 observations of 84×84 floats", _large_observations),
    Benchmark(
        "rollouts/torch-cuda",
        "Rollout, the torch env on a GPU, batch 4,096",
        partial(torch_rollouts, batch=4096, device="cuda:0"),
        device="cuda",
    ),
]
