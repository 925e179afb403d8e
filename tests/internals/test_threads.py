from functools import partial

import pytest
import torch
import torchrl
from torchrl.envs import GymEnv, SerialEnv

import rlnb


@pytest.fixture(autouse=True)
def _as_on_eight_cores(monkeypatch):
    monkeypatch.setattr(torchrl, "_THREAD_POOL_INIT", 8)
    yield
    torch.set_num_threads(1)


def threads_after_closing_an_env():
    env = SerialEnv(2, partial(GymEnv, "Pendulum-v1"))
    env.reset()
    env.close()
    return torch.get_num_threads()


def test_closing_a_batched_env_adds_threads():
    assert threads_after_closing_an_env() == 3


def test_a_lesson_stays_on_one_thread():
    rlnb.lab.start()
    assert threads_after_closing_an_env() == 1


@pytest.mark.parametrize("threads", [None, 2])
def test_a_comparison_keeps_its_threads_and_gives_the_limit_back(threads):
    seen = set()
    rlnb.compare({"a": lambda: seen.add(threads_after_closing_an_env())}, rounds=2, threads=threads)
    assert seen == {threads or 1}
    assert threads_after_closing_an_env() == 3
