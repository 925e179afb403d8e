import math
import time

import pytest
import torch
from torchrl.envs import step_mdp

import rlnb
from rlnb.lab.profiler import amdahl
from rlnb.lab.profiler._advice import advise
from rlnb.lab.profiler._phases import Sample
from tests.lab.profiler.loop import DELAY, Plant, make_loop


def test_amdahls_law():
    assert amdahl(0.5) == 2
    assert amdahl(0.75, 3) == 2
    assert amdahl(0.0, 10) == 1
    assert amdahl(0.5, 0.5) == pytest.approx(2 / 3)
    assert amdahl(1.0) == math.inf


@pytest.mark.parametrize(("share", "speedup"), [(30, 2), (-0.1, 2), (0.5, 0), (0.5, math.nan)])
def test_amdahl_refuses_what_is_no_share_or_no_ratio(share, speedup):
    with pytest.raises(ValueError, match=r"share is a fraction|speedup is a positive"):
        amdahl(share, speedup)


def test_ceilings_from_known_shares():
    collector, loss = ("a.py", 1), ("a.py", 2)
    advice = advise(
        {
            Sample("env", False, "collect", collector): 0.1,
            Sample("wrapper", False, "collect", collector): 0.2,
            Sample("policy", True, "collect", collector): 0.05,
            Sample("loss overhead", False, "non_functional", loss): 0.2,
            Sample("loss layers", True, "non_functional", loss): 0.1,
            Sample("backward"): 0.2,
            Sample("optimizer"): 0.15,
        }
    )
    assert list(advice) == ["non_functional", "collect"]
    assert advice["non_functional"].ceiling == pytest.approx(2)
    assert advice["non_functional"].overhead == pytest.approx(0.2)
    assert advice["collect"].share == pytest.approx(0.25)
    assert advice["collect"].overhead == pytest.approx(0.2)
    assert advice["collect"].line == 1


@pytest.mark.parametrize(
    ("phase", "technique", "source"),
    [
        ("wrapper", "collect", "buffer.extend(next(batches))"),
        ("loss layers", "non_functional", 'loss(buffer.sample())["loss"].backward()'),
        ("target update", "SoftUpdate", "updater.step()"),
    ],
)
def test_advice_points_at_the_line(phase, technique, source):
    plant = Plant()
    loop, _, _ = make_loop(plant)
    with rlnb.profile() as p:
        plant.phase, plant.profile = phase, p
        loop()
    advice = p.advice[technique]
    assert advice.source == source and advice.file.endswith("loop.py")
    assert advice.share * p.total >= DELAY
    assert f"rlnb.{technique}" in advice.change and source in repr(p)


def test_stock_calls_made_by_hand_each_get_their_technique():
    _, _, env = make_loop(Plant())
    data, spec = env.rand_step(env.reset()), env.action_spec
    calls = {
        "rollout": lambda: env.rollout(2),
        "step_mdp": lambda: step_mdp(data),
        "sampler": lambda: spec.rand(),
        "vmap": lambda: torch.vmap(torch.sin)(torch.zeros(2)),
    }
    for technique, call in calls.items():
        with rlnb.profile(interval=0.001) as p:
            while p.samples < 50:
                call()
        assert list(p.advice) == [technique]


def test_no_advice_where_no_technique_applies():
    with rlnb.profile() as p:
        time.sleep(0.02)
    assert p.advice == {}
