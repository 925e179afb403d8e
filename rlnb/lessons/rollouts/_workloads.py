"""The contenders: naive, TorchRL, rlnb and the floor."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium
import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import Compose, EnvBase, GymEnv, TransformedEnv, step_mdp

from rlnb.lab import Candidate
from rlnb.lessons.rollouts._envs import Drift, make_policy
from rlnb.networks import function_of
from rlnb.rollouts import collect, rollout

Candidates = dict[str, Any]
EPISODE = 200  # the steps in an episode of Pendulum


def _naive_batches(env: EnvBase, policy: Any, steps: int) -> Iterator[TensorDictBase]:
    """Guard every step: a deep copy for the env, and a locked deep copy for the record."""
    data, act = env.reset(), policy or env.rand_action
    while True:
        rows = []
        for _ in range(steps):
            data = env.step(act(data).clone())
            rows.append(data.clone().lock_())
            data = env.maybe_reset(step_mdp(data))
        yield TensorDictBase.stack(rows, -1).refine_names(..., "time")


def naive_rollout(env: EnvBase, steps: int, policy: Any) -> TensorDictBase:
    return next(_naive_batches(env, policy, steps))


def _raw_gymnasium(env: gymnasium.Env, steps: int, network: nn.Module) -> None:
    """The floor: the simulator and the network's arithmetic, with nothing recorded."""
    (observation, _), forward = env.reset(), function_of(network)
    for _ in range(steps):
        action = forward(torch.from_numpy(observation)).numpy()
        observation, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            observation, _ = env.reset()


def _plain_tensors(env: Drift, steps: int, network: nn.Module | None) -> None:
    position = torch.randn(*env.batch_size, env.size, device=env.device)
    action = torch.empty(*env.batch_size, 1, device=env.device)
    forward = None if network is None else function_of(network)
    for _ in range(steps):
        action = action.uniform_(-1, 1) if forward is None else forward(position)
        position, _, _ = env.move(position, action)


def _floor(run: Callable[..., None], *arguments: Any) -> Candidates:
    return {"floor": Candidate(torch.no_grad()(lambda: run(*arguments)), check=False)}


def _from_seed(env: EnvBase, run: Callable[[], Any], result: Any = None) -> Candidate:
    return Candidate(torch.no_grad()(lambda _: run()), lambda: env.set_seed(0), result)


def race(
    env: EnvBase,
    policy: Any,
    steps: int,
    naive: bool = True,
    capture: bool | None = None,
    **options: Any,
) -> Candidates:
    """Each candidate starts from the same seed, and runs without gradients."""
    runs = {"naive": partial(naive_rollout, env, steps, policy)} if naive else {}
    runs["torchrl"] = partial(env.rollout, steps, policy, **options)
    runs["rlnb"] = partial(rollout, env, steps, policy, capture=capture, **options)
    return {name: _from_seed(env, run) for name, run in runs.items()}


def ladder(env: EnvBase, policy: Any, rollouts: dict[str, Callable[..., Any]]) -> Candidates:
    """An episode by each ``rollout(env, steps, policy)``, checked on what a learner would read."""

    def essentials(data: TensorDictBase) -> list[torch.Tensor]:
        keys = ["observation", "action", *(("next", k) for k in ("observation", "reward", "done"))]
        return [data[key] for key in keys]

    return {
        name: _from_seed(env, partial(run, env, EPISODE, policy), essentials)
        for name, run in rollouts.items()
    }


def agrees_with_torchrl(env: EnvBase, policy: Any, steps: int) -> bool:
    """Whether both libraries record the same bits from the same seed, across resets."""
    results = []
    for run in (env.rollout, partial(rollout, env)):
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            env.set_seed(0)
            torch.manual_seed(0)
            data = run(steps, policy, break_when_any_done=False)
        results.append(dict(data.items(True, True)))
    expected, actual = results
    return expected.keys() == actual.keys() and all(actual[k].equal(expected[k]) for k in expected)


def pendulum_rollouts(
    width: int = 64,
    steps: int = EPISODE,
    transforms: Callable[[], list[Any]] | None = None,
    capture: bool | None = None,
) -> Candidates:
    env, policy = GymEnv("Pendulum-v1"), make_policy(width)
    if transforms is not None:
        env = TransformedEnv(env, Compose(*transforms()))
    floor = _floor(_raw_gymnasium, gymnasium.make("Pendulum-v1"), steps, policy.module)
    return race(env, policy, steps, capture=capture) | floor


def torch_rollouts(
    batch: int = 32,
    width: int | None = 64,
    steps: int = 200,
    size: int = 3,
    hazard: float = 0.0,
    device: Any = None,
    capture: bool | None = None,
) -> Candidates:
    """``batch`` envs of ``size`` floats each. Without a ``width``, actions are random."""
    device = None if device is None or torch.device(device).type == "cpu" else device
    env = Drift(batch, size, hazard, device)
    policy = None if width is None else make_policy(width, size, device)
    options = {"break_when_any_done": False} if hazard else {}
    floor = _floor(_plain_tensors, env, steps, None if policy is None else policy.module)
    return race(env, policy, steps, capture=capture, **options) | floor


def memory(batch: int = 32, width: int = 64, steps: int = 200, size: int = 3, **_: Any) -> float:
    """Bytes for ``torch_rollouts``: three results kept for the check, and one being built."""
    return 4 * (12 * batch * steps * (size + 2) + width * (width + size + 4 * batch)) + 4e4 * steps


def collections(make_env: Callable[[], EnvBase], policy: Any, frames: int) -> Candidates:
    """One call takes an episode's worth of steps, so that resets are paid for."""
    envs = [make_env() for _ in range(3)]
    for env in envs:
        env.set_seed(0)
    steps = frames // envs[0].batch_size.numel()

    def take(batches: Iterator[TensorDictBase]) -> Callable[[], list[TensorDictBase]]:
        return lambda: [next(batches) for _ in range(max(1, EPISODE // steps))]

    stock = Collector(
        envs[1], policy, frames_per_batch=frames, auto_register_policy_transforms=False
    )
    naive = torch.no_grad()(take(_naive_batches(envs[0], policy, steps)))
    return {
        "naive": Candidate(naive, check=False),  # it keeps no trajectory ids
        "torchrl": take(iter(stock)),
        "rlnb": take(collect(envs[2], policy, frames_per_batch=frames)),
    }


def pendulum_collection(frames: int = 4, width: int = 64) -> Candidates:
    policy = make_policy(width)
    floor = _floor(_raw_gymnasium, gymnasium.make("Pendulum-v1"), EPISODE, policy.module)
    return collections(partial(GymEnv, "Pendulum-v1"), policy, frames) | floor
