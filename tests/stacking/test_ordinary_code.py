"""Ordinary Python in a loop gives each member's own result, or an error that names the cure."""

import copy
import io
import itertools
import warnings
from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import TransformReward
from tensordict import TensorDict, tensorclass
from torch import nn
from torchrl.data import LazyTensorStorage
from torchrl.envs import GymEnv, GymWrapper
from torchrl.modules import QValueActor

import rlnb
from rlnb.stacking import MembersDiffer
from tests.stacking.agents import assert_as_alone
from tests.stacking.test_loops import fit, regression

pytestmark = pytest.mark.filterwarnings("ignore")


def resets_layers(net, stepper, update):
    fit(net, stepper, update)
    for layer in net.modules():
        if isinstance(layer, nn.Linear):
            layer.reset_parameters()
    return [torch.is_tensor(net[0].bias), isinstance(stepper, torch.optim.Adam)]


def keeps_copies(net, stepper, update):
    target, weights = copy.deepcopy(net), copy.deepcopy(net.state_dict())
    error = copy.deepcopy(fit(net, stepper, update)[-1]["error"])
    net.load_state_dict(weights)
    return target(torch.ones(3)).detach(), error.data, fit(net, stepper, update)


def passes_a_closure(net, stepper, update):
    def closure():
        stepper.zero_grad()
        net(torch.randn(3)).square().sum().backward()

    for _ in range(2):
        stepper.step(closure)


def fills_its_own_tensors(net, stepper, update):
    errors, total = torch.zeros(5), torch.tensor(0.0)
    steps = TensorDict(x=torch.zeros(5, 3), batch_size=[5])
    same_total = total
    for turn, result in enumerate(fit(net, stepper, update)):
        errors[turn] = result["error"]
        total += result["error"]
        steps[turn] = TensorDict(x=result["first"])
    return errors, same_total, steps, torch.tensor([total, total * 2])


def draws_in_place(net, stepper, update):
    noise = torch.empty(3)
    noise.uniform_()
    return noise, torch.distributions.Normal(net(noise), 1.0).rsample().detach()


def catches_what_all_raise(net, stepper, update):
    try:
        net(torch.ones(7))
    except RuntimeError:
        return fit(net, stepper, update), hasattr(net, "missing")


@pytest.mark.parametrize(
    "loop",
    [
        resets_layers,
        keeps_copies,
        passes_a_closure,
        fills_its_own_tensors,
        draws_in_place,
        catches_what_all_raise,
    ],
)
def test_a_loop_does_what_it_would_alone(loop):
    assert_as_alone(regression, loop)


def test_numpy_and_settings():
    def loop(generator, rate):
        drawn = torch.as_tensor(generator.normal(size=3))
        return drawn, torch.tensor(rate), round(rate, 1), float(np.exp(rate) > 0)

    assert_as_alone(
        lambda seed, rate: (np.random.default_rng(seed), rate), loop, 2, {"rate": [0.51, 0.92]}
    )


def test_a_slice_of_a_buffer_is_its_storage():
    def loop(buffer):
        for turn in range(4):
            buffer.extend(TensorDict(reward=torch.randn(2), batch_size=[2]))
            buffer[:]["reward"].mul_(turn + 1)
        return buffer.sample(), buffer[:]

    def build(seed):
        return (rlnb.ReplayBuffer(storage=LazyTensorStorage(9), batch_size=4),)

    assert_as_alone(build, loop)


@dataclass
class Step:
    x: Any


@tensorclass
class Steps:
    x: torch.Tensor


CARRIERS = {
    "dataclass": (Step, lambda each: each.x),
    "namespace": (lambda x: SimpleNamespace(x=x), lambda each: each.x),
    "tensorclass": (lambda x: Steps(x, batch_size=[3]), lambda each: each.x),
    "deque": (lambda x: deque([x], maxlen=2), lambda each: each[0]),
    "OrderedDict": (lambda x: OrderedDict(x=x), lambda each: each["x"]),
    "defaultdict": (lambda x: defaultdict(list, x=x), lambda each: each["x"]),
}


