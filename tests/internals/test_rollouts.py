"""Pins each private name that the stepping engine relies on."""

from functools import partial

import gymnasium
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl import envs
from torchrl.data import tensor_specs
from torchrl.envs import Compose, EnvBase, GymWrapper, ParallelEnv, Transform, TransformedEnv
from torchrl.testing.mocking_classes import EnvWithDynamicSpec

from rlnb._internals import rollouts as private
from tests.rollouts.support import Count, Team, Walk, pendulum


@pytest.mark.parametrize(
    ("base", "names"),
    [
        (EnvBase, private.STEP_METHODS + private.MDP_METHODS + private.RESET_METHODS),
        (EnvBase, private.RULE_METHODS),
        (GymWrapper, private.GYM_METHODS),
        (Transform, private.TRANSFORM_METHODS),
        (ParallelEnv, ["_terminate_and_join_workers", "_cleanup_failed_worker_startup"]),
    ],
)
def test_the_methods_exist(base, names):
    assert all(callable(getattr(base, name)) for name in names)


def test_overridden():
    env = Walk()
    assert private.overridden(env, EnvBase, ["step", "_step"]) == "_step"
    assert private.overridden(env, EnvBase, ["step"]) is None
    env.step = print
    assert private.overridden(env, EnvBase, ["step"]) == "step"


def test_an_envs_own_methods():
    env = Count("fresh")
    env.reward_spec = tensor_specs.Unbounded((1,))
    data = private.own_reset(env, TensorDict()).set("action", torch.ones(1))
    assert "done" not in data
    private.complete_flags(env, data)
    assert not data["done"]
    outcome = private.own_step(env, data).set("reward", torch.tensor(1.0))
    assert private.complete_outcome(env, outcome)["reward"].shape == (1,)
    following = private.own_step_mdp(env)(data.set("next", outcome))
    assert set(following.keys()) == {"observation", "action", "done", "terminated"}


def test_facts_about_an_env():
    assert private.allows_done_after_reset(Walk(allow_done_after_reset=True))
    assert private.has_dynamic_specs(EnvWithDynamicSpec())
    env = Walk()
    facts = (private.allows_done_after_reset, private.has_dynamic_specs, private.has_static_groups)
    assert not any(fact(env) for fact in (*facts, private.resets_itself))
    env.compile(backend="eager")
    assert private.resets_itself(env)


def test_post_step_hook():
    class Hooked(Transform):
        def _post_step_mdp_hooks(self, stepped, following):
            return following, stepped

    assert private.post_step_hook(TransformedEnv(Walk(), envs.StepCounter())) is None
    assert private.post_step_hook(TransformedEnv(Walk(), Hooked()))(1, 2) == (2, 1)


def test_which_flags_count():
    env = Team()
    data = env.reset().set(("agents", "done"), torch.tensor([[True], [False]]))
    assert not private.is_finished(env, data)
    assert private.finished_members(env, data) is None
    assert private.ended_members(data, env.done_keys)
    assert private.finished_members(env, data.set("done", torch.tensor([True]))).tolist() == [True]


def test_gymnasium(monkeypatch):
    inner = gymnasium.make("Pendulum-v1")
    assert private.gym_env_of(GymWrapper(inner)) is inner
    assert private.takes_arrays(pendulum())
    assert not private.takes_arrays(GymWrapper(inner, convert_actions_to_numpy=False))
    monkeypatch.setenv("CHECK_SPEC_ENCODE", "1")
    assert private.encoding_is_checked()


def test_transforms():
    scale = envs.ObservationNorm(0.0, 2.0, ["observation"], None, ["action"])
    counter = envs.StepCounter()
    assert private.transforms_of(Walk()) == ()
    assert private.transforms_of(TransformedEnv(Walk(), Compose(scale, counter))) == (
        scale,
        counter,
    )
    data = TensorDict(observation=torch.ones(1), action=torch.ones(1))
    assert private.transform_step(scale, None, data)["observation"] == 2
    assert private.invert(scale, data)["action"] == 0.5


def test_as_tensordict_policy():
    wrap = partial(private.as_tensordict_policy, nn.Linear(3, 1), Walk())
    assert wrap(by_position=True).in_keys == ["observation"]
    with pytest.raises(TypeError):
        wrap(by_position=False)
