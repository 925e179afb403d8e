"""What is recorded is what happened, whatever the env and the policy do with their tensors."""

from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.envs import GymWrapper, SerialEnv, StepCounter, TransformedEnv

import rlnb
from rlnb.rollouts.batches import columns, rows
from tests.rollouts.support import (
    Count,
    FreshGymCount,
    GymCount,
    Walk,
    assert_rollouts_agree,
    mlp_policy,
    pendulum,
    vector_env,
    with_policy,
)
from tests.rollouts.zoo import ZOO


def type_checked(env):
    env.run_type_checks = True
    return env


IN_PLACE = {style: partial(Count, style) for style in ("state", "array", "input", "container")}
IN_PLACE["gymnasium"] = lambda length: GymWrapper(GymCount(length))
AROUND = {
    "alone": lambda env: env,
    "transformed": lambda env: TransformedEnv(env, StepCounter()),
    "general path": type_checked,
    "serial": lambda env: SerialEnv(1, lambda: env),
}
RUNS = {
    "rollout": lambda env, steps: rlnb.rollout(env, steps, break_when_any_done=False),
    "collect": lambda env, steps: torch.cat(
        list(rlnb.collect(env, frames_per_batch=2, total_frames=steps)), -1
    ),
}
every_run = pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)


def counts(tensor):
    return tensor[..., 0].flatten().tolist()


@every_run
@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
@pytest.mark.parametrize("make", IN_PLACE.values(), ids=IN_PLACE)
def test_an_env_that_updates_in_place(make, around, run):
    data = run(around(make(4)), 6)
    assert counts(data["next", "observation"]) == [1, 2, 3, 4, 1, 2]
    assert counts(data["observation"]) == [0, 1, 2, 3, 0, 1]
    assert counts(data["next", "done"]) == [0, 0, 0, 1, 0, 0]


class OwnRule(Count):
    def maybe_reset(self, tensordict):
        return self.reset() if tensordict["observation"] >= 3 else tensordict


class OwnTest(Count):
    def any_done(self, tensordict):
        return bool(tensordict["observation"] >= 3)


class ResetsThroughNumpy(Count):
    def _reset(self, tensordict, **kwargs):
        self.state.numpy()[0] = 0
        return TensorDict(observation=self.state)


@every_run
@pytest.mark.parametrize("style", ["state", "array", "input", "container"])
@pytest.mark.parametrize("kind", [OwnRule, OwnTest, partial(ResetsThroughNumpy, length=3)])
def test_an_in_place_env_with_its_own_way_to_reset(kind, style, run):
    data = run(kind(style), 6)
    assert counts(data["next", "observation"]) == [1, 2, 3, 1, 2, 3]
    assert counts(data["observation"]) == [0, 1, 2, 0, 1, 2]


def test_torchrl_records_the_last_state_at_every_step():
    assert counts(Count("state").rollout(4)["next", "observation"]) == [4, 4, 4, 4]
    assert counts(rlnb.rollout(Count("state"), 4)["next", "observation"]) == [1, 2, 3, 4]


def test_an_env_that_updates_in_place_under_inference_mode():
    with torch.inference_mode():
        data = rlnb.rollout(Count("state"), 4)
    assert counts(data["observation"]) == [0, 1, 2, 3]
    assert counts(data["next", "observation"]) == [1, 2, 3, 4]


@every_run
def test_an_env_that_keeps_one_tensor_for_its_flag(run):
    class OneFlag(Count):
        def _step(self, tensordict):
            outcome = super()._step(tensordict)
            return outcome.set("done", flag.copy_(outcome["done"]))

    flag = torch.zeros(1, dtype=torch.bool)
    data = run(OneFlag("fresh", 3), 4)
    assert counts(data["next", "done"]) == counts(data["next", "terminated"]) == [0, 0, 1, 0]
    assert not data["done"].any()


@every_run
def test_an_entry_that_no_spec_lists_advances(run):
    data = run(Count("unlisted", 3), 4)
    assert counts(data["unlisted"]) == [0, 10, 20, 0]
    assert counts(data["next", "unlisted"]) == [10, 20, 30, 10]


def test_an_unlisted_entry_that_the_reset_lacks_stays_under_next():
    data = rlnb.rollout(Count("step only"), 3)
    assert type(data) is TensorDict
    assert "unlisted" not in data
    assert counts(data["next", "unlisted"]) == [10, 20, 30]


def test_a_policy_that_reuses_its_output_buffer():
    buffer = torch.zeros(1)
    policy = TensorDictModule(buffer.copy_, ["observation"], ["action"])
    assert counts(rlnb.rollout(Count("fresh"), 3, policy)["action"]) == [0, 1, 2]


def test_a_policy_that_writes_to_its_input_does_not_change_the_last_step():
    policy = TensorDictModule(lambda count: count.mul_(2).clone(), ["observation"], ["action"])
    data = rlnb.rollout(Count("fresh"), 3, policy)
    assert counts(data["observation"]) == [0, 2, 6]
    assert counts(data["next", "observation"]) == [1, 3, 7]