@pytest.mark.parametrize("kind", CARRIERS)
@pytest.mark.parametrize("wrap", [rlnb.capture, lambda function: function])
def test_containers_carry_each_members_own_rows_in_and_out(kind, wrap):
    pack, unpack = CARRIERS[kind]

    def build(seed):
        gain = torch.rand(())
        return (wrap(lambda packed: unpack(packed) * gain),)

    assert_as_alone(build, lambda scale: [scale(pack(torch.randn(3))) for _ in range(5)])
    result = rlnb.stack(build, seeds=2).run(lambda _: pack(torch.randn(3)))
    assert type(result) is type(pack(torch.ones(3))) and unpack(result).shape == (2, 3)


class Holder:
    def __init__(self, value=0):
        self.value = value

    def apply(self, function, *args):
        return function(self, *args)


def count(_, holder):
    holder.value += 1


def test_members_may_read_and_keep_the_loops_objects():
    def loop(agent):
        agent.value = config = SimpleNamespace(gain=1.0)
        first = agent.apply(lambda own: torch.rand(()) * own.value.gain)
        config.gain = 5.0
        return first, agent.apply(lambda own: torch.rand(()) * own.value.gain)

    assert_as_alone(lambda seed: (Holder(),), loop)


class Explorer:
    def __init__(self):
        self.scale, self.counts = torch.ones(2), {"calls": 0}

    def get(self, name):
        return getattr(self, name)

    @property
    def noise(self):
        return self.scale * torch.rand(2)


def test_a_getter_gives_the_members_own_state_and_a_property_its_own_draws():
    def loop(explorer):
        explorer.get("scale").mul_(3)
        explorer.get("counts")["calls"] += 1
        return explorer.noise, explorer.counts["calls"], torch.rand(())

    assert_as_alone(lambda seed: (Explorer(),), loop)


def test_a_gymnasium_wrapper_whose_function_draws():
    def build(seed):
        env = TransformReward(gymnasium.make("CartPole-v1"), lambda r: r + np.random.normal())
        env = GymWrapper(env)
        actor = QValueActor(nn.Linear(4, 2), spec=env.action_spec)
        return (rlnb.Collector(env, actor, frames_per_batch=6, total_frames=24),)

    assert_as_alone(build, lambda collector: [steps["next", "reward"] for steps in collector], 2)


class Lazy:
    def __getattr__(self, name):
        return torch.rand(()) if name == "noise" else object.__getattribute__(self, name)


def test_a_draw_from_nobodys_stream_is_not_hidden_by_later_calls():
    with pytest.raises(MembersDiffer, match="other numbers"):
        rlnb.stack(lambda seed: [Lazy()], seeds=2).run(lambda lazy: lazy.noise + torch.rand(()))


def stores_then_changes(agent):
    agent.value = torch.zeros(())
    agent.apply(lambda own: own.value.add_(1))


def rewinds(agent):
    with torch.random.fork_rng():
        torch.rand(())
    return torch.rand(())


def swallows(read):
    def loop(agent):
        try:
            return read(agent)
        except Exception:
            return 0

    return loop


def hooks(agent):
    seen = []
    agent.apply(lambda own: seen.append(own.value))


REFUSED = {
    "a counter": (lambda a: a.apply(count, Holder()), "loop's Holder"),
    "an array": (lambda a: a.apply(lambda _, x: np.add(x, 1, out=x), np.ones(1)), "ndarray"),
    "a closure's list": (hooks, "loop's function"),
    "torch's generator": (
        lambda a: a.apply(lambda _, g: torch.rand(1, generator=g), torch.Generator()),
        "loop's Generator",
    ),
    "NumPy's": (lambda a: a.apply(lambda _, g: g.random(), np.random.default_rng()), "Generator"),
    "an iterator": (lambda a: a.apply(lambda _, x: next(x), itertools.count()), "use up"),
    "a stored tensor": (stores_then_changes, "loop's Tensor"),
    "a weight": (lambda a: a.value * torch.ones((), requires_grad=True), "summed"),
    "an object given": (lambda a: a.apply(count, Holder(torch.rand(1))), "Hand over"),
    "an object returned": (lambda a: Holder(torch.rand(1)), "Hand over"),
    "is None": (lambda a: a.apply(lambda own: own.value or None) is None, "None for some"),
    "in a set": (lambda a: a.value in {0}, "hash"),
    "an array of settings": (lambda a: np.array(a.value), "numpy.array"),
    "hasattr": (
        lambda a: a.apply(lambda own: (own.value and setattr(own, "x", 1)) or 0) or hasattr(a, "x"),
        "Only some",
    ),
    "isinstance": (lambda a: isinstance(a.weight, torch.Tensor), "is_tensor"),
    "a file": (lambda a: torch.save(a, io.BytesIO()), r"Save agents\[i\]"),
    "an optimizer": (lambda a: torch.optim.SGD([a.weight]), "optimizers and modules in build"),
    "fork_rng": (rewinds, "restores a random state"),
    "a caught refusal": (swallows(lambda a: torch.rand(()).item()), "caught an error"),
    "one's caught error": (swallows(lambda a: 1 / a.value), "member 0 .* caught an error"),
}


