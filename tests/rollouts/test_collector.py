"""`rlnb.Collector` has the options and methods of TorchRL's, and they give the same."""

import copy
import inspect
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from torchrl import collectors
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.data.postprocs import MultiStep
from torchrl.envs import ExplorationType, SerialEnv, StepCounter, TransformedEnv, VecNormV2
from torchrl.modules import MLP, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate
from torchrl.trainers.algorithms import SACTrainer

import rlnb
from rlnb.benchmarks.envs import Drift
from tests.rollouts.support import (
    Count,
    Walk,
    assert_same,
    mlp_policy,
    pendulum,
    sac_policy,
    seeded,
    with_policy,
)
from tests.rollouts.test_errors import Tampered, failing_once
from tests.rollouts.test_scale import PeakBytes

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("records_early")]

KINDS = (collectors.Collector, rlnb.Collector)
single = with_policy(pendulum, partial(sac_policy, return_log_prob=True))
serial = with_policy(partial(SerialEnv, 2, pendulum), sac_policy)


def assert_both_give_the_same(use, make=single, **options):
    results = []
    for kind in KINDS:
        given = {key: value() if key == "postproc" else value for key, value in options.items()}
        collector = kind(*seeded(make), **{"frames_per_batch": 8, "total_frames": 32, **given})
        results.append((use(collector), torch.get_rng_state()))
    (expected, state), (actual, our_state) = results
    for pair in zip(expected, actual, strict=True):
        assert_same(*pair)
    assert torch.equal(state, our_state)
    return collector


def test_it_is_torchrls_class_with_one_more_argument():
    assert issubclass(rlnb.Collector, collectors.Collector)
    theirs, ours = (dict(inspect.signature(kind).parameters) for kind in KINDS)
    assert ours.pop("capture").default is None
    assert ours == theirs


OPTIONS = {
    "device": {"device": "cpu"},
    "storing device": {"storing_device": "cpu", "policy_device": "cpu"},
    "random frames": {"init_random_frames": 16},
    "longest episode": {"max_frames_per_traj": 4},
    "reset for each batch": {"reset_at_each_iter": True},
    "postproc": {"postproc": partial(MultiStep, gamma=0.9, n_steps=2)},
    "split": {"split_trajs": True},
    "no ids": {"track_traj_ids": False},
    "deterministic": {"exploration_type": ExplorationType.DETERMINISTIC},
    "truncated": {"set_truncated": True},
    "no buffers": {"use_buffers": False},
    "compact": {"compact_obs": True},
    "compact, no buffers": {"compact_obs": True, "use_buffers": False},
    "whole episodes": {"trajs_per_batch": 2},
    "same batch": {"return_same_td": True},
    "trusted": {"trust_policy": True},
}


@pytest.mark.parametrize("make", [single, serial], ids=["single", "serial"])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options(options, make):
    ours = assert_both_give_the_same(lambda c: [batch.clone() for batch in c], make, **options)
    explanation = rlnb.explain(ours)
    assert explanation.fast, explanation
    assert explanation.facts["steps replayed whole"] > 0


@pytest.mark.parametrize("extends", [True, False])
def test_a_replay_buffer_is_filled(extends):
    stored = []
    for kind in KINDS:
        buffer = ReplayBuffer(storage=LazyTensorStorage(32))
        options = {"replay_buffer": buffer, "extend_buffer": extends, "total_frames": 24}
        collector = kind(*seeded(single), frames_per_batch=8, **options)
        assert set(collector) == {None}
        stored.append(buffer[:])
    assert_same(*stored)
    reasons = [reason.where for reason in rlnb.explain(collector).reasons]
    assert reasons == ([] if extends else ["extend_buffer=False"])


def test_an_option_that_torchrl_runs_is_named():
    options = {"compile_policy": {"backend": "eager"}}
    ours = assert_both_give_the_same(list, with_policy(pendulum, mlp_policy), **options)
    assert [reason.where for reason in rlnb.explain(ours).reasons] == ["compile_policy"]


def test_an_option_that_is_set_later():
    class Never:
        def collection_stopped(self):
            return False

    def use(collector):
        batches = [collector.next()]
        for interruptor in (Never(), None):
            collector.interruptor = interruptor
            batches.append(collector.next())
        return batches

    assert_both_give_the_same(use)


@pytest.mark.parametrize("make", [single, serial], ids=["single", "serial"])
def test_methods(make):
    def use(collector):
        collector.set_seed(5)
        batches = [collector.next()]
        collector.reset()
        batches.append(collector.next())
        collector.update_policy_weights_(TensorDict.from_module(collector.policy).data * 0.5)
        if collector.env.batch_size:
            collector.reset(index=1)
        batches += [collector.next(), collector.fake_tensordict().zero_()]
        assert len(collector) == 4
        collector.shutdown()
        assert rlnb.explain(collector).fast == isinstance(collector, rlnb.Collector)
        return batches

    assert_both_give_the_same(use, make)


