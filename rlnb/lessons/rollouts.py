"""Lesson 8: the naive rollout, the workloads and the exercises."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.collectors import Collector
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import (
    Compose,
    EnvBase,
    GymEnv,
    GymWrapper,
    InitTracker,
    ObservationNorm,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    step_mdp,
)
from torchrl.modules import MLP, EGreedyModule, QValueActor

from rlnb.lab import Benchmark, Candidate, Exercise
from rlnb.rollouts import collect, rollout

__all__ = [
    "BENCHMARKS",
    "EXERCISES",
    "Drift",
    "Tally",
    "cut_at_first_done",
    "make_policy",
    "naive_rollout",
    "pendulum_collection",
    "pendulum_rollouts",
    "raw_gymnasium",
    "record_safely",
    "torch_rollouts",
    "trajectory_ids",
]

Candidates = dict[str, Any]


class Drift(EnvBase):
    """A batch of points that the action pushes about: a few tensor operations a step.

    Each episode ends at a step with probability ``hazard``.
    """

    def __init__(
        self, batch: int = 32, size: int = 3, hazard: float = 0.0, device: Any = None
    ) -> None:
        super().__init__(batch_size=[batch], device=device)
        self.size, self.hazard = size, hazard
        self.observation_spec = Composite(observation=Unbounded((batch, size)), shape=[batch])
        self.action_spec = Bounded(-1.0, 1.0, (batch, 1))
        self.reward_spec = Unbounded((batch, 1))

    def _set_seed(self, seed: int | None) -> None:
        """It draws from torch's global generator."""

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        position = torch.randn(*self.batch_size, self.size, device=self.device)
        return TensorDict({"observation": position}, self.batch_size)

    def move(self, position: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        position = 0.9 * position + 0.1 * action
        return position, -position[:, :1].abs(), torch.rand_like(action) < self.hazard

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        position, reward, done = self.move(tensordict["observation"], tensordict["action"])
        entries = {"observation": position, "reward": reward, "done": done, "terminated": done}
        return TensorDict(entries, self.batch_size)


class Tally(EnvBase):
    """Counts its steps in one tensor, which it updates in place, as simulators often do."""

    def __init__(self) -> None:
        super().__init__()
        self.observation_spec = Composite(observation=Unbounded((1,)))
        self.action_spec = Bounded(-1.0, 1.0, (1,))
        self.count = torch.zeros(1)

    def _set_seed(self, seed: int | None) -> None:
        """Nothing here is random."""

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        return TensorDict(observation=self.count.zero_())

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.count += 1
        return TensorDict(observation=self.count, reward=torch.zeros(1))


def make_policy(width: int = 64, inputs: int = 3, device: Any = None) -> TensorDictModule:
    """An MLP with two hidden layers, from the observation to one action."""
    network = MLP(inputs, 1, num_cells=[width, width], device=device)
    return TensorDictModule(network, in_keys=["observation"], out_keys=["action"])


def naive_rollout(env: EnvBase, steps: int, policy: Any) -> TensorDictBase:
    """Guard every step: a deep copy for the env, and a locked deep copy for the record."""
    data, rows = env.reset(), []
    for _ in range(steps):
        data = env.step(policy(data).clone())
        rows.append(data.clone().lock_())
        data = env.maybe_reset(step_mdp(data).clone())
    return torch.stack(rows, -1).refine_names(..., "time")


def raw_gymnasium(env: gymnasium.Env, steps: int, network: nn.Module) -> None:
    """The floor: the simulator and the network, with nothing recorded."""
    observation, _ = env.reset()
    for _ in range(steps):
        action = network(torch.from_numpy(observation)).numpy()
        observation, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            observation, _ = env.reset()


def _plain_tensors(env: Drift, steps: int, network: nn.Module) -> None:
    position = torch.randn(*env.batch_size, env.size, device=env.device)
    for _ in range(steps):
        position, _, _ = env.move(position, network(position))


def _race(env: EnvBase, policy: Any, steps: int, naive: bool = True, **options: Any) -> Candidates:
    """Each candidate starts from the same seed, and runs without gradients."""
    runs: dict[str, Callable[[], Any]] = {
        "naive": partial(naive_rollout, env, steps, policy),
        "torchrl": partial(env.rollout, steps, policy, **options),
        "rlnb": partial(rollout, env, steps, policy, **options),
    }
    return {
        name: Candidate(torch.no_grad()(lambda _, run=run: run()), setup=lambda: env.set_seed(0))
        for name, run in runs.items()
        if naive or name != "naive"
    }


def _floor(run: Callable[..., None], *arguments: Any) -> Candidates:
    return {"floor": Candidate(torch.no_grad()(lambda: run(*arguments)), check=False)}


def pendulum_rollouts(
    width: int = 64, steps: int = 200, transforms: Callable[[], list[Any]] | None = None
) -> Candidates:
    env, policy = GymEnv("Pendulum-v1"), make_policy(width)
    if transforms is not None:
        env = TransformedEnv(env, Compose(*transforms()))
    floor = _floor(raw_gymnasium, gymnasium.make("Pendulum-v1"), steps, policy.module)
    return _race(env, policy, steps) | floor


def torch_rollouts(
    batch: int = 32,
    width: int = 64,
    steps: int = 200,
    size: int = 3,
    hazard: float = 0.0,
    device: Any = None,
) -> Candidates:
    env, policy = Drift(batch, size, hazard, device), make_policy(width, size, device)
    options = {"break_when_any_done": False} if hazard else {}
    floor = _floor(_plain_tensors, env, steps, policy.module)
    return _race(env, policy, steps, **options) | floor


def _other_rollouts(make_env: Callable[[], EnvBase], steps: int = 50) -> Candidates:
    return _race(make_env(), make_policy(), steps, naive=False, break_when_any_done=False)


def _large_observations() -> Candidates:
    env = Drift(batch=8, size=84 * 84)
    policy = TensorDictModule(lambda position: position[:, :1].tanh(), ["observation"], ["action"])
    return _race(env, policy, steps=50, naive=False)


def _vector_pendulum() -> EnvBase:
    makers = [partial(gymnasium.make, "Pendulum-v1")] * 4
    mode = gymnasium.vector.AutoresetMode.SAME_STEP
    return GymWrapper(gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode))


