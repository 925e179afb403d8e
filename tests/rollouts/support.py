"""Small envs and policies, and the comparison with TorchRL that most tests make."""

import warnings

import gymnasium
import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, is_tensor_collection, lazy_stack
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from tensordict.utils import is_non_tensor
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, GymEnv, GymWrapper, InitTracker, TransformedEnv
from torchrl.modules import MLP, EGreedyModule, ProbabilisticActor, QValueActor, TanhNormal

import rlnb


class Walk(EnvBase):
    """A noisy walk. Member i terminates after `lengths[i]` steps; no lengths means no batch."""

    def __init__(self, lengths=5, device=None, **kwargs):
        lengths = torch.as_tensor(lengths)
        super().__init__(batch_size=lengths.shape, device=device, **kwargs)
        batch = self.batch_size
        self.lengths = lengths.unsqueeze(-1)
        self.observation_spec = Composite(observation=Unbounded((*batch, 3)), shape=batch)
        self.action_spec = Bounded(-1, 1, (*batch, 1))
        self.reward_spec = Unbounded((*batch, 1))
        self.time = torch.zeros_like(self.lengths)

    def _set_seed(self, seed):
        pass

    def _reset(self, tensordict, **kwargs):
        mask = None if tensordict is None else tensordict.get("_reset", None)
        self.time = torch.zeros_like(self.time) if mask is None else self.time * ~mask
        return TensorDict(observation=torch.randn(*self.batch_size, 3), batch_size=self.batch_size)

    def _step(self, tensordict):
        self.time = self.time + 1
        observation = 0.9 * tensordict["observation"] + tensordict["action"]
        entries = {
            "observation": observation + 0.1 * torch.randn_like(observation),
            "reward": -observation.square().sum(-1, keepdim=True),
            "terminated": self.time >= self.lengths,
        }
        return TensorDict(entries, self.batch_size)


class Count(EnvBase):
    """Counts its steps, in one of several careless styles."""

    def __init__(self, style, length=100):
        super().__init__()
        self.style, self.length = style, length
        self.observation_spec = Composite(observation=Unbounded((1,)))
        self.action_spec = Bounded(-1, 1, (1,))
        self.state = torch.zeros(1)
        self.container = TensorDict(observation=self.state, reward=torch.zeros(1))

    def _set_seed(self, seed):
        pass

    def _reset(self, tensordict, **kwargs):
        data = TensorDict(observation=self.state.zero_())
        return data.set("unlisted", torch.zeros(1)) if self.style == "unlisted" else data

    def _step(self, tensordict):
        if self.style == "input":
            count = tensordict["observation"].add_(1)
        elif self.style == "array":
            self.state.numpy()[0] += 1  # torch's version counter does not see this
            count = self.state
        elif self.style in ("state", "container"):
            count = self.state.add_(1)
        else:
            count = tensordict["observation"] + 1
        data = self.container if self.style == "container" else TensorDict()
        data.update({"observation": count, "reward": torch.ones(1), "done": count >= self.length})
        if self.style in ("unlisted", "step only"):
            data["unlisted"] = 10 * count
        return data


class Team(EnvBase):
    """Two agents that see different things. One of them is done before the episode is."""

    def __init__(self):
        super().__init__()
        sights = [
            Composite(position=Unbounded((2,)), lidar=Unbounded((4,))),
            Composite(position=Unbounded((3,))),
        ]
        flags = Composite(done=Categorical(2, (2, 1), dtype=torch.bool), shape=(2,))
        self.observation_spec = Composite(agents=torch.stack(sights))
        self.action_spec = Composite(agents=Composite(action=Bounded(-1, 1, (2, 1)), shape=(2,)))
        self.reward_spec = Composite(agents=Composite(reward=Unbounded((2, 1)), shape=(2,)))
        self.done_spec = Composite(done=Categorical(2, (1,), dtype=torch.bool), agents=flags)
        self.time = 0

    def _set_seed(self, seed):
        pass

    def _observe(self):
        members = [
            TensorDict(position=torch.randn(2), lidar=torch.full((4,), float(self.time))),
            TensorDict(position=torch.randn(3)),
        ]
        data = TensorDict(agents=lazy_stack(members), done=torch.tensor([self.time >= 4]))
        return data.set(("agents", "done"), torch.tensor([[self.time >= 2], [self.time >= 4]]))

    def _reset(self, tensordict, **kwargs):
        self.time = 0
        return self._observe()

    def _step(self, tensordict):
        self.time += 1
        return self._observe().set(("agents", "reward"), 2 * tensordict["agents", "action"])


