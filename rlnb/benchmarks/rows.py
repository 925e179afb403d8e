"""The rows of `python -m rlnb bench`. A lesson or a claim in the manual rests on each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rlnb.benchmarks import (
    advantages,
    batching,
    envs,
    loops,
    losses,
    mdp,
    replay,
    rollouts,
    specs,
    stacks,
    subsequence,
    targets,
    updates,
)
from rlnb.benchmarks.tasks import DQN, PPO, RECURRENT, SAC, SAC_256, Task
from rlnb.lab import Benchmark


def _loop(task: Task, details: str) -> Benchmark:
    make, title = partial(loops.loop_candidates, task), f"{task.title} {details}"
    return Benchmark(f"loop/{task.name}", title, make, check=loops.same_outcome, rounds=31)


def _compiled_loop(task: Task) -> Benchmark:
    make, title = partial(loops.compiled_candidates, task), f"{task.title}, with compile=True"
    return Benchmark(f"compiled/loop-{task.name}", title, make, check=loops.same_outcome, rounds=31)


def _stack(task: Task, seeds: int, compile: bool = False, **grid: Any) -> Benchmark:
    members = seeds * len(grid.get("lr", [0]))
    name = f"{'compiled/stack-' if compile else 'stack/'}{task.name}-{'grid' if grid else members}"
    title = f"{task.title}, {members} members{', 4 learning rates' * bool(grid)}"
    make = partial(stacks.stack_candidates, task, seeds, compile, **grid)
    title += ", with compile=True" * compile
    return Benchmark(name, title, make, check=loops.same_outcome, rounds=7)


def _update(name: str, agent: str, note: str = "", **options: Any) -> Benchmark:
    size = f"MLP {options.get('width', 64)}×2, batch {options.get('batch', 64)}"
    title = f"One update, {agent}, {size}{note}"
    return Benchmark(name, title, partial(updates.updates, agent, **options))


def _acting(name: str, title: str, make: Callable[..., Any], **options: Any) -> Benchmark:
    return Benchmark(
        f"rollouts/{name}", title, lambda: rollouts.warmed_up(make(**options)), seconds=6
    )


def _collector(name: str, title: str, **options: Any) -> Benchmark:
    return _acting(name, f"Collector, {title}", rollouts.collector_race, **options)


def _loss(name: str, title: str, make: Callable[..., Any], **options: Any) -> Benchmark:
    device = options.get("device", "cpu")
    return Benchmark(f"losses/{name}", title, partial(make, **options), device=device, seconds=4)


def _gae(envs: int, steps: int) -> Benchmark:
    make = partial(advantages.estimators, envs, steps)
    title = f"GAE, {envs:,} × {steps:,} steps, uneven episodes"
    return Benchmark(f"gae/{envs}x{steps}", title, make, check=advantages.close)


_soft = partial(targets.soft_updates, peers=True)
_LSTM = "DiscreteSAC, LSTM 64, 16×64 steps"

ROWS = [
    _loop(DQN, "(64×2, batch 64, update every 4 steps), 16 updates"),
    _loop(PPO, "(64×2, 10 epochs, minibatch 64), 512 steps"),
    _loop(SAC, "(64×2, batch 256, update every step), 16 updates"),
    _loop(SAC_256, "(batch 256, update every step), 16 updates"),
    _loop(RECURRENT, "(LSTM 32, 32 episodes of 10 steps), 16 updates"),
    *map(_compiled_loop, (DQN, PPO, SAC, SAC_256)),
    *(_stack(DQN, 32), _stack(DQN, 8), _stack(DQN, 8, lr=[1e-3, 5e-4, 2e-4, 1e-4])),
    *(_stack(PPO, 32), _stack(stacks.TORCH_PPO, 32), _stack(SAC, 16), _stack(SAC_256, 8)),
    *(_stack(task, 32, compile=True) for task in (DQN, PPO, stacks.TORCH_PPO)),
    _stack(SAC, 16, compile=True),
    _update("capture/dqn", "DQN"),
    _update("capture/sac", "SAC", batch=256),
    _update("capture/sac-256", "SAC", width=256, batch=256),
    _update("capture/sac-1024", "SAC", width=1024, batch=256),
    _update("capture/ppo", "PPO"),
    _update("capture/td3", "TD3"),
    _update("capture/dqn-default-adam", "DQN", ", default Adam", fused=False),
    Benchmark("capture/refused", "One update, DQN, that cannot be captured", updates.refused),
    _update("compiled/capture-sac", "SAC", ", compile=True", batch=256, compile=True),
    _update("compiled/capture-ppo", "PPO", ", compile=True", compile=True),
    _collector("collector", "Pendulum, PPO actor, 200 frames a batch"),
    _collector("collector-4", "Pendulum, 4 frames a batch", frames=4),
    _collector(
        "collector-serial",
        "SerialEnv(8) with four transforms",
        make_env=partial(envs.serial_pendulums, 8),
    ),
    _collector(
        "collector-torch",
        "a light torch env, batch 32, capture=True",
        make_env=envs.Drift,
        frames=32 * 200,
        capture=True,
    ),
    _collector("collector-off", "Pendulum, capture=False", capture=False),
    _acting("collector-workers", "Two worker processes, Pendulum", rollouts.worker_race),
    _acting("pendulum", "Rollout, Pendulum, MLP policy, 200 steps", rollouts.pendulum_rollouts),
    _acting("one-step", "Rollout, Pendulum, 1 step", rollouts.pendulum_rollouts, steps=1),
    Benchmark(
        "rollouts/torch-cuda",
        "Rollout, a light torch env on a GPU, batch 4,096",
        partial(rollouts.torch_rollouts, batch=4096, device="cuda:0"),
        device="cuda",
    ),
    Benchmark("replay/sample", "Sample 256 of 100,000 rows", replay.sampling),
    Benchmark("replay/extend", "Extend by 4 rows", replay.extending),
    Benchmark("replay/slices", "Extend, then sample 32 slices of 8", replay.slicing),
    Benchmark(
        "replay/prioritized",
        "Prioritized sample and update at 1,000,000 rows, against a uniform sample",
        replay.prioritizing,
        baseline="torchrl uniform",
    ),
    _gae(1, 2048),
    _gae(16, 1024),
    _gae(4096, 24),
    _loss("sac-64", "SAC, MLP 64×2, batch 64", losses.sac),
    _loss("lstm-64", _LSTM, losses.recurrent_sac),
    _loss("lstm-64-resets", f"{_LSTM}, 2% end an episode", losses.recurrent_sac, resets=0.02),
    _loss("cuda-lstm", f"{_LSTM}, cuDNN", losses.recurrent_sac, device="cuda"),
    _loss(
        "critics-10-custom",
        "SAC, 10 critics of a custom class, batch 64",
        losses.sac,
        critics=10,
        critic="custom class",
    ),
    _loss(
        "gru-32-critics-20",
        "DiscreteSAC, 20 critics, GRU 32, 16×16 steps",
        partial(losses.recurrent_sac, width=32, steps=16, critics=20, cell="GRU"),
    ),
    Benchmark("targets/64x2", "Soft update, MLP 64×2", partial(_soft, 64, 2)),
    Benchmark("targets/1024x4", "Soft update, MLP 1024×4", partial(_soft, 1024, 4)),
    Benchmark(
        "targets/bfloat16-1024x4",
        "Soft update, MLP 1024×4 in bfloat16",
        partial(_soft, 1024, 4, torch.bfloat16),
        check=targets.within_rounding,
    ),
    Benchmark(
        "targets/frozen",
        "Soft update, MLP 1024×4, all but the last layer frozen",
        partial(_soft, 1024, 4, frozen_body=True),
    ),
    Benchmark("specs/bounded", "sampler, Bounded (6,), one", specs.bounded),
    Benchmark(
        "specs/one-hot-1000x1024",
        "sampler, OneHot(1000) × 1,024",
        partial(specs.one_hot, 1000, 1024),
    ),
    Benchmark(
        "specs/masked-64x4096",
        "sampler, Categorical(64) with one mask × 4,096",
        specs.masked,
        check=specs.same_distribution,
    ),
    Benchmark(
        "specs/rand-infinite-bounds",
        "rand, CartPole's bounds, one",
        specs.infinite_bounds,
        check=specs.same_shape,
    ),
    Benchmark(
        "mdp/lazy-32",
        "step_mdp, lazy stack of 32 differing members",
        lambda: mdp.steps(mdp.differing_members(32)),
    ),
    Benchmark(
        "mdp/strings-32",
        "step_mdp, a string for each of 32 rows",
        lambda: mdp.steps(mdp.with_strings(32)),
    ),
    Benchmark(
        "subsequence/half-64", "Half of a chain of 64 Linear(16, 16)", subsequence.part_of_a_chain
    ),
    Benchmark(
        "subsequence/select-64", "Selecting among 64 modules", partial(subsequence.selecting, 64)
    ),
    Benchmark("vmap/identity-4", "vmap of the identity, 4 leaves", batching.identity),
    Benchmark(
        "vmap/locked-64",
        "vmap of the identity, 64 leaves, locked",
        partial(batching.identity, 64, locked=True),
    ),
]