def test_an_env_that_overwrites_the_action():
    class Clipping(Count):
        def _step(self, tensordict):
            tensordict["action"].zero_()
            return super()._step(tensordict)

    data = rlnb.rollout(Clipping("fresh"), 2, actions=torch.ones(2, 1))
    assert counts(data["action"]) == [1, 1]


@every_run
@pytest.mark.parametrize("mode", ["SAME_STEP", "DISABLED"])
@pytest.mark.parametrize("key", ["observation", "count"])
def test_a_vector_env_records_the_true_last_observation(mode, key, run):
    data = run(vector_env(mode, as_dict=key == "count"), 12)[:, :6]
    assert data["next", key][..., 0].tolist() == [[1, 2, 1, 2, 1, 2], [1, 2, 3, 1, 2, 3]]
    assert data[key][..., 0].tolist() == [[0, 1, 0, 1, 0, 1], [0, 1, 2, 0, 1, 2]]


@every_run
@pytest.mark.parametrize(
    ("limit", "terminated", "truncated"), [(2, False, True), (3, True, True), (4, True, False)]
)
def test_termination_and_truncation_stay_distinct(limit, terminated, truncated, run):
    data = run(TransformedEnv(GymWrapper(FreshGymCount(3)), StepCounter(limit)), 4)["next"]
    last = data[min(limit, 3) - 1]
    assert (last["terminated"], last["truncated"], last["done"]) == (terminated, truncated, True)
    assert not data[0]["done"]


@every_run
@pytest.mark.parametrize("steps", [1, 2, 6])
@pytest.mark.parametrize("make", [pendulum, Walk, partial(Walk, [9, 9])])
def test_entries_are_contiguous_and_share_no_memory(make, steps, run):
    data = run(make(), steps)
    leaves = list(data.values(True, True))
    assert all(leaf.is_contiguous() for leaf in leaves)
    assert len({leaf.untyped_storage().data_ptr() for leaf in leaves}) == len(leaves)
    assert not data.is_locked


def test_the_steps_of_a_lazy_result_share_no_flag():
    def policy(td):
        return td.set("action", torch.zeros(1)).set(f"key {len(td.keys())}", torch.zeros(1))

    data = rlnb.rollout(pendulum(), 3, policy)
    data[0]["done"].fill_(True)
    data[1]["next", "done"].fill_(True)
    assert counts(data["done"]) == [1, 0, 0]
    assert counts(data["next", "done"]) == [0, 1, 0]


@pytest.mark.parametrize("name", ["batch, lstm", "metadata", "dynamic", "differing agents"])
@pytest.mark.parametrize("steps", [3, 4, 10])
def test_long_records_are_packed_without_a_trace(name, steps, monkeypatch):
    monkeypatch.setattr(rows, "CHUNK_STEPS", 3)
    assert_rollouts_agree(ZOO[name], steps, break_when_any_done=False)


@pytest.mark.parametrize("lengths", [40, 20, 7, [40, 50], [39, 50]], ids=str)
def test_long_columns_of_flags(lengths):
    data = assert_rollouts_agree(partial(Walk, lengths), 40, break_when_any_done=False)
    assert all(leaf.is_contiguous() for leaf in data.values(True, True))


@pytest.mark.parametrize("name", ["batch, lstm", "dynamic", "differing agents", "nested", "pixels"])
def test_large_tensors_are_moved_without_a_trace(name, monkeypatch):
    monkeypatch.setattr(columns, "LARGE_BYTES", 1)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert_rollouts_agree(ZOO[name], break_when_any_done=False)


def test_a_tensor_that_a_callback_adds_is_left_alone():
    mine = torch.zeros(columns.LARGE_BYTES)
    address = mine.data_ptr()

    def policy(td):
        return td.update({"action": torch.zeros(1), "mine": torch.ones_like(mine)})

    data = rlnb.rollout(
        Walk(), 3, policy, lambda _, row: row.set("mine", mine), break_when_any_done=False
    )
    assert counts(data["mine"]) == [0, 0, 1]
    assert mine.data_ptr() == address


@pytest.mark.parametrize("large", [1, columns.LARGE_BYTES])
def test_gradients_flow_through_the_env(large, monkeypatch):
    monkeypatch.setattr(columns, "LARGE_BYTES", large)

    def gradients(roll):
        torch.manual_seed(0)
        env, policy = with_policy(partial(Walk, [2, 3]), mlp_policy)()
        data = roll(env, 5, policy, break_when_any_done=False)
        total = data["next", "reward"].sum() + data["observation"].sum() + data["action"].sum()
        return torch.autograd.grad(total, list(policy.parameters()))

    torch.testing.assert_close(gradients(rlnb.rollout), gradients(Walk.rollout))


def test_large_tensors_under_a_function_transform(monkeypatch):
    monkeypatch.setattr(columns, "LARGE_BYTES", 1)

    def total(gain, roll):
        torch.manual_seed(0)
        policy = TensorDictModule(lambda x: gain * x[:1], ["observation"], ["action"])
        return roll(Walk(), 3, policy)["next", "observation"].square().sum()

    slope = partial(torch.func.grad(total), torch.tensor(0.5))
    torch.testing.assert_close(slope(rlnb.rollout), slope(Walk.rollout))
