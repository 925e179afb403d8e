"""Experiments in other processes. Each worker imports torch, so each test checks several things."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial

import joblib
import numpy as np
import psutil
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage
from torchrl.envs import GymEnv, ParallelEnv

import rlnb

run = partial(rlnb.experiment, progress=False)


def first_observations(env):
    collector = rlnb.Collector(env, None, frames_per_batch=4, total_frames=4)
    first = next(iter(collector))["observation"][..., 0, 0].reshape(-1).tolist()
    collector.shutdown()
    return first


def draws(seed):
    buffer = rlnb.TensorDictPrioritizedReplayBuffer(
        alpha=1, beta=1, storage=LazyTensorStorage(1000), batch_size=8
    )
    buffer.extend(TensorDict(x=torch.arange(1000.0), batch_size=[1000]))
    envs = {
        "env": GymEnv("CartPole-v1"),
        "vector": GymEnv("CartPole-v1", num_envs=4),
        "parallel": ParallelEnv(2, partial(GymEnv, "CartPole-v1"), mp_start_method="fork"),
    }
    return {
        "torch": torch.rand(1_000_000).sum(),  # a sum this long rounds by the number of threads
        "numpy": np.random.random(),
        "random": random.random(),
        "priorities": buffer.sample()["x"].sum(),
        "evaluation": rlnb.evaluate(GymEnv("Pendulum-v1"), None, 1, max_steps=3),
        **{f"{k} {i}": x for k, env in envs.items() for i, x in enumerate(first_observations(env))},
        "threads": torch.get_num_threads(),
    }


def test_a_seed_fixes_everything_with_any_number_of_workers(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    before = torch.get_num_threads(), torch.get_rng_state().tolist(), random.getstate()
    table = run(draws, seeds=2, workers=2).table
    assert (torch.get_num_threads(), torch.get_rng_state().tolist(), random.getstate()) == before
    assert table.equals(run(draws, seeds=2, workers=1).table)
    assert table["threads"].tolist() == [1, 1]
    values = table.drop(columns=["seed", "threads"]).to_numpy()
    assert len(np.unique(values)) == values.size == 2 * 12


CELL = """
import torch
from random import choice
from numpy.random import rand
SCALE = 3
class Net(torch.nn.Linear):
    def forward(self, x): return SCALE * super().forward(x)
def train(seed):
    net = Net(64, 64)
    net(torch.rand(64, 64)).sum().backward()
    return {"gradient": net.weight.grad.norm(), "choice": choice(range(999)), "rand": rand()}
"""


def test_a_function_from_a_cell_after_a_backward_pass():
    scope = {"__name__": "__main__"}
    exec(CELL, scope)
    scope["train"](0)
    assert run(scope["train"], 2).table.equals(run(scope["train"], 2, workers=1).table)


def fragile(seed, place):
    with open(f"{place}/calls", "a") as calls:
        calls.write(str(seed))
    if seed == 3 and os.path.exists(f"{place}/broken"):
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.3)  # so that another run is under way when that one dies
    return {"a": torch.rand(())}


def test_a_worker_that_dies_costs_only_its_run(tmp_path):
    study = partial(run, fragile, 6, {"place": [str(tmp_path)]})
    (tmp_path / "broken").touch()
    with pytest.warns(UserWarning, match="died"):
        results = study(tmp_path / "study", workers=2)
    assert [failure.seed for failure in results.failures] == [3]
    assert sorted((tmp_path / "calls").read_text()) == list("012345")
    (tmp_path / "broken").unlink()
    table = study(tmp_path / "study", workers=1).table
    assert (tmp_path / "calls").read_text()[6:] == "3"
    assert table.equals(study(workers=1).table)


def test_workers_run_the_code_that_the_caller_imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = "SIZE = 1\ndef train(seed): return {'a': SIZE + 10}"
    (tmp_path / "edited_study.py").write_text(source)
    import edited_study

    (tmp_path / "edited_study.py").write_text(source.replace("10", "200"))
    edited_study.SIZE = 2
    assert run(edited_study.train, 1).table["a"].tolist() == [12]
    (tmp_path / "edited_study.py").unlink()  # as on a machine that lacks the file
    assert run(edited_study.train, 1).table["a"].tolist() == [12]


def test_what_cannot_be_sent_is_refused_with_a_cure():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="workers=1"):
        run(lambda seed: {"a": lock.locked()})


def test_a_dask_cluster_with_threads_and_a_dying_run(tmp_path):
    distributed = pytest.importorskip("distributed")
    study = partial(run, fragile, 4, {"place": [str(tmp_path)]})
    expected = study(workers=1).table
    (tmp_path / "broken").touch()
    options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": None}
    with distributed.Client(host="127.0.0.1", **options), joblib.parallel_config("dask"):
        with pytest.warns(UserWarning, match="died"):
            results = study(tmp_path / "study")
        assert not [
            child for child in psutil.Process().children() if "Loky" in " ".join(child.cmdline())
        ]
    assert results.table.equals(expected[:3])
    assert rlnb.Results.load(tmp_path / "study").table.equals(expected[:3])


SCRIPT = """
import os, signal, sys, time
import rlnb

def train(seed):
    if seed and os.path.exists("slow"):
        open(f"pid-{os.getpid()}", "w").close()
        time.sleep(600)
    return {"a": seed}

def die_before_the_second_run_is_in_place(draft, path, replace=os.replace):
    if str(path).endswith("-1.json"):
        os.truncate(draft, 10)
        os.kill(os.getpid(), signal.SIGKILL)
    replace(draft, path)

if "kill" in sys.argv:
    os.replace = die_before_the_second_run_is_in_place
signal.signal(signal.SIGINT, signal.default_int_handler)
rlnb.experiment(train, seeds=3, folder="study", workers=int(sys.argv[1]))
"""


def wait_for(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_workers_end_with_the_caller_and_finished_runs_stay(number, tmp_path):
    (tmp_path / "slow").touch()
    command = [sys.executable, "-c", SCRIPT, "2"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as script:
        try:
            wait_for(lambda: len([*tmp_path.glob("pid-*"), *tmp_path.glob("study/runs/*n")]) == 3)
            script.send_signal(number)
            _, messages = script.communicate(timeout=200)
        finally:
            script.kill()
    wait_for(lambda: not any(is_running(int(path.name[4:])) for path in tmp_path.glob("pid-*")))
    assert ("1 of 3 runs are kept" in messages) == (number == signal.SIGINT)
    assert rlnb.Results.load(tmp_path / "study").table["a"].tolist() == [0]


def test_a_kill_during_a_write_costs_that_run_alone(tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT, "1", "kill"], cwd=tmp_path)
    (first,) = rlnb.Results.load(tmp_path / "study").runs
    subprocess.run([sys.executable, "-c", SCRIPT, "1"], cwd=tmp_path, check=True)
    results = rlnb.Results.load(tmp_path / "study")
    assert results.table["a"].tolist() == [0, 1, 2]
    assert results.runs[0] == first
