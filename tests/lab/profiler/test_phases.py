"""Each test plants a delay. A busy machine can only lengthen it, so lower bounds are safe."""

import gc
import time
from dataclasses import replace

import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.data import LazyTensorStorage, ReplayBuffer, Unbounded
from torchrl.envs import EnvBase, Transform
from torchrl.objectives import LossModule

import rlnb
from rlnb.benchmarks.agents import TECHNIQUES, make_agent
from rlnb.benchmarks.tasks import TASKS
from rlnb.lab.profiler import PHASES
from tests.lab.profiler.loop import DELAY, Plant, delay, make_loop


def assert_holds_the_delay(profile, phase):
    assert profile.seconds[phase] >= DELAY, profile


@pytest.fixture(scope="module")
def planted():
    plant = Plant()
    loop, _, _ = make_loop(plant)
    loop()
    return plant, loop


@pytest.mark.parametrize("phase", PHASES)
def test_a_planted_delay_lands_in_its_phase(planted, method, phase):
    plant, loop = planted
    with rlnb.profile() as p:
        plant.phase, plant.profile = phase, p
        loop()
    assert plant.phase is None and p.method == method
    assert_holds_the_delay(p, phase)
    assert sum(p.shares.values()) == pytest.approx(1)


class Still(EnvBase):
    def __init__(self, wait):
        super().__init__()
        self.wait = wait
        self.observation_spec = self.observation_spec.clone().update({"x": Unbounded((1,))})
        self.action_spec = Unbounded((1,))

    def _reset(self, data):
        return TensorDict(x=torch.zeros(1))

    def _step(self, data):
        self.wait()
        return TensorDict(x=torch.zeros(1), reward=torch.zeros(1), done=torch.tensor([False]))

    def _set_seed(self, seed):
        pass


ROLLOUTS = {
    "torchrl": lambda env, policy: env.rollout(2, policy),
    "rlnb": lambda env, policy: rlnb.rollout(env, 2, policy),
}


@pytest.mark.parametrize("library", ROLLOUTS)
def test_a_torch_env_and_a_plain_function_are_the_env_and_the_policy(library):
    def slow_policy(tensordict):
        delay(p)
        return tensordict.set("action", torch.zeros(1))

    env = Still(lambda: delay(p))
    with rlnb.profile() as p:
        ROLLOUTS[library](env, slow_policy)
    assert_holds_the_delay(p, "env")
    assert_holds_the_delay(p, "policy")


def test_a_hand_written_stepping_loop():
    env = Still(lambda: delay(p))
    policy = TensorDictModule(lambda x: delay(p) or x, ["x"], ["action"])
    with rlnb.profile() as p:
        env.step(policy(env.reset()))
    assert_holds_the_delay(p, "env")
    assert_holds_the_delay(p, "policy")


def test_a_transform_in_a_replay_buffer_belongs_to_the_buffer():
    class Slow(Transform):
        def forward(self, data):
            delay(p)
            return data

    buffer = ReplayBuffer(storage=LazyTensorStorage(4), transform=Slow(), batch_size=2)
    buffer.extend(TensorDict(x=torch.zeros(4), batch_size=[4]))
    with rlnb.profile() as p:
        buffer.sample()
    assert_holds_the_delay(p, "replay buffer")


def test_a_loss_in_an_optimizers_closure_is_the_loss():
    class Slow(LossModule):
        def forward(self, data):
            delay(p)
            return data["x"].sum()

    x = torch.zeros(1, requires_grad=True)
    optimizer, loss = torch.optim.SGD([x], lr=0.1), Slow()
    with rlnb.profile() as p:
        optimizer.step(lambda: loss(TensorDict(x=x)))
    assert_holds_the_delay(p, "loss overhead")


class PlantInKernel(torch.overrides.TorchFunctionMode):
    def __init__(self, kernel, plant):
        super().__init__()
        self.kernel, self.plant = kernel, plant

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.plant("kernel" if function is self.kernel else None)
        return function(*args, **(kwargs or {}))


# The profiler knows rlnb's functions by name, so these two also notice one that has moved.
both_libraries = pytest.mark.parametrize("use", [(), TECHNIQUES], ids=["torchrl", "rlnb"])


@both_libraries
@pytest.mark.parametrize(
    ("task", "kernel", "phase"),
    [
        ("dqn", torch.nn.functional.linear, "policy"),
        ("dqn", torch.nn.functional.linear, "loss layers"),
        ("recurrent", torch.lstm, "loss layers"),
    ],
)
def test_a_kernel_has_the_same_phase_in_both_libraries(use, phase, task, kernel):
    agent, plant = make_agent(replace(TASKS[task], random_frames=0), use), Plant()
    batch = next(agent.batches)
    with rlnb.profile() as p, PlantInKernel(kernel, plant):
        plant.phase, plant.profile = "kernel", p
        next(agent.batches) if phase == "policy" else agent.loss(batch)
    assert_holds_the_delay(p, phase)


@both_libraries
def test_gymnasium_is_the_env_in_both_libraries(use, monkeypatch):
    agent, step = make_agent(TASKS["dqn"], use), CartPoleEnv.step
    monkeypatch.setattr(CartPoleEnv, "step", lambda env, action: delay(p) or step(env, action))
    with rlnb.profile() as p:
        next(agent.batches)
    assert_holds_the_delay(p, "env")


def test_a_full_garbage_collection_is_not_charged_to_the_phase_that_it_hits(method):
    class SlowToFree:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            time.sleep(DELAY)

    def policy(x):
        SlowToFree()
        gc.collect()
        delay(p)
        return x

    started = time.perf_counter()
    with rlnb.profile() as p:
        TensorDictModule(policy, ["x"], ["action"])(TensorDict(x=torch.zeros(1)))
    assert p.total <= time.perf_counter() - started
    assert p.seconds["other"] >= p.gc_pause >= DELAY
    assert_holds_the_delay(p, "policy")
    assert any("garbage" in note for note in p.notes)


def test_what_surrounds_the_block_does_not_count():
    class Outer(LossModule):
        def forward(self):
            with rlnb.profile() as p:
                time.sleep(0.05)
            return p

    assert Outer()().shares["other"] == pytest.approx(1)


def test_the_innermost_span_takes_the_time(method):
    policy = TensorDictModule(lambda x: delay(p) or x, ["x"], ["action"])
    with rlnb.profile() as p:
        with p.span("evaluation"):
            policy(TensorDict(x=torch.zeros(1)))
            with p.span("logging"):
                delay(p)
        with p.span("target update"):
            delay(p)
    for name in ["evaluation", "logging", "target update"]:
        assert_holds_the_delay(p, name)
    assert list(p.shares) == [*PHASES, "evaluation", "logging"]
    assert p.seconds["policy"] == 0
    assert sum(p.shares.values()) == pytest.approx(1)