@pytest.mark.parametrize("way", REFUSED)
def test_what_would_mix_members_is_refused(way):
    def build(seed):
        agent = Holder(seed)
        agent.weight = nn.Parameter(torch.ones(()))
        return agent

    loop, cause = REFUSED[way]
    agents = rlnb.stack(build, seeds=2)
    with pytest.raises(MembersDiffer, match=cause):
        agents.run(loop)
    assert agents.run(lambda agent: agent.apply(lambda _: torch.rand(()))).shape == (2,)


def test_members_share_no_env_and_no_trained_weight():
    env, net = GymEnv("CartPole-v1"), nn.Linear(1, 1)
    with pytest.raises(MembersDiffer, match="share a GymEnv"):
        rlnb.stack(lambda seed: rlnb.Collector(env, frames_per_batch=2), seeds=2)
    with pytest.raises(MembersDiffer, match="share a Parameter"):
        rlnb.stack(lambda seed: torch.optim.SGD(net.parameters()), seeds=2)


def test_members_may_share_a_buffer_that_nobody_writes_to():
    dataset = rlnb.ReplayBuffer(storage=LazyTensorStorage(20), batch_size=3)
    dataset.extend(torch.arange(9.0))
    agents = assert_as_alone(lambda seed: (dataset,), lambda data: [data.sample(), data.sample()])
    with pytest.raises(MembersDiffer, match="one replay buffer"):
        agents.run(lambda data: data.extend(torch.randn(2)))


def test_each_member_gets_its_own_copy_of_a_setting():
    agents = rlnb.stack(lambda seed, sizes: sizes.append(1) or len(sizes), 2, {"sizes": [[]]})
    assert list(agents) == [1, 1]


def branching(seed, rounds=1, clip=None):
    return *regression(seed), rounds, clip


def branches(net, stepper, update, rounds, clip):
    for _ in range(rounds):
        error = fit(net, stepper, update)[-1]["error"]
        yield {"error": error if clip is None else error.clamp(max=clip)}


CONFIG = SimpleNamespace(gain=1.0)


def configuring(seed, gain, wide=False):
    CONFIG.gain = gain
    return rlnb.capture(lambda x: x * CONFIG.gain), nn.Linear(1, 1 + wide)


def scales(scale, _):
    return {"x": scale(torch.rand(()))}


def test_a_setting_that_build_stores_in_a_global_is_refused():
    with pytest.raises(MembersDiffer, match=r"outside the member \(gain\)"):
        rlnb.stack(configuring, seeds=2, grid={"gain": [2.0, 3.0]})


@pytest.mark.parametrize(
    ("build", "loop", "grid"),
    [
        (branching, branches, {"rounds": [1, 2]}),
        (branching, branches, {"clip": [None, 0.1]}),
        (configuring, scales, {"gain": [2.0, 3.0]}),
    ],
)
def test_an_experiment_stacks_each_setting_apart_if_it_must(build, loop, grid):
    def singly(seed, **settings):
        result = loop(*build(seed, **settings))
        yield from [result] if isinstance(result, dict) else result

    options = {"seeds": 3, "grid": grid, "workers": 1, "progress": False}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        stacked = rlnb.experiment(loop, build=build, **options).table
    assert not any("not stacked" in str(each.message) for each in caught)
    expected = rlnb.experiment(singly, **options).table
    np.testing.assert_allclose(stacked.iloc[:, -1], expected.iloc[:, -1], 1e-4)