def _naive_batches(env: EnvBase, policy: Any, steps: int) -> Iterator[TensorDictBase]:
    data = env.reset()
    while True:
        rows = []
        for _ in range(steps):
            with torch.no_grad():
                data = env.step(policy(data).clone())
            rows.append(data.clone().lock_())
            data = env.maybe_reset(step_mdp(data).clone())
        yield torch.stack(rows)


def _collections(name: str, policy: Any, frames: int) -> Candidates:
    """One call takes 200 frames, an episode of Pendulum, so that resets are paid for."""

    def seeded() -> EnvBase:
        env = GymEnv(name)
        env.set_seed(0)
        return env

    def take(batches: Iterator[TensorDictBase]) -> Callable[[], list[TensorDictBase]]:
        return lambda: [next(batches) for _ in range(200 // frames)]

    stock = Collector(
        seeded(), policy, frames_per_batch=frames, auto_register_policy_transforms=False
    )
    return {
        # It keeps no trajectory ids, so its batches differ in that key.
        "naive": Candidate(take(_naive_batches(seeded(), policy, frames)), check=False),
        "torchrl": take(iter(stock)),
        "rlnb": take(collect(seeded(), policy, frames_per_batch=frames)),
    }


def pendulum_collection(frames: int = 4, width: int = 64) -> Candidates:
    policy = make_policy(width)
    floor = _floor(raw_gymnasium, gymnasium.make("Pendulum-v1"), 200, policy.module)
    return _collections("Pendulum-v1", policy, frames) | floor


def _dqn_collection() -> Candidates:
    spec = GymEnv("CartPole-v1").action_spec
    actor = QValueActor(MLP(4, 2, num_cells=[64, 64]), spec=spec)
    return _collections("CartPole-v1", TensorDictSequential(actor, EGreedyModule(spec)), frames=4)


def _bookkeeping() -> list[Any]:
    return [StepCounter(), InitTracker(), RewardSum()]


def _normalised() -> list[Any]:
    return [ObservationNorm(0.0, 2.0, in_keys=["observation"])]


BENCHMARKS = [
    Benchmark("rollouts/pendulum", "Rollout, Pendulum, 200 steps", pendulum_rollouts, 3),
    Benchmark(
        "rollouts/pendulum-transforms",
        "Rollout, Pendulum with StepCounter, InitTracker and RewardSum",
        partial(pendulum_rollouts, transforms=_bookkeeping),
        2,
    ),
    Benchmark("rollouts/torch-32", "Rollout, a light torch env, batch 32", torch_rollouts, 2),
    Benchmark(
        "rollouts/collect-4", "collect, Pendulum, 4 frames a batch", pendulum_collection, 2.5
    ),
    Benchmark(
        "rollouts/collect-1", "collect, Pendulum, 1 frame a batch", partial(pendulum_collection, 1)
    ),
    Benchmark("rollouts/collect-dqn", "collect, CartPole, ε-greedy, 4 frames", _dqn_collection),
    Benchmark(
        "rollouts/torch-resets",
        "Rollout, the torch env, 2% of steps end an episode",
        partial(torch_rollouts, hazard=0.02),
    ),
    Benchmark(
        "rollouts/pendulum-normalised",
        "Rollout, Pendulum with ObservationNorm",
        partial(pendulum_rollouts, transforms=_normalised),
    ),
    Benchmark(
        "rollouts/vector",
        "Rollout, a Gymnasium vector env of 4 Pendulums",
        partial(_other_rollouts, _vector_pendulum),
    ),
    Benchmark(
        "rollouts/serial",
        "Rollout, a SerialEnv of 4 Pendulums",
        partial(_other_rollouts, partial(SerialEnv, 4, partial(GymEnv, "Pendulum-v1"))),
    ),
    Benchmark(
        "rollouts/general",
        "Rollout, Pendulum on the general path (run_type_checks)",
        partial(_other_rollouts, lambda: _with_type_checks(GymEnv("Pendulum-v1"))),
    ),
    Benchmark(
        "rollouts/one-step", "Rollout, Pendulum, 1 step", partial(pendulum_rollouts, steps=1)
    ),
    Benchmark(
        "rollouts/wide-policy",
        "Rollout, the torch env, MLP 1024×2",
        partial(torch_rollouts, width=1024, steps=20),
    ),
    Benchmark(
        "rollouts/large-observations",
        "Rollout, 8 observations of 84×84 floats, a trivial policy",
        _large_observations,
    ),
    Benchmark(
        "rollouts/torch-cuda",
        "Rollout, the torch env on a GPU, batch 4,096",
        partial(torch_rollouts, batch=4096, device="cuda"),
        device="cuda",
    ),
]


def _with_type_checks(env: EnvBase) -> EnvBase:
    env.run_type_checks = True
    return env