def test_hooks_and_an_env_that_is_made_by_a_function():
    calls = []
    hooks = {"pre_collect_hook": lambda: calls.append(0), "post_collect_hook": calls.append}
    collector = rlnb.Collector(
        [pendulum], create_env_kwargs={"g": 1.0}, frames_per_batch=2, total_frames=2, **hooks
    )
    (batch,) = collector
    assert calls[0] == 0
    assert calls[1] is batch
    assert collector.env.is_closed


@pytest.mark.parametrize("order", [KINDS, KINDS[::-1]], ids=["into rlnb", "into torchrl"])
def test_state_dicts_load_both_ways(order):
    def make():
        return TransformedEnv(pendulum(), VecNormV2(["observation"])), mlp_policy(None)

    source = order[0](*seeded(make), frames_per_batch=8, total_frames=32)
    next(iter(source))
    state, rests = copy.deepcopy(source.state_dict()), []
    for kind in order:
        collector = kind(*seeded(make), frames_per_batch=8, total_frames=32)
        collector.load_state_dict(copy.deepcopy(state))
        rests.append(list(collector))
    assert len(rests[0]) == 3
    for pair in zip(*rests, strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("take", [lambda c: c.next(), lambda c: next(iter(c))])
def test_after_an_error_it_goes_on_with_new_episodes(error, take):
    env = TransformedEnv(Tampered(failing_once(error, at=3)), StepCounter())
    collector = rlnb.Collector(env, frames_per_batch=2, total_frames=4)
    take(collector)
    with pytest.raises(error):
        take(collector)
    assert torch.is_grad_enabled()
    batch = take(collector)
    assert batch["step_count"].flatten().tolist() == [0, 1]
    assert batch["collector", "traj_ids"].tolist() == [1, 1]
    assert list(collector) == []


def test_an_env_that_updates_in_place_is_recorded_as_it_was():
    batch = rlnb.Collector(Count("state"), frames_per_batch=4).next()
    assert batch["next", "observation"].flatten().tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"capture": "yes"}, TypeError, "capture must be"),
        ({"sync": True}, ValueError, "num_collectors"),
        ({"backend": "direct", "num_collectors": 2}, ValueError, "need a backend"),
        ({"colour": 1}, TypeError, "colour"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        rlnb.Collector(Walk(), frames_per_batch=2, **options)


@pytest.mark.parametrize("capture", [True, False])
def test_its_peak_memory_is_under_torchrls(capture):
    peaks = []
    for kind in (collectors.Collector, partial(rlnb.Collector, capture=capture)):
        with PeakBytes() as memory:
            for _ in kind(Drift(2, 4096), frames_per_batch=40, total_frames=120):
                pass
        peaks.append(memory.peak)
    assert peaks[1] < peaks[0]


def test_it_trains_in_torchrls_trainer():
    def train(kind):
        env, actor = seeded(single)
        critic = ValueOperator(MLP(4, 1, num_cells=[8]), ["observation", "action"])
        loss = SACLoss(actor, critic, action_spec=env.action_spec)
        trainer = SACTrainer(
            collector=kind(env, actor, frames_per_batch=8, total_frames=32),
            total_frames=32,
            frame_skip=1,
            optim_steps_per_batch=1,
            loss_module=loss,
            optimizer=torch.optim.SGD(loss.parameters(), lr=0.01),
            replay_buffer=ReplayBuffer(storage=LazyTensorStorage(32), batch_size=4),
            target_net_updater=SoftUpdate(loss, tau=0.1),
            progress_bar=False,
            enable_logging=False,
        )
        trainer.train()
        return TensorDict.from_module(actor).data

    assert_same(*map(train, KINDS))


def test_workers_replay_their_steps_with_the_latest_weights():
    policy = mlp_policy(None)
    options = {"num_collectors": 2, "sync": True, "cat_results": "stack"}
    collector = rlnb.Collector(
        make_pendulum, policy, frames_per_batch=16, total_frames=48, **options
    )
    try:
        assert isinstance(collector, collectors.MultiSyncCollector)
        assert rlnb.explain(collector).fast
        for batch in collector:
            assert batch.shape == (2, 8)
            torch.testing.assert_close(batch["action"], policy.module(batch["observation"]))
            TensorDict.from_module(policy).data.mul_(0.5)
            collector.update_policy_weights_()
            reports = collector.map_fn("_explanation")
        assert [report.facts["steps replayed whole"] for report in reports] == [20, 20]
    finally:
        collector.shutdown()


def make_pendulum():
    """Called in each worker, where it also has the few steps of a test recorded."""
    rlnb.rollouts.recorded.replayer.PAYBACK = 0
    return pendulum()


def test_it_collects_in_a_thread():
    buffer = ReplayBuffer(storage=LazyTensorStorage(64))
    options = {"frames_per_batch": 8, "total_frames": 32, "replay_buffer": buffer}
    collector = rlnb.Collector(*seeded(single), **options)
    collector.start()
    collector._thread.join(60)
    collector.async_shutdown()
    assert len(buffer) == 32
