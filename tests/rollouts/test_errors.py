"""Bad input names its cause, and a failure leaves the env usable."""

from functools import partial

import gymnasium
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import InitTracker, TransformedEnv
from torchrl.modules import LSTMModule

import rlnb
from tests.rollouts.support import (
    Count,
    Walk,
    assert_rollouts_agree,
    assert_same,
    mlp_policy,
    pendulum,
    recurrent,
)

RUNS = {
    "rollout": lambda env, policy=None: rlnb.rollout(env, 9, policy, break_when_any_done=False),
    "collect": lambda env, policy=None: next(rlnb.collect(env, policy, frames_per_batch=9)),
}
every_run = pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
every_env = pytest.mark.parametrize("make", [pendulum, Walk], ids=["gymnasium", "torch"])


class Untouchable(Walk):
    def _reset(self, tensordict, **kwargs):
        pytest.fail("The env was reset before the arguments were checked.")


class Tampered(Walk):
    def __init__(self, edit):
        super().__init__()
        self.edit = edit

    def _step(self, tensordict):
        return self.edit(super()._step(tensordict))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"max_steps": 0}, ValueError, "max_steps must be at least 1"),
        ({"max_steps": 2.5}, TypeError, "whole number"),
        ({"policy": "actor"}, TypeError, "policy must be"),
        ({"callback": 1}, TypeError, "callback must be"),
        ({"tensordict": {}}, TypeError, "tensordict must be"),
        ({"out": {}}, TypeError, "out must be"),
        ({"auto_reset": False}, RuntimeError, "pass the first step's input"),
        ({"break_when_any_done": True, "break_when_all_done": True}, TypeError, "at most one"),
        ({"actions": [torch.ones(1)], "policy": print}, ValueError, "not both"),
        ({"actions": []}, ValueError, "len\\(actions\\)"),
        ({"set_truncated": True}, RuntimeError, "add_truncated_keys"),
    ],
)
def test_bad_arguments_of_rollout(options, error, words):
    with pytest.raises(error, match=words):
        rlnb.rollout(Untouchable(), **{"max_steps": 3, **options})


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"frames_per_batch": 0}, ValueError, "frames_per_batch must be at least 1"),
        ({"total_frames": -2}, ValueError, "total_frames"),
        ({"init_random_frames": "9"}, TypeError, "init_random_frames"),
        ({"exploration_type": "bold"}, ValueError, "bold"),
        ({"policy": 3}, TypeError, "policy must be"),
    ],
)
def test_bad_arguments_of_collect(options, error, words):
    with pytest.raises(error, match=words):
        rlnb.collect(Untouchable(), **{"frames_per_batch": 3, **options})


@pytest.mark.parametrize("run", RUNS.values())
@pytest.mark.parametrize("env", [gymnasium.make("Pendulum-v1"), Walk])
def test_not_an_env(run, env):
    with pytest.raises(TypeError, match="GymWrapper"):
        run(env)


def test_actions_that_run_out():
    with pytest.raises(ValueError, match="actions ran out"):
        rlnb.rollout(Walk(), 3, actions=iter([torch.ones(1)]))


def test_out_of_another_length_is_left_alone():
    out = rlnb.rollout(Walk(9), 7).zero_()
    with pytest.raises(RuntimeError, match="break_when_any_done=False"):
        rlnb.rollout(Walk(5), 7, out=out)
    assert not out["action"].any()


@every_run
@every_env
@pytest.mark.parametrize(
    ("policy", "error", "words"),
    [
        (TensorDictModule(nn.Linear(3, 1), "obs", "action"), KeyError, "reads \\['obs'\\].*gives"),
        (TensorDictModule(nn.Linear(3, 1), "observation", "a"), KeyError, "needs the action"),
        (lambda td: td["observation"][:1], TypeError, "The policy returned Tensor"),
    ],
)
def test_a_policy_that_does_not_fit(make, run, policy, error, words):
    with pytest.raises(error, match=words):
        run(make(), policy)


