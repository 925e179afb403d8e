import random

import gymnasium
import numpy as np
import pytest
import torch
from torchrl.envs import GymEnv, GymWrapper, ParallelEnv, PendulumEnv, SerialEnv, StepCounter

from rlnb.seeding import RandomState, seed_everything, seed_if_unseeded, seeded, side_stream


def draws():
    return torch.rand(()).item(), np.random.random(), random.random()


def cartpole():
    return GymEnv("CartPole-v1")


def seeded_cartpole():
    env = cartpole()
    env.set_seed(7)
    return env


def used_cartpole():
    env = cartpole().append_transform(StepCounter())
    env.rollout(3)
    return env


def vector(kind):
    makers = [lambda: gymnasium.make("CartPole-v1")] * 4
    return GymWrapper(kind(makers, autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP))


ENVS = {
    "plain": cartpole,
    "reset before": used_cartpole,
    "sync": lambda: vector(gymnasium.vector.SyncVectorEnv),
    "async": lambda: vector(gymnasium.vector.AsyncVectorEnv),
    "serial": lambda: SerialEnv(3, used_cartpole).append_transform(StepCounter(step_count_key="n")),
    "parallel": lambda: ParallelEnv(2, cartpole, mp_start_method="fork"),
}


def first_observations(make, seed, key="observation"):
    seed_everything(seed)
    env = make()
    seed_if_unseeded(env)
    rows = env.reset()[key].reshape(env.batch_size.numel(), -1)
    env.close()
    return [tuple(row) for row in rows.tolist()]


@pytest.mark.parametrize("name", ENVS)
def test_a_seed_fixes_an_unseeded_env_and_neighbours_share_no_stream(name):
    zero, again, one = (first_observations(ENVS[name], seed) for seed in (0, 0, 1))
    assert zero == again
    assert len({*zero, *one}) == 2 * len(zero)


def test_a_seed_reaches_the_generators_of_a_spawned_worker():
    def make():
        return ParallelEnv(1, PendulumEnv, mp_start_method="spawn")

    assert first_observations(make, 0, "th") == first_observations(make, 0, "th")


@pytest.mark.parametrize(
    "make", [seeded_cartpole, lambda: ParallelEnv(2, seeded_cartpole, mp_start_method="fork")]
)
def test_a_seeded_env_keeps_its_stream_and_costs_no_draw(make):
    observations = first_observations(make, 0)
    assert random.random() == random.Random(0).random()
    assert observations[0] == tuple(seeded_cartpole().reset()["observation"].tolist())


def test_two_envs_get_two_streams_and_torch_and_numpy_are_left_alone():
    envs = [cartpole() for _ in range(3)]
    seed_everything(0)
    with side_stream():
        seed_if_unseeded(envs[0])
    seed_if_unseeded(envs[1])
    seed_if_unseeded(envs[2])
    after = draws()
    with seeded(0):
        assert after[:2] == draws()[:2]
    assert len({env.reset()["observation"][0].item() for env in envs}) == 3


def test_a_state_that_is_swapped_in_advances_by_itself():
    with seeded(1):
        member = RandomState()
        expected = [draws(), draws()]
    outer = RandomState()
    for row in expected:
        with member.swapped_in():
            assert draws() == row
    after = draws()
    outer.restore()
    assert draws() == after


def test_a_side_stream_neither_uses_nor_repeats_the_main_one():
    seed_everything(0)
    with side_stream():
        side = draws()
    main = draws()
    seed_everything(0)
    with side_stream():
        assert draws() == side
    assert draws() == main
    assert not set(side) & set(main)
