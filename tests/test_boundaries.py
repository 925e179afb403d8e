"""Nothing joins two episodes: not n-step rows, slices or GAE, nor an interrupt or a load."""

import copy
import inspect
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import envs
from torchrl.data import LazyTensorStorage, MultiStep, Unbounded
from torchrl.envs import GymWrapper, MultiStepTransform, SerialEnv, StepCounter, TransformedEnv
from torchrl.modules import MLP, EGreedyModule, QValueActor

import rlnb
from tests.rollouts.support import Count, assert_same

pytestmark = pytest.mark.filterwarnings("ignore")
IDS = ("collector", "traj_ids")


class Clock(gymnasium.Env):
    """Observes its step count, pays 1, and terminates at `length`."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (1,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=1000):
        self.length, self.t = length, 0

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.full(1, self.t, np.float32), 1.0, self.t == self.length, False, {}


class Rebuilt(Clock, gymnasium.utils.EzPickle):
    def __init__(self):
        gymnasium.utils.EzPickle.__init__(self)
        Clock.__init__(self)


def clock(length=1000):
    return GymWrapper(Clock(length))


def collector(length=1000, kind=rlnb.Collector, **options):
    return kind(clock(length), frames_per_batch=10, **options)


def buffer(kind=rlnb.TensorDictReplayBuffer, **options):
    return kind(storage=LazyTensorStorage(64), **options)


def n_step_buffer(n=3, **options):
    return buffer(transform=MultiStepTransform(n, 0.5), **options)


def assert_right_rows(rows, length=1000):
    now, later = rows["observation"][:, 0], rows["next", "observation"][:, 0]
    assert torch.equal(later - now, rows["steps_to_next_obs"].float())
    assert torch.equal(rows["next", "reward"][:, 0], 2 - 2 * 0.5 ** (later - now))
    assert torch.equal(rows["next", "terminated"][:, 0], later == length)


def reloaded(saved, fresh, how, folder):
    if how == "pickle":
        return pickle.loads(pickle.dumps(saved))
    if how == "dumps":
        saved.dumps(folder)
        fresh.loads(folder)
    else:
        fresh.load_state_dict(copy.deepcopy(saved.state_dict()))
    return fresh


SAVES = pytest.mark.parametrize("how", ["state_dict", "dumps", "pickle"])


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(1, 7), st.integers(1, 4), st.lists(st.integers(0, 5), min_size=4, max_size=8))
def test_n_step_rows_do_not_depend_on_how_the_steps_arrive(length, n, sizes):
    steps = rlnb.rollout(clock(length), 48, break_when_any_done=False)
    whole, pieces, taken = n_step_buffer(n), n_step_buffer(n), 5
    pieces.extend(steps[:taken])
    for size in sizes:
        pieces.extend(steps[taken : taken + size]) if size else pieces.add(steps[taken])
        taken += size or 1
    whole.extend(steps[:taken])
    assert len(pieces) == taken - n and (pieces[:] == whole[:]).all()
    assert_right_rows(pieces[:], length)
    assert torch.equal(pieces[:]["next", "done"], steps["next", "done"][: taken - n])


@pytest.mark.parametrize("postproc", [lambda each: each, torch.nn.Sequential])
def test_multi_step_as_a_postproc(postproc):
    assert_right_rows(collector(4, postproc=postproc(MultiStep(0.5, 3))).next(), length=4)


@pytest.mark.parametrize("kind", [rlnb.ReplayBuffer, rlnb.TensorDictReplayBuffer])
def test_a_transform_that_is_appended_later(kind):
    rows = buffer(kind).append_transform(MultiStepTransform(3, 0.5))
    for step in collector(4).next():
        rows.add(step)
    assert_right_rows(rows[:], length=4)


@pytest.mark.parametrize("event", ["reset", "lost batch", "new collector", "reused memory"])
def test_n_step_rows_end_where_the_steps_break_off(event):
    source, rows = collector(return_same_td=event == "reused memory"), n_step_buffer()
    rows.extend(source.next())
    if event == "reset":
        source.reset()
    elif event == "lost batch":
        source.next()
    rows.extend((collector() if event == "new collector" else source).next())
    assert len(rows) == 17
    assert rows[:]["steps_to_next_obs"][6:10].tolist() == [3, 3, 2, 1] or event == "reused memory"
    assert_right_rows(rows[:])


@SAVES
@pytest.mark.parametrize("goes_on", [True, False])
def test_a_checkpoint_keeps_the_waiting_steps(how, goes_on, tmp_path):
    source, rows = collector(track_traj_ids=False), n_step_buffer()
    rows.extend(source.next())
    rows = reloaded(rows, n_step_buffer(), how, tmp_path)
    rows.extend((source if goes_on else collector(track_traj_ids=False)).next())
    assert rows[:]["steps_to_next_obs"][7:10].tolist() == ([3, 3, 3] if goes_on else [3, 2, 1])
    assert_right_rows(rows[:])


def test_n_step_rows_end_with_each_rollout():
    env, rows = clock(), n_step_buffer()
    for _ in range(3):
        rows.extend(env.rollout(5))
    assert_right_rows(rows[:])


def test_an_entry_that_the_policy_overwrites_is_no_sign_of_a_break():
    env = TransformedEnv(clock(), envs.TensorDictPrimer(state=Unbounded(1)))
    policy = TensorDictModule(
        lambda s: (s + 1, torch.tensor([1, 0])), ["state"], ["state", "action"]
    )
    source, rows = rlnb.Collector(env, policy, frames_per_batch=5), n_step_buffer()
    for _ in range(3):
        rows.extend(source.next())
    assert (rows[:]["steps_to_next_obs"] == 3).all()


def test_an_emptied_buffer_has_no_waiting_steps():
    source, rows = collector(), n_step_buffer()
    rows.extend(source.next())
    rows.empty()
    rows.extend(source.next())
    assert rows[:]["observation"][:, 0].tolist() == list(range(10, 17))


SAMPLERS = {
    "ids": lambda: rlnb.SliceSampler(slice_len=4),
    "flags": lambda: rlnb.SliceSampler(slice_len=4, end_key=("next", "done")),
    "priorities": lambda: rlnb.PrioritizedSliceSampler(64, 1, 1, slice_len=4),
    "epochs": lambda: rlnb.SliceSampler(slice_len=4, end_key=("next", "done"), replacement=False),
}


def starts_of_slices(rows):
    batches = [rows.sample(4)["observation"].view(4) for _ in range(100)]
    assert all((batch.diff() == 1).all() for batch in batches)
    return {int(batch[0]) for batch in batches}


@SAVES
@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("has_ids", [True, False])
def test_no_slice_spans_a_restart(how, name, has_ids, tmp_path):
    rows = buffer(sampler=SAMPLERS[name]())
    for _ in range(3):
        rows.extend(collector(track_traj_ids=has_ids).next())
        rows = reloaded(rows, buffer(sampler=SAMPLERS[name]()), how, tmp_path / str(_))
    assert starts_of_slices(rows) == set(range(7))


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("name", ["ids", "flags", "priorities"])
@pytest.mark.parametrize("length", [10, 1000])
@pytest.mark.parametrize("make", [buffer, n_step_buffer])
def test_no_slice_spans_two_collectors(is_loaded, name, length, make):
    rows = make(sampler=SAMPLERS[name]())
    for _ in range(3):
        rows.extend(collector(length).next())
        rows = reloaded(rows, None, "pickle", None) if is_loaded else rows
    assert starts_of_slices(rows) >= set(range(4))
    assert not (rows[:]["next", "terminated"] & rows[:]["next", "truncated"]).any()


@pytest.mark.parametrize("is_made_up", [False, True])
def test_slices_span_two_writes_of_one_episode(is_made_up):
    source, rows = collector(), buffer(sampler=SAMPLERS["ids"]())
    for _ in range(2):
        steps = source.next()
        steps["next", "observation"] += is_made_up * torch.rand(10, 1)
        rows.extend(steps)
    assert starts_of_slices(rows) >= {7, 8, 9}


@SAVES
def test_slices_span_a_load_where_the_episode_goes_on(how, tmp_path):
    source, rows = collector(), buffer(sampler=SAMPLERS["ids"]())
    rows.extend(source.next())
    rows = reloaded(rows, buffer(sampler=SAMPLERS["ids"]()), how, tmp_path)
    rows.extend(source.next())
    assert starts_of_slices(rows) >= {7, 8, 9}


@pytest.mark.parametrize("name", SAMPLERS)
def test_no_slice_spans_a_reset(name):
    source, rows = collector(), buffer(sampler=SAMPLERS[name]())
    for _ in range(3):
        rows.extend(source.next())
        source.reset()
    assert starts_of_slices(rows) == set(range(7))


@pytest.mark.parametrize("is_loaded", [False, True])
def test_no_slice_spans_a_restart_in_any_lane(is_loaded):
    def lanes():
        sampler = rlnb.SliceSampler(slice_len=4)
        return rlnb.TensorDictReplayBuffer(storage=LazyTensorStorage(64, ndim=2), sampler=sampler)

    rows = lanes()
    for _ in range(2):
        rows.extend(rlnb.Collector(SerialEnv(2, clock), frames_per_batch=20).next())
        rows = reloaded(rows, lanes(), "state_dict", None) if is_loaded else rows
    assert starts_of_slices(rows) == set(range(7))


@pytest.mark.parametrize("options", [{"replacement": False}, {"fragmented": True}])
def test_every_slice_sampler_is_one(options):
    assert isinstance(rlnb.SliceSampler(slice_len=2, **options), rlnb.SliceSampler)


@pytest.mark.parametrize("kind", [rlnb.PrioritizedSampler, rlnb.PrioritizedSliceSampler])
def test_help_lists_a_samplers_arguments(kind):
    assert "max_capacity" in inspect.signature(kind.__init__).parameters


def advantages(steps):
    steps = steps.clone()
    steps["state_value"] = steps["observation"] + 1
    steps["next", "state_value"] = steps["next", "observation"] + 1
    done, keys = steps["next", "done"].clone(), set(steps["next"].keys())
    rlnb.GAE(gamma=0.9, lmbda=0.8, value_network=None)(steps)
    assert torch.equal(steps["next", "done"], done) and set(steps["next"].keys()) == keys
    return steps["advantage"]


def test_gae_ends_a_sum_where_the_trajectory_id_changes():
    source = collector()
    parts = [source.next(), source.reset() or source.next()]
    torch.testing.assert_close(advantages(torch.cat(parts)), torch.cat([*map(advantages, parts)]))


def test_gae_bootstraps_at_a_time_limit_without_the_terminated_flag():
    steps = rlnb.rollout(TransformedEnv(clock(), StepCounter(3)), 8, break_when_any_done=False)
    assert torch.equal(advantages(steps.exclude(("next", "terminated"))), advantages(steps))


def test_a_nan_stays_in_its_episode():
    steps = rlnb.rollout(clock(4), 12, break_when_any_done=False)
    expected = advantages(steps)
    steps["next", "reward"][6], expected[4:7] = torch.nan, torch.nan
    torch.testing.assert_close(advantages(steps), expected, equal_nan=True)


@pytest.mark.parametrize("where", ["postproc", "post_collect_hook"])
@pytest.mark.parametrize("same_td", [False, True])
def test_an_interrupt_after_the_steps_drops_the_batch(where, same_td):
    errors = []

    def hook(batch):
        if errors:
            raise errors.pop()
        return batch

    source = collector(return_same_td=same_td, **{where: hook})
    source.next()
    errors.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        source.next()
    batch = source.next()
    assert batch["observation"][0] == 0 and batch[IDS][0] == 1


@pytest.mark.parametrize("policy", [None, lambda data: data.set("action", torch.tensor([1, 0]))])
def test_a_collector_without_a_module_loads_its_state(policy):
    saved, resumed = (
        collector(policy=policy, total_frames=30, trust_policy=True) for _ in range(2)
    )
    saved.next()
    resumed.load_state_dict(saved.state_dict())
    assert [batch[IDS][0] for batch in resumed] == [1, 1]


COPIES = {"pickle": lambda thing: pickle.loads(pickle.dumps(thing)), "deepcopy": copy.deepcopy}


@pytest.mark.parametrize("copied", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize(
    "make", [clock, lambda: TransformedEnv(SerialEnv(2, clock), StepCounter(7))]
)
def test_a_running_collector_is_copied_with_its_policy(copied, make):
    env = make()
    actor = QValueActor(MLP(1, 2, num_cells=[4]), spec=env.action_spec)
    policy = TensorDictSequential(actor, EGreedyModule(env.action_spec, 0.5, 0.5))
    source = rlnb.Collector(env, policy, frames_per_batch=10, total_frames=40)
    source.next()
    results = []
    for each, own in (copied((source, policy)), (source, policy)):
        torch.manual_seed(0)
        next(own.parameters()).data.neg_()
        each.update_policy_weights_()
        results.append(torch.cat(list(each), -1))
        assert each.env.collector is each
    assert results[0].numel() == 30
    assert_same(*results)


@pytest.mark.parametrize("copied", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize("kind", [rlnb.collect, rlnb.Collector])
def test_a_copy_whose_simulator_is_rebuilt_begins_a_new_episode(copied, kind):
    env = TransformedEnv(GymWrapper(gymnasium.wrappers.TimeLimit(Rebuilt(), 99)), envs.RewardSum())
    source = kind(env, frames_per_batch=10)
    next(iter(source))
    batch = next(iter(copied(source)))
    assert batch["observation"][:, 0].tolist() == list(range(10)) and batch[IDS][0] == 1
    assert next(iter(source))["observation"][0] == 10


@pytest.mark.parametrize("kind", [rlnb.collect, rlnb.Collector])
def test_an_env_that_nobody_seeded_follows_the_global_seed(kind):
    def first(seed):
        with rlnb.seeding.seeded(seed):
            return next(iter(kind(envs.GymEnv("Pendulum-v1"), frames_per_batch=2)))["observation"]

    assert torch.equal(first(0), first(0)) and not torch.equal(first(0)[0], first(1)[0])


def test_a_closed_serial_env_starts_again_under_a_collector():
    env = TransformedEnv(SerialEnv(2, clock), StepCounter())
    source = rlnb.Collector(env, frames_per_batch=20)
    for _ in range(2):
        source.next()
        env.base_env.close()
        env.set_seed(3)
        source.reset()
    assert source.next()["observation"][1, :, 0].tolist() == list(range(10))


def test_the_policy_gets_its_data_on_policy_device():
    devices = set()

    def policy(data):
        devices.add(data.device)
        return data.set("action", torch.tensor([1, 0]))

    collector(3, policy=policy, policy_device="cpu", trust_policy=True).next()
    assert devices == {torch.device("cpu")}


def test_an_env_that_resets_in_its_own_way_and_in_place_keeps_its_last_observation():
    class OwnWay(Count):
        def step_and_maybe_reset(self, tensordict):
            stepped = self.step(tensordict)
            return stepped, self.maybe_reset(self.step_mdp(stepped))

        def _reset(self, tensordict, **options):
            if not hasattr(self, "memory"):
                self.memory = torch.zeros(1)
            super()._reset(tensordict)
            return TensorDict(observation=self.memory.zero_())

        def _step(self, tensordict):
            outcome = super()._step(tensordict.clone())
            return outcome.set("observation", self.memory.copy_(outcome["observation"]))

    steps = rlnb.rollout(OwnWay("fresh", 3), 7, break_when_any_done=False)
    assert steps["next", "observation"][:, 0].tolist() == [1, 2, 3, 1, 2, 3, 1]