@every_run
@pytest.mark.parametrize(
    ("edit", "error", "words"),
    [
        (lambda td: td.exclude("reward"), KeyError, "did not return 'reward'"),
        (lambda td: td.set("reward", torch.ones(4)), ValueError, "'reward' with shape"),
        (lambda td: td.to_dict(), TypeError, "_step returned dict"),
    ],
)
def test_an_env_that_breaks_its_specs(run, edit, error, words):
    with pytest.raises(error, match=words):
        run(Tampered(edit))


def test_a_missing_action_is_not_hidden_by_random_frames():
    policy = TensorDictModule(nn.Linear(3, 1), "observation", "a")
    with pytest.raises(KeyError, match="needs the action"):
        rlnb.collect(Untouchable(), policy, frames_per_batch=1, init_random_frames=1)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda td: td.set("observation", td["observation"].double()), "as torch.float64"),
        (lambda td: td.set("observation", torch.ones(4)), "'observation' with shape"),
        (lambda td: td.exclude("observation"), "did not return 'observation'"),
    ],
)
def test_an_observation_that_misfits_its_spec_warns_and_runs_as_in_torchrl(edit, words):
    with pytest.warns(UserWarning, match=words):
        assert_rollouts_agree(partial(Tampered, edit), 1)


def test_an_action_that_misfits_its_spec_warns_and_runs_as_in_torchrl():
    def make():
        return pendulum(), TensorDictModule(nn.Linear(3, 2), "observation", "action")

    with pytest.warns(UserWarning, match="The policy wrote 'action' with shape \\(2,\\)"):
        assert_rollouts_agree(make)


@every_run
def test_an_episode_that_is_over_as_it_starts(run):
    class Stillborn(Walk):
        def _reset(self, tensordict, **kwargs):
            is_later = torch.tensor([tensordict is not None])
            return super()._reset(tensordict).set("done", is_later)

    with pytest.raises(RuntimeError, match="allow_done_after_reset"):
        run(Stillborn(2))
    assert run(Stillborn(2, allow_done_after_reset=True))["done"].any()


@every_run
def test_a_recurrent_policy_without_its_transforms(run):
    _, policy = recurrent(LSTMModule, Walk())
    with pytest.warns(UserWarning, match="get_primers_from_module"):
        run(TransformedEnv(Walk(), InitTracker()), policy)
    with pytest.warns(UserWarning, match="forgets"), pytest.raises(KeyError, match="InitTracker"):
        run(Walk(), policy)


def failing_once(error, at):
    calls = iter(range(10**6))

    def maybe_raise(value):
        if next(calls) == at:
            raise error
        return value

    return maybe_raise


@every_run
def test_an_error_of_the_env_keeps_its_type_and_gains_the_step(run):
    with pytest.raises(ZeroDivisionError, match="simulator") as caught:
        run(Tampered(failing_once(ZeroDivisionError("simulator"), at=2)))
    assert caught.value.__notes__ == ["The env raised this at step 2."]


def test_an_env_that_raises_stop_iteration_does_not_end_a_collection_quietly():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(rlnb.collect(Tampered(failing_once(StopIteration, 2)), frames_per_batch=9))


@every_env
def test_after_an_interrupt_the_env_works_as_before(make):
    def seeded_rollout():
        env.set_seed(0)
        torch.manual_seed(0)
        return rlnb.rollout(env, 4, policy)

    env, policy = make(), mlp_policy(None)
    expected = seeded_rollout()
    interrupt = failing_once(KeyboardInterrupt, at=2)
    with pytest.raises(KeyboardInterrupt):
        rlnb.rollout(env, 4, lambda td: interrupt(policy(td)))
    assert_same(expected, seeded_rollout())


def test_after_an_interrupt_a_collection_begins_a_new_episode():
    interrupt = failing_once(KeyboardInterrupt, at=4)  # one call finds the layout
    policy = partial(TensorDict.set, key="action", item=torch.zeros(1))
    batches = rlnb.collect(Count("state"), lambda td: interrupt(policy(td)), frames_per_batch=2)
    next(batches)
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    assert torch.is_grad_enabled()
    batch = next(batches)
    assert batch["observation"].flatten().tolist() == [0, 1]
    assert batch["collector", "traj_ids"].tolist() == [1, 1]
    assert batches.frames == 4
