"""A method that is replaced on a library's class is called, where a fast path stood in for it."""

from functools import wraps

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import collectors, data, envs, modules, objectives
from torchrl.objectives import value

import rlnb
from tests.losses.builders import build, make_batch
from tests.rollouts.support import mlp_policy, pendulum

pytestmark = pytest.mark.filterwarnings("ignore")


def loss(name):
    built, batch = build(rlnb, name), make_batch(name)
    return built, lambda: built(batch.copy())


def collector(capture=False):
    env = envs.TransformedEnv(pendulum(), envs.Compose(envs.RewardSum()))
    built = rlnb.Collector(env, mlp_policy(None), frames_per_batch=8, capture=capture)
    return built, built.next


def buffer(sampler=None):
    steps = TensorDict(episode=torch.arange(8) // 4, batch_size=8)
    storage = data.LazyTensorStorage(99)
    built = rlnb.TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=4)
    return built, lambda: (built.extend(steps), built.sample())


def gae():
    built = rlnb.GAE(gamma=0.9, lmbda=0.9, value_network=modules.ValueOperator(nn.Linear(3, 1)))
    steps = pendulum().rollout(4)
    return built, lambda: built(steps.copy())


def selection():
    built = rlnb.select_subsequence(TensorDictSequential(mlp_policy(None)))
    return built, lambda: built(TensorDict(observation=torch.ones(3)))


CASES = [
    (objectives.SACLoss, "actor_loss", lambda: loss("SACLoss")),
    (objectives.SACLoss, "_compute_target_v2", lambda: loss("SACLoss")),
    (objectives.DQNLoss, "forward", lambda: loss("DQNLoss")),
    (objectives.TD3Loss, "value_loss", lambda: loss("TD3Loss")),
    (objectives.IQLLoss, "actor_loss", lambda: loss("IQLLoss")),
    (objectives.LossModule, "_reduce_loss", lambda: loss("DiscreteSACLoss")),
    (value.TD0Estimator, "value_estimate", lambda: loss("DQNLoss")),
    (modules.TanhNormal, "__init__", lambda: loss("SACLoss")),
    (modules.MLP, "forward", lambda: loss("TD3Loss")),
    (nn.Linear, "forward", collector),
    (envs.RewardSum, "_step", collector),
    (envs.Compose, "_step", collector),
    (envs.EnvBase, "step", collector),
    (envs.EnvBase, "maybe_reset", collector),
    (envs.GymLikeEnv, "read_reward", collector),
    (collectors.Collector, "_update_traj_ids", collector),
    (data.RandomSampler, "sample", buffer),
    (data.TensorDictRoundRobinWriter, "extend", buffer),
    (data.SliceSampler, "sample", lambda: buffer(rlnb.SliceSampler(slice_len=2))),
    (value.GAE, "forward", gae),
    (TensorDictModule, "forward", selection),
]


@pytest.mark.parametrize(
    ("kind", "name", "make"), CASES, ids=[f"{kind.__name__}.{name}" for kind, name, _ in CASES]
)
def test_it_is_called_from_then_on(kind, name, make, monkeypatch):
    thing, use = make()
    use()
    before, calls, original = rlnb.explain(thing), [], getattr(kind, name)

    @wraps(original)
    def counted(*args, **options):
        calls.append(name)
        return original(*args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(kind, name, counted)
        use()
        assert calls and not rlnb.explain(thing).fast
    use()
    assert rlnb.explain(thing).fast == before.fast


def test_an_updater_refuses_a_rule_that_it_would_not_call(monkeypatch):
    updater = rlnb.SoftUpdate(build(rlnb, "DQNLoss"), tau=0.1)
    monkeypatch.setattr(objectives.SoftUpdate, "_step", lambda *_: None)
    with pytest.raises(TypeError, match=r"SoftUpdate\._step"):
        updater.step()


def test_a_spec_draws_by_a_replaced_rand(monkeypatch):
    monkeypatch.setattr(data.OneHot, "rand", lambda *_: torch.full((3,), 7))
    assert rlnb.rand(data.OneHot(3)).tolist() == [7, 7, 7]
