"""Loops that already use rlnb: replays keep their phases, and general paths give their reasons."""

import gc
import time
import weakref

import pytest
import torch
from torchrl import objectives
from torchrl.envs import GymEnv, ObservationNorm

import rlnb
from tests.lab.profiler.loop import DELAY
from tests.lab.profiler.test_advice import profile_of
from tests.losses.builders import build, make_batch, total
from tests.rollouts.support import sac_policy


def reasons_in(profile):
    return [reason for path in profile.general_paths for reason in path.explanation.reasons]


def make_update(loss, after=lambda: None):
    optimizer, batch = torch.optim.Adam(loss.parameters()), make_batch("SACLoss", (64,))

    @rlnb.capture
    def update():
        total(loss(batch.clone())).backward()
        optimizer.step()
        optimizer.zero_grad()
        after()

    return update


def test_a_function_is_recorded_under_the_profiler_and_its_replays_have_phases(method):
    update = make_update(build(objectives, "SACLoss"))
    with rlnb.profile(interval=0.0005):
        for _ in range(4):
            update()
    before = update.counts.copy()
    p = profile_of(update, samples=400)
    calls = update.counts - before
    assert calls["replayed"] > 10 * calls["recorded"] and not calls["eager"]  # a few are audits
    for phase in ("loss layers", "loss overhead", "backward", "optimizer"):
        assert p.seconds[phase] > 0, p
    assert list(p.advice) == ["fused"] and p.general_paths == []


@pytest.mark.filterwarnings("ignore::rlnb.recording.CaptureWarning")
def test_a_captured_function_that_runs_as_it_is():
    calls = []
    update = make_update(build(objectives, "SACLoss"), after=lambda: calls.append(1))
    for _ in range(12):
        update()
    p = profile_of(update)
    assert reasons_in(p) == list(rlnb.explain(update).reasons) != []
    assert "`calls`" in repr(p) and "capture" not in p.advice and "non_functional" in p.advice


def test_a_loss_on_its_general_path():
    loss, batch = build(rlnb, "SACLoss"), make_batch("SACLoss")
    loss.set_vmap_randomness("same")
    p = profile_of(lambda: loss(batch))
    assert reasons_in(p) == list(rlnb.explain(loss, batch).reasons) != []
    assert p.advice == {} and p.general_paths[0].share > 0


class OwnStep(GymEnv):
    def step(self, data):
        time.sleep(DELAY / 50)
        return super().step(data)


@pytest.mark.parametrize("how", ["rollout", "Collector", "collect"])
def test_an_env_on_its_general_path(how):
    env = OwnStep("Pendulum-v1")
    batches = None if how == "rollout" else iter(getattr(rlnb, how)(env, frames_per_batch=4))
    p = profile_of(lambda: next(batches) if batches else rlnb.rollout(env, 4))
    assert set(reasons_in(p)) >= set(rlnb.explain(env).reasons) != set()
    assert p.advice == {}


def test_a_replayed_policy_and_transform_keep_their_phases():
    env = GymEnv("Pendulum-v1").append_transform(ObservationNorm(0.0, 2.0, ["observation"]))
    collector = rlnb.Collector(env, sac_policy(env), frames_per_batch=50)
    batches = iter(collector)
    next(batches)
    p = profile_of(lambda: next(batches), samples=300)
    assert all(p.seconds[phase] > 0 for phase in ("env", "wrapper", "policy", "collection")), p
    assert p.advice == {} and p.general_paths == [] and rlnb.explain(collector).fast


def test_a_finished_profile_holds_none_of_the_loops_objects():
    loss, batch = build(rlnb, "SACLoss"), make_batch("SACLoss")
    p, kept = profile_of(lambda: loss(batch)), weakref.ref(loss)
    loss = None
    gc.collect()
    assert kept() is None and p.samples