class GymCount(gymnasium.Env):
    """Counts in one array that it overwrites. Terminates at `length`."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=100, as_dict=False):
        box = gymnasium.spaces.Box(0, 100, (2,), np.float32)
        parity = gymnasium.spaces.Box(0, 1, (1,), np.int64)
        self.observation_space = gymnasium.spaces.Dict(count=box, odd=parity) if as_dict else box
        self.length, self.as_dict, self.count = length, as_dict, np.zeros(2, np.float32)

    def _observe(self):
        odd = self.count[:1].astype(np.int64) % 2
        return {"count": self.count, "odd": odd} if self.as_dict else self.count

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[:] = 0
        return self._observe(), {}

    def step(self, action):
        self.count += 1
        return self._observe(), int(action), self.count[0] >= self.length, False, {}


class FreshGymCount(GymCount):
    def _observe(self):
        self.count = self.count.copy()
        observation = super()._observe()
        self.count = self.count.copy()
        return observation


def vector_env(mode, as_dict=False):
    makers = [lambda length=length: FreshGymCount(length, as_dict) for length in (2, 3)]
    mode = gymnasium.vector.AutoresetMode[mode]
    return GymWrapper(gymnasium.vector.SyncVectorEnv(makers, autoreset_mode=mode))


def pendulum(**kwargs):
    return GymEnv("Pendulum-v1", max_episode_steps=6, **kwargs)


def cartpole(**kwargs):
    return GymEnv("CartPole-v1", **kwargs)


def mlp_policy(env):
    return TensorDictModule(MLP(3, 1, num_cells=[8]), ["observation"], ["action"])


def dqn_policy(env):
    actor = QValueActor(MLP(4, 2, num_cells=[8]), spec=env.action_spec)
    return TensorDictSequential(actor, EGreedyModule(env.action_spec, eps_init=0.5))


def sac_policy(env, **kwargs):
    net = nn.Sequential(MLP(3, 2, num_cells=[8]), NormalParamExtractor())
    space = env.action_spec_unbatched.space
    return ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=env.action_spec,
        distribution_class=TanhNormal,
        **{"distribution_kwargs": {"low": space.low, "high": space.high}, **kwargs},
    )


def recurrent(kind, env, **kwargs):
    """`env` with the transforms that a recurrent policy needs, and that policy."""
    rnn = kind(input_size=3, hidden_size=4, in_key="observation", out_key="memory", **kwargs)
    env = TransformedEnv(env, InitTracker()).append_transform(rnn.make_tensordict_primer())
    return env, TensorDictSequential(rnn, TensorDictModule(nn.Linear(4, 1), "memory", "action"))


def assert_same(expected, actual, where="root"):
    """The same containers, keys, shapes, dtypes, names and values, bit for bit."""
    if is_non_tensor(expected):
        assert actual.tolist() == expected.tolist(), where
    elif is_tensor_collection(expected):
        assert type(actual) is type(expected), where
        for part in ("batch_size", "names", "device"):
            assert getattr(actual, part) == getattr(expected, part), (where, part)
        if isinstance(expected, LazyStackedTensorDict):
            assert actual.stack_dim == expected.stack_dim, where
            for pair in zip(expected.tensordicts, actual.tensordicts, strict=True):
                assert_same(*pair, where)
        else:
            assert sorted(actual.keys()) == sorted(expected.keys()), where
            for key in expected.keys():  # noqa: SIM118
                assert_same(expected.get(key), actual.get(key), f"{where}.{key}")
    elif not isinstance(expected, torch.Tensor):
        assert actual == expected, where
    else:
        torch.testing.assert_close(
            actual, expected, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{where}: {text}"
        )


def seeded(make):
    """`make()` returns an env, or an env and a policy."""
    torch.manual_seed(0)
    made = make()
    env, policy = made if isinstance(made, tuple) else (made, None)
    env.set_seed(0)
    torch.manual_seed(1)
    return env, policy


def assert_rollouts_agree(make, steps=12, capture=None, **kwargs):
    env, policy = seeded(make)
    expected, state = env.rollout(steps, policy, **kwargs), torch.get_rng_state()
    env, policy = seeded(make)
    actual = rlnb.rollout(env, steps, policy, capture=capture, **kwargs)
    assert_same(expected, actual)
    assert torch.equal(torch.get_rng_state(), state)
    return actual


def assert_collections_agree(make, capture=None, same_ids=True, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = list(Collector(*seeded(make), **kwargs))
    state = torch.get_rng_state()
    for ours in (rlnb.Collector, rlnb.collect):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            batches = ours(*seeded(make), **kwargs, capture=capture)
        actual = list(batches)
        for pair in zip(expected, actual, strict=True):
            assert_same(*(pair if same_ids else (each.exclude("collector") for each in pair)))
        assert torch.equal(torch.get_rng_state(), state)
    return actual


def with_policy(make_env, make_policy):
    return lambda: ((env := make_env()), make_policy(env))
