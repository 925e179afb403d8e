"""Many agents as one, as workloads. Times are for each member, so they compare with one agent's."""

import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from time import perf_counter
from typing import Any

import rlnb
from rlnb.benchmarks import loops, tasks
from rlnb.benchmarks.agents import ALL_TECHNIQUES, make_agent, train
from rlnb.benchmarks.envs import TorchCartPole
from rlnb.benchmarks.tasks import PPO, Task
from rlnb.lab import Candidate

UPDATES = 64  # in one timed call; PPO makes all 80 of a batch
REJAX_CAPACITY = 2_000  # Its time grows with its buffer, so it is given a small one.

TORCH_PPO = replace(
    PPO,
    name="ppo-torch",
    title="PPO on a CartPole in torch",
    build=partial(tasks.build_ppo, make_env=TorchCartPole),
)


def build(task: Task, seed: int, lr: float | None = None, compile: bool = False) -> tuple[Any, ...]:
    """The parts of the agent that the `loop/` rows train."""
    techniques = [name for name in ALL_TECHNIQUES if name != "capture"]
    agent = make_agent(replace(task, learning_rate=lr or task.learning_rate), techniques, seed)
    update = rlnb.capture(agent.update, compile=compile)
    return agent.collector, agent.buffer, update, agent.exploration, agent.advantage, agent.policy


def loop(task: Task, every: int, *parts: Any) -> Iterator[dict[str, Any]]:
    """The loop of `agents.train`, which pauses after the random frames and then `every` frames."""
    collector, buffer, update, exploration, advantage, _ = parts
    frames = 0
    for steps in collector:
        buffer.extend(steps if advantage is None else advantage(steps))
        frames += task.frames_per_batch
        if exploration is not None:
            exploration.step(task.frames_per_batch)
        if frames > task.random_frames:
            for _ in range(task.updates_per_batch):
                update(buffer.sample())
        if frames >= task.random_frames and (frames - task.random_frames) % every == 0:
            yield {"frames": frames}


def stacked(task: Task, seeds: int, updates: int, compile: bool = False, **grid: Any) -> Candidate:
    """A call that trains every member for that many updates. The first member is checked."""
    agents = rlnb.stack(partial(build, task, compile=compile), seeds, grid or None)
    turns = agents.run(partial(loop, task, task.frames_for(updates)))
    if task.random_frames:
        next(turns)
    return Candidate(
        partial(next, turns), result=lambda _: loops.weights(agents[0][-1]), units=len(agents)
    )


def _alone(task: Task, use: Any, updates: int) -> Candidate:
    """One agent, which keeps a random stream of its own, as a member does."""
    with rlnb.seeding.seeded(0):
        candidate, stream = loops.training(task, use, updates), rlnb.seeding.RandomState()

    def run() -> Any:
        with stream.swapped_in():
            return candidate.run()

    return replace(candidate, run=run)


def stack_candidates(
    task: Task, seeds: int, compile: bool = False, updates: int = UPDATES, **grid: Any
) -> dict[str, Candidate]:
    candidates = {name: _alone(mode, (), updates) for name, mode in loops.stock_modes(task).items()}
    candidates["rlnb"] = stacked(task, seeds, updates, compile, **grid)
    candidates["rlnb alone"] = _alone(task, ALL_TECHNIQUES, updates)
    if compile and find_spec("rejax"):
        candidates["rejax"] = _rejax(task, seeds, updates)
    return candidates


def _rejax(task: Task, seeds: int, updates: int) -> Candidate:
    """The whole run under `jax.vmap`, with rejax's own losses and Gymnax's envs, on one core."""
    if not (sys.platform == "linux" and len(os.sched_getaffinity(0)) == 1):
        raise RuntimeError("JAX uses every core. Hold it to one: taskset -c 0 python -m rlnb ...")
    jax, rejax = import_module("jax"), import_module("rejax")
    options: dict[str, Any] = {
        "env": "Pendulum-v1" if task.algorithm == "sac" else "CartPole-v1",
        "learning_rate": task.learning_rate,
        "gamma": task.gamma,
    }
    layers = {"hidden_layer_sizes": (task.width, task.width), "activation": "relu"}
    if task.algorithm == "dqn":  # whose layers are always 64×2
        del layers["hidden_layer_sizes"]
    if task.on_policy:
        batches = task.frames_per_batch // task.batch_size
        options |= {"num_steps": task.frames_per_batch, "num_minibatches": batches, "num_envs": 1}
        options |= {"num_epochs": task.epochs, "gae_lambda": tasks.LAMBDA}
    else:
        # It steps each env once between updates, so DQN's four frames come from four envs.
        options |= {"num_envs": task.frames_per_batch, "batch_size": task.batch_size}
        options |= {"buffer_size": REJAX_CAPACITY, "fill_buffer": 0, "polyak": 1 - task.tau}
    algorithm = getattr(rejax, task.algorithm.upper()).create(agent_kwargs=layers, **options)
    iterations = task.frames_for(updates) // task.frames_per_batch

    def train(state: Any) -> Any:
        return jax.lax.fori_loop(0, iterations, lambda _, s: algorithm.train_iteration(s), state)

    step: Callable[[Any], Any] = jax.jit(jax.vmap(train), donate_argnums=0)
    keys = jax.random.split(jax.random.PRNGKey(0), seeds)
    states = [jax.tree.map(lambda leaf: leaf.copy(), jax.vmap(algorithm.init_state)(keys))]
    return Candidate(
        lambda: states.append(jax.block_until_ready(step(states.pop()))), check=False, units=seeds
    )


def whole_runs(task: Task, stock_seeds: int, seeds: int = 32) -> list[dict[str, str]]:
    """Stock TorchRL's runs in turn, and a stack's, with their start-up and their tests."""

    def stock(seed: int) -> dict[str, float]:
        return {"return": task.test(train(make_agent(task, (), seed), task.frames).policy)}

    def build_with_test(seed: int) -> tuple[Any, ...]:
        parts = build(task, seed)
        return *parts, partial(task.test, parts[-1])

    def stacked_loop(*parts: Any) -> dict[str, Any]:
        turns = loop(task, task.frames - task.random_frames, *parts[:-1])
        next(row for row in turns if row["frames"] >= task.frames)
        return {"return": parts[-1]()}

    rows, options = [], dict[str, Any](workers=1, progress=False)
    for name, run in {
        "TorchRL, in turn": partial(rlnb.experiment, stock, stock_seeds),
        "rlnb, stacked": partial(rlnb.experiment, stacked_loop, seeds, build=build_with_test),
    }.items():
        started = perf_counter()
        results = run(**options)
        seconds, summary = perf_counter() - started, results.summary("return").iloc[0]
        interval = f"{summary['mean_low']:.0f}–{summary['mean_high']:.0f}"
        counts = {"Whole runs": name, "Seeds": str(len(results.table)), "Time": f"{seconds:.0f} s"}
        rows.append(counts | {"Mean test return": f"{summary['mean']:.0f} ({interval})"})
    return rows
