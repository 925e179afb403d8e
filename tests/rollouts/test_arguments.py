"""Each argument of `EnvBase.rollout`."""

import inspect
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.envs import EnvBase, PendulumEnv
from torchrl.testing.mocking_classes import EnvWithDynamicSpec

import rlnb
from tests.rollouts.support import (
    Count,
    Walk,
    assert_rollouts_agree,
    assert_same,
    mlp_policy,
    pendulum,
    seeded,
    with_policy,
)

MAKERS = [with_policy(pendulum, mlp_policy), with_policy(partial(Walk, [3, 5]), mlp_policy)]
MODES = [{}, {"break_when_any_done": False}, {"break_when_all_done": True}]
every_env = pytest.mark.parametrize("make", MAKERS, ids=["gymnasium", "torch"])
every_mode = pytest.mark.parametrize("mode", MODES, ids=["any", "none", "all"])


def test_the_signature_is_torchrls():
    def described(function):
        parameters = list(inspect.signature(function).parameters.values())[1:]
        return [(each.name, each.kind, each.default) for each in parameters]

    assert described(rlnb.rollout)[:-1] == described(EnvBase.rollout)


@every_env
@every_mode
@pytest.mark.parametrize(
    "options",
    [
        {"return_contiguous": True},
        {"return_contiguous": None},
        {"auto_cast_to_device": True},
        {"storing_device": "cpu"},
        {"trust_policy": True},
    ],
    ids=str,
)
def test_options(make, mode, options):
    assert_rollouts_agree(make, 8, **mode, **options)


@every_env
@every_mode
def test_a_callback_sees_and_edits_what_it_does_in_torchrl(make, mode):
    def run(roll):
        seen = []

        def callback(env, data):
            seen.append(data.clone())
            data.set("observation", data["observation"] + 1)

        env, policy = seeded(make)
        return roll(env, 8, policy, callback, **mode), seen

    (expected, expected_seen), (actual, seen) = run(EnvBase.rollout), run(rlnb.rollout)
    assert_same(expected, actual)
    assert seen
    for pair in zip(expected_seen, seen, strict=True):
        assert_same(*pair)


def test_a_callback_that_writes_to_a_flag_changes_one_step():
    def mark(env, data):
        data["next", "truncated"] |= data["observation"] == 1

    env = Count("fresh").add_truncated_keys()
    data = rlnb.rollout(env, 4, callback=mark, break_when_any_done=False)
    assert data["next", "truncated"].flatten().tolist() == [False, True, False, False]
    assert not data["truncated"].any()


@pytest.mark.parametrize("actions", [torch.ones(4, 1), [torch.zeros(1)] * 20])
def test_actions(actions):
    assert len(assert_rollouts_agree(pendulum, 5, actions=actions)) == min(5, len(actions))


def test_actions_from_a_generator():
    data = rlnb.rollout(Walk(), 3, actions=(torch.full((1,), i / 4) for i in range(9)))
    assert data["action"].flatten().tolist() == [0, 0.25, 0.5]


@pytest.mark.parametrize("policy", [lambda: nn.Linear(3, 1), lambda: lambda x: x[:1].tanh()])
def test_a_function_of_tensors_is_wrapped(policy):
    assert_rollouts_agree(lambda: (pendulum(), policy()))


@pytest.mark.parametrize("kind", [dict, TensorDict])
def test_a_policy_may_return_a_new_container(kind):
    assert_rollouts_agree(lambda: (pendulum(), lambda td: kind(action=td["observation"][:1])))


@every_mode
@pytest.mark.parametrize("make", [pendulum, partial(Walk, [3, 5])])
def test_a_policy_may_read_its_last_action(make, mode):
    def smooth(td):
        return td.set("action", (td.get("action", 0) + td["observation"][..., :1].tanh()) / 2)

    assert_rollouts_agree(lambda: (make(), smooth), **mode)


@every_env
def test_going_on_from_a_step(make):
    def run(roll):
        env, policy = seeded(make)
        start = env.step_mdp(roll(env, 3, policy, break_when_any_done=False)[..., -1])
        return roll(env, 5, policy, auto_reset=False, tensordict=start, break_when_any_done=False)

    assert_same(run(EnvBase.rollout), run(rlnb.rollout))


def test_the_given_tensordict_is_left_alone():
    env = Walk()
    start = env.reset().lock_()
    before = start.clone()
    rlnb.rollout(env, 3, auto_reset=False, tensordict=start)
    assert_same(before, start)


def test_other_entries_of_the_given_tensordict_are_carried():
    def run(roll):
        return roll(seeded(Walk)[0], 4, tensordict=TensorDict(goal=torch.ones(2)))

    assert_same(run(EnvBase.rollout), run(rlnb.rollout))


def test_set_state():
    env = PendulumEnv()
    start = env.reset().set("th", torch.tensor(0.5))
    assert rlnb.rollout(env, 2, tensordict=start, set_state=True)["th"][0] == 0.5


@every_mode
@pytest.mark.parametrize("make", [pendulum, lambda: Walk([3, 5]).add_truncated_keys()])
def test_set_truncated(make, mode):
    data = assert_rollouts_agree(make, 2, set_truncated=True, **mode)
    assert data["next", "done"][..., -1, :].all()
    assert not data["next", "truncated"][..., 0, :].any()


@every_env
def test_out_is_written_in_place(make):
    expected = assert_rollouts_agree(make, 4, break_when_any_done=False).detach()
    out = expected.clone().zero_()
    tensor = out["action"]
    env, policy = seeded(make)
    assert rlnb.rollout(env, 4, policy, break_when_any_done=False, out=out) is out
    assert out["action"] is tensor
    assert_same(expected, out)


def test_steps_that_differ_cannot_be_contiguous():
    with pytest.raises(RuntimeError, match="return_contiguous=False"):
        rlnb.rollout(EnvWithDynamicSpec(), 3, return_contiguous=True)


def test_the_result_can_be_stored_on_another_device():
    data = rlnb.rollout(Walk(), 3, storing_device="meta")
    assert data.device.type == data["next", "observation"].device.type == "meta"
