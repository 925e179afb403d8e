"""Buffers that store on a second device, and GAE that runs there."""

import pytest
import torch
from tensordict import TensorDict
from torchrl import data
from torchrl.modules import MLP, ValueOperator
from torchrl.objectives import value

import rlnb
from tests.devices.simulated import events, without_float64
from tests.rollouts.support import assert_same


def steps(count, start=0):
    """Episodes of five steps."""
    number = torch.arange(start, start + count)
    done = (number % 5 == 4)[:, None]
    observation = number[:, None] / 10
    following = {"observation": observation + 0.1, "reward": observation, "done": done}
    root = {"number": number, "episode": number // 5, "observation": observation}
    return TensorDict(root | {"next": following | {"terminated": done}}, [count])


def filled(kind, storage_device, data_device, **options):
    buffer = kind(
        storage=data.LazyTensorStorage(30, device=storage_device), batch_size=8, **options
    )
    for start in range(0, 40, 10):
        buffer.extend(steps(10, start).to(data_device))
    return buffer


@pytest.fixture(params=["both there", "stored there", "written from there"])
def places(request, device):
    stored = "cpu" if request.param == "written from there" else device
    return stored, "cpu" if request.param == "stored there" else device


@pytest.mark.parametrize("name", ["ReplayBuffer", "TensorDictReplayBuffer"])
@pytest.mark.parametrize("sampler", [data.RandomSampler, data.SamplerWithoutReplacement])
def test_a_uniform_buffer_draws_torchrls_rows(places, name, sampler):
    samples = []
    for library in (data, rlnb):
        buffer = filled(getattr(library, name), *places, sampler=sampler())
        torch.manual_seed(0)
        samples.append(buffer.sample())
    assert_same(*samples)


def test_priorities_from_the_device_are_followed(device, places):
    buffer = filled(rlnb.TensorDictPrioritizedReplayBuffer, *places, alpha=1.0, beta=1.0)
    with without_float64():
        priorities = torch.zeros(30, device=device)
        priorities[12] = 1e6
        buffer.update_priority(torch.arange(30, device=device), priorities)
        sample = buffer.sample()
        buffer.update_tensordict_priority(sample.set("td_error", torch.ones(8, device=device)))
    assert sample["number"].tolist() == [12] * 8
    assert {leaf.device for leaf in sample.values(True, True)} == {torch.device(places[0])}


@pytest.mark.parametrize("prioritized", [False, True])
def test_slices_are_consecutive_steps_of_one_episode(places, prioritized):
    options = {"slice_len": 4, "traj_key": "episode"}
    sampler = rlnb.SliceSampler(**options)
    if prioritized:
        sampler = rlnb.PrioritizedSliceSampler(30, alpha=1.0, beta=1.0, **options)
    with without_float64():
        slices = filled(rlnb.TensorDictReplayBuffer, *places, sampler=sampler).sample().view(2, 4)
    assert (slices["number"].diff() == 1).all() and (slices["episode"].diff() == 0).all()


@pytest.mark.parametrize("rows", [1, 400])
def test_gae_agrees_with_torchrl_and_waits_no_more(device, rows):
    critic = ValueOperator(MLP(1, 1, num_cells=[4])).to(device)
    batch, results, waits = steps(12).expand(rows, 12).to(device), [], []
    for library in (value, rlnb):
        gae = library.GAE(gamma=0.9, lmbda=0.8, value_network=critic, device=device)
        with events() as seen, torch.no_grad():
            results.append(gae(batch.clone()).to_dict())
        waits.append(seen.total())
    torch.testing.assert_close(*results)
    assert waits[1] <= waits[0]


def test_a_storage_that_does_not_know_the_device_of_its_columns(device):
    columns = TensorDict(observation=torch.randn(20, 3, device=device), batch_size=20)
    buffer = rlnb.TensorDictReplayBuffer(storage=data.TensorStorage(columns), batch_size=4)
    assert buffer.sample()["observation"].device == columns["observation"].device
