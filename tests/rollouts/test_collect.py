import copy
import pickle
from functools import partial
from itertools import islice

import pytest
import torch
from torch import nn
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import StepCounter, TransformedEnv, exploration_type
from torchrl.modules import RandomPolicy

import rlnb
from tests.rollouts.support import (
    Count,
    Walk,
    assert_collections_agree,
    assert_same,
    mlp_policy,
    pendulum,
    seeded,
    with_policy,
)
from tests.rollouts.zoo import ZOO

WHOLE_LOOP = ["cartpole, categorical", "pendulum, tanh-normal", "cue recall"]


@pytest.mark.parametrize("name", WHOLE_LOOP)
@pytest.mark.parametrize(("frames", "random_frames"), [(1, 0), (4, 10), (30, 0)])
def test_many_batches(name, frames, random_frames):
    options = {"frames_per_batch": frames, "init_random_frames": random_frames}
    assert_collections_agree(ZOO[name], total_frames=60, **options)


def test_episodes_and_their_ids_go_on_across_batches():
    batches = list(rlnb.collect(Count("fresh", 3), frames_per_batch=2, total_frames=6))
    assert [b["observation"].flatten().tolist() for b in batches] == [[0, 1], [2, 0], [1, 2]]
    assert [b["collector", "traj_ids"].tolist() for b in batches] == [[0, 0], [0, 1], [1, 1]]


def test_frames_are_rounded_up():
    batches = rlnb.collect(Walk([2, 3]), frames_per_batch=5, total_frames=1e1)
    assert [tuple(batch.shape) for batch in batches] == [(2, 3), (2, 3)]
    assert batches.frames == 12
    assert list(batches) == list(rlnb.collect(Walk(), frames_per_batch=1, total_frames=0)) == []


def test_without_a_total_it_goes_on():
    assert len(list(islice(rlnb.collect(Walk(), frames_per_batch=1), 20))) == 20


def test_each_batch_sees_the_current_weights():
    policy = mlp_policy(None)
    batches = rlnb.collect(Walk(), policy, frames_per_batch=2)
    assert next(batches)["action"].all()
    policy.module[-1].weight.data.zero_()
    policy.module[-1].bias = nn.Parameter(torch.full((1,), 0.5))
    assert next(batches)["action"].flatten().tolist() == [0.5, 0.5]


def test_modes_hold_only_while_it_collects():
    for batch in rlnb.collect(Walk(), mlp_policy(None), frames_per_batch=2, total_frames=2):
        assert not batch["action"].requires_grad
        assert torch.is_grad_enabled()
        assert exploration_type() is None


@pytest.mark.parametrize("name", WHOLE_LOOP)
def test_editing_a_batch_changes_no_other(name):
    expected = list(rlnb.collect(*seeded(ZOO[name]), frames_per_batch=1, total_frames=9))
    batches = rlnb.collect(*seeded(ZOO[name]), frames_per_batch=1, total_frames=9)
    for untouched, batch in zip(expected, batches, strict=True):
        assert_same(untouched, batch)
        batch.apply_(lambda tensor: tensor.fill_(1))


def test_random_batches_fit_the_same_buffer():
    batches = rlnb.collect(
        *seeded(ZOO["pendulum, tanh-normal"]), frames_per_batch=2, init_random_frames=2
    )
    buffer = ReplayBuffer(storage=LazyTensorStorage(4))
    buffer.extend(next(batches))
    buffer.extend(next(batches))
    assert buffer[:]["scale"].flatten().bool().tolist() == [False, False, True, True]


class ByName(nn.Linear):
    def forward(self, observation):
        return super().forward(observation), observation.sum(-1)


@pytest.mark.parametrize(
    "policy",
    [
        lambda env: ByName(3, 1),
        lambda env: RandomPolicy(env.full_action_spec),
        lambda env: lambda td: td.set("action", torch.rand(1)),
    ],
    ids=["tensors", "random", "function"],
)
def test_kinds_of_policy(policy):
    assert_collections_agree(with_policy(pendulum, policy), frames_per_batch=4, total_frames=8)


def test_storing_device():
    assert_collections_agree(
        ZOO["batch"], frames_per_batch=6, total_frames=12, storing_device="cpu"
    )
    batch = next(rlnb.collect(Walk(), frames_per_batch=2, storing_device="meta"))
    assert batch["action"].device.type == "meta"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize(
    "make",
    [*(ZOO[name] for name in [*WHOLE_LOOP, "bookkeeping", "lstm"]), partial(Count, "state", 5)],
)
def test_a_copy_goes_on_exactly(make, duplicate):
    batches = rlnb.collect(*seeded(make), frames_per_batch=4, init_random_frames=4)
    for _ in range(2):
        next(batches)
    twin, state = duplicate(batches), torch.get_rng_state()
    expected = list(islice(batches, 12))
    torch.set_rng_state(state)
    for batch in expected:
        assert_same(batch, next(twin))
    assert twin.frames == batches.frames


def test_a_state_dict_keeps_the_counts_and_begins_a_new_episode():
    make = partial(rlnb.collect, frames_per_batch=4, total_frames=8)
    first, second = make(Count("fresh", 3)), make(Count("fresh", 3))
    next(first)
    second.load_state_dict(first.state_dict())
    (batch,) = second
    assert batch["collector", "traj_ids"].tolist() == [2, 2, 2, 3]
    assert batch["observation"][0] == 0


def test_a_step_limit_changed_later_holds():
    env = TransformedEnv(pendulum(), StepCounter(5))
    batches = rlnb.collect(env, frames_per_batch=2)
    assert not next(batches)["next", "truncated"].any()
    env.transform.max_steps = 3
    assert next(batches)["next", "truncated"].flatten().tolist() == [True, False]


@pytest.mark.parametrize(
    ("frames", "total", "length"), [(2, 4, 2), (2, 5, 3), (3, 8, 2), (2, 0, 0)]
)
def test_the_length_is_the_number_of_batches(frames, total, length):
    batches = rlnb.collect(Walk([3, 3]), frames_per_batch=frames, total_frames=total)
    assert len(batches) == sum(1 for _ in batches) == length


def test_a_collection_without_end_has_no_length():
    batches = rlnb.collect(Walk(), frames_per_batch=2)
    assert batches
    with pytest.raises(TypeError, match="total_frames"):
        len(batches)
