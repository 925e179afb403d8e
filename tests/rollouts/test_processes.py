"""Envs that run in other processes."""

import multiprocessing
from functools import partial

import gymnasium
import pytest
import torch
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, GymWrapper, ParallelEnv

import rlnb
from tests.rollouts.support import FreshGymCount, assert_same, cartpole, dqn_policy
from tests.rollouts.test_cases import Shifted, masked

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    # A spawned worker would spend many seconds importing TorchRL.
    pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork"),
]

MEMBERS = [partial(cartpole, max_episode_steps=n, categorical_action_encoding=True) for n in (3, 5)]


@pytest.fixture(params=[True, False], ids=["shared buffers", "pipes"])
def env(request):
    env = ParallelEnv(2, MEMBERS, mp_start_method="fork", use_buffers=request.param)
    yield env
    env.close(raise_if_closed=False)


def from_seed(env, run):
    env.set_seed(0)
    torch.manual_seed(0)
    return run()


def test_a_parallel_env_gives_torchrls_data(env):
    policy = dqn_policy(MEMBERS[0]())
    assert "public" in rlnb.explain(env).facts["each step calls"]
    for mode in ({}, {"break_when_any_done": False}, {"break_when_all_done": True}):
        expected = from_seed(env, partial(env.rollout, 8, policy, **mode))
        assert_same(expected, from_seed(env, partial(rlnb.rollout, env, 8, policy, **mode)))

    options = {"frames_per_batch": 8, "total_frames": 24}
    actual = from_seed(env, lambda: list(rlnb.collect(env, policy, **options)))
    expected = from_seed(env, lambda: list(Collector(env, policy, **options)))
    for pair in zip(expected, actual, strict=True):
        assert_same(*pair)


def test_a_parallel_env_works_after_an_interrupt_with_a_reply_unread(env, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    expected = from_seed(env, partial(rlnb.rollout, env, 3))
    start = env.reset()
    with monkeypatch.context() as patch:
        patch.setattr(ParallelEnv, "_wait_for_workers", interrupted)
        with pytest.raises(KeyboardInterrupt):
            rlnb.rollout(env, 3, auto_reset=False, tensordict=start)
    assert_same(expected, from_seed(env, partial(rlnb.rollout, env, 3)))


def test_a_parallel_env_works_after_a_worker_has_raised(env):
    with pytest.raises((RuntimeError, EOFError, ConnectionError)) as caught:
        rlnb.rollout(env, 3, actions=torch.tensor([[0, 1], [0, 7]]))
    assert "The env raised this at step 1." in caught.value.__notes__
    assert rlnb.rollout(env, 3).shape == (2, 3)


def test_a_vector_env_in_other_processes():
    makers = [partial(FreshGymCount, length) for length in (2, 3)]
    mode = gymnasium.vector.AutoresetMode.SAME_STEP
    env = GymWrapper(gymnasium.vector.AsyncVectorEnv(makers, context="fork", autoreset_mode=mode))
    try:
        expected = from_seed(env, partial(env.rollout, 7, break_when_any_done=False))
        actual = from_seed(env, partial(rlnb.rollout, env, 7, break_when_any_done=False))
    finally:
        env.close()
    assert_same(expected, actual)


def test_a_mask_in_a_worker_governs_random_actions():
    env = ParallelEnv(2, [partial(masked, 3), partial(masked, 5)], mp_start_method="fork")
    collector = rlnb.Collector(env, frames_per_batch=24)
    for data in (
        rlnb.rollout(env, 12, break_when_any_done=False),
        collector.reset() or collector.next(),
    ):
        assert data["action_mask"].gather(-1, data["action"].unsqueeze(-1)).all()
    collector.shutdown()


def test_a_space_in_a_worker_that_does_not_start_at_0_is_refused():
    env = ParallelEnv(2, lambda: GymWrapper(Shifted()), mp_start_method="fork")
    with pytest.raises(ValueError, match="TransformAction"):
        rlnb.rollout(env, 2)
    env.close()


def test_gym_env_with_num_envs_gives_whole_episodes_and_no_false_step(monkeypatch):
    forked = partial(gymnasium.vector.AsyncVectorEnv, context="fork")
    monkeypatch.setattr(GymEnv, "_async_env", staticmethod(forked))
    mode = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    same_step = GymWrapper(gymnasium.make_vec("CartPole-v1", 2, "sync", vector_kwargs=mode))
    late = GymEnv("CartPole-v1", num_envs=2)
    expected = from_seed(same_step, partial(same_step.rollout, 60, break_when_any_done=False))
    actual = from_seed(late, partial(rlnb.rollout, late, 60, break_when_any_done=False))
    assert expected["next", "done"].any()
    assert_same(expected, actual)
    late.base_env.run_type_checks = True
    with pytest.raises(ValueError, match="SAME_STEP"):
        rlnb.rollout(late, 2)
    late.close()
