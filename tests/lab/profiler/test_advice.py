import math
import time

import pytest
import torch
from torchrl.envs import step_mdp

import rlnb
from rlnb.lab.profiler import Advice, amdahl
from rlnb.lab.profiler._advice import advise
from rlnb.lab.profiler._edits import Sources
from rlnb.lab.profiler._phases import Call, Sample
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
    _, loss, _ = make_loop(Plant())
    rollout, update = ("a.py", 1), ("a.py", 2)
    advice = advise(
        {
            Sample("env", False, "rollout", rollout, 1): 0.1,
            Sample("wrapper", False, "rollout", rollout, 1): 0.2,
            Sample("policy", True, "rollout", rollout, 1): 0.05,
            Sample("loss overhead", False, "non_functional", update, 2): 0.2,
            Sample("loss layers", True, "non_functional", update, 2): 0.1,
            Sample("backward"): 0.2,
            Sample("optimizer"): 0.15,
        },
        {1: Call(None, {}), 2: Call(loss, {})},
        Sources({}),
    )
    assert list(advice) == ["capture", "non_functional", "rollout"]
    assert advice["capture"].ceiling == advice["non_functional"].ceiling == pytest.approx(2)
    assert advice["non_functional"].overhead == pytest.approx(0.2)
    assert advice["rollout"].share == pytest.approx(0.25)
    assert advice["rollout"].overhead == pytest.approx(0.2)
    assert advice["rollout"].line == 1 and advice["rollout"].edits == ()
    assert all(1 < entry.expected < entry.ceiling for entry in advice.values())


def test_little_is_expected_where_the_time_is_arithmetic():
    small, large = (Advice("capture", 0.9, overhead, "", 0, "", "") for overhead in (0.5, 0.03))
    assert small.ceiling == large.ceiling == pytest.approx(10)
    assert small.expected > 2 and large.expected < 1.1


def planted_profile(phase):
    plant = Plant()
    loop, _, _ = make_loop(plant)
    with rlnb.profile() as p:
        plant.phase, plant.profile = phase, p
        loop()
    return p


def test_advice_points_at_the_line_that_builds_the_object():
    p = planted_profile("wrapper")
    advice = p.advice["collect"]
    assert advice.source.startswith("collector = Collector(env, policy, frames_per_batch=2,")
    assert advice.change == advice.source.replace("= Collector", "= rlnb.Collector")
    assert advice.file.endswith("loop.py") and advice.share * p.total >= DELAY
    assert advice.source in repr(p) and "import rlnb (on a line above)" in repr(p)


def test_a_users_subclass_is_never_replaced():
    assert "SoftUpdate" not in planted_profile("target update").advice
    assert "ReplayBuffer" not in planted_profile("replay buffer").advice
    advice = planted_profile("loss layers").advice["non_functional"]
    assert advice.source == 'loss(buffer.sample())["loss"].backward()'
    assert "rlnb.non_functional(loss)" in advice.change and advice.edits == ()


def profile_of(call, samples=50):
    with rlnb.profile(interval=0.001) as p:
        while p.samples < samples:
            call()
    return p


@pytest.mark.parametrize(
    ("technique", "source", "change"),
    [
        ("rollout", "env.rollout(2)", "rlnb.rollout(env, 2)"),
        ("step_mdp", "step_mdp(data)", "rlnb.step_mdp(data)"),
        ("sampler", "env.action_spec.rand()", "rlnb.rand(env.action_spec)"),
        ("vmap", "torch.vmap(torch.sin)(x)", "rlnb.vmap(torch.sin)(x)"),
    ],
)
def test_stock_calls_made_by_hand_each_get_their_technique(technique, source, change):
    _, _, env = make_loop(Plant())
    data, x = env.rand_step(env.reset()), torch.zeros(2)
    calls = {
        "rollout": lambda: env.rollout(2),
        "step_mdp": lambda: step_mdp(data),
        "sampler": lambda: env.action_spec.rand(),
        "vmap": lambda: torch.vmap(torch.sin)(x),
    }
    advice = profile_of(calls[technique]).advice
    assert list(advice) == [technique]
    assert source in advice[technique].source
    assert advice[technique].change == advice[technique].source.replace(source, change)


def test_no_advice_where_no_technique_applies():
    with rlnb.profile() as p:
        time.sleep(0.02)
    assert p.advice == {} and p.general_paths == []
