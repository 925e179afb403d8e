"""Target updates, specs, `step_mdp`, sub-sequences and the maps, on a second device."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import objectives
from torchrl.data import Categorical, MultiCategorical, OneHot
from torchrl.envs import step_mdp

import rlnb
from tests.devices.simulated import events, without_float64
from tests.losses.builders import build, tensors_of
from tests.specs.zoo import ZOO, assert_same


def assert_stays_on_the_device(call):
    call()  # The first call may prepare.
    with events() as seen:
        call()
    assert not seen


@pytest.mark.parametrize(
    ("name", "options"),
    [("SoftUpdate", {"tau": 0.3}), ("HardUpdate", {"value_network_update_interval": 1})],
)
@pytest.mark.parametrize("moved", ["before", "after"])
def test_target_updates(device, name, options, moved):
    states = []
    for library in (objectives, rlnb):
        late = moved == "after" and library is rlnb  # TorchRL's updater does not follow a move.
        loss = build(objectives, "SACLoss").to("cpu" if late else device)
        updater = getattr(library, name)(loss, **options)
        loss.to(device)
        for parameter in loss.parameters():
            parameter.data.add_(1)
        updater.step(), updater.step()
        states.append(tensors_of(loss))
    torch.testing.assert_close(*states)
    assert_stays_on_the_device(updater.step)


def test_a_target_on_another_device_than_its_source(device):
    source, target = nn.Linear(2, 2).to(device), nn.Linear(2, 2)
    updater = rlnb.SoftUpdate(source=source, target=target, tau=0.5)
    source.bias.data.fill_(3), target.bias.data.fill_(1)
    updater.step()
    assert target.bias.is_cpu and target.bias.tolist() == [2, 2]


@pytest.mark.parametrize(
    "name",
    ["bounded", "open", "pixels", "one-hot", "masked", "masked rows", "multi one-hot", "stack"],
)
def test_specs(device, name):
    spec = ZOO[name]().to(device)
    for drawn in (rlnb.rand(spec, 20), rlnb.sampler(spec)(20)):
        assert drawn.device.type == device.type
        assert len(rlnb.to_numpy(spec, drawn, safe=True)) == 20


@pytest.mark.parametrize("kind", [Categorical, OneHot])
@pytest.mark.parametrize("rows", [(), (5,)])
def test_masked_specs_need_no_float64(device, kind, rows):
    mask = torch.tensor([True, False, True], device=device).repeat(*rows, 1)
    if rows:
        mask[0, 0] = False
    spec = kind(3, shape=mask.shape if kind is OneHot else rows, mask=mask, device=device)
    with without_float64():
        drawn = rlnb.sampler(spec)(100)
    indices = drawn.long().argmax(-1) if kind is OneHot else drawn
    assert set(indices.flatten().tolist()) == {0, 2}


def test_whole_numbers_in_several_ranges_need_no_float64(device):
    spec = MultiCategorical([2, 3, 5], device=device)
    with without_float64():
        drawn = rlnb.sampler(spec)(200)
    assert drawn.amax(0).tolist() == [1, 2, 4]


def test_step_mdp(device):
    following = {"observation": torch.rand(4, 3), "reward": torch.rand(4, 1)}
    data = TensorDict(observation=torch.rand(4, 3), next=following, batch_size=[4]).to(device)
    assert_same(rlnb.step_mdp(data), step_mdp(data))
    assert_stays_on_the_device(lambda: rlnb.step_mdp(data))


def test_a_subsequence_moves_with_its_parent(device):
    parent = TensorDictSequential(
        *(TensorDictModule(nn.Linear(3, 3), [a], [b]) for a, b in ["xy", "yz", "xw"])
    )
    selected = rlnb.select_subsequence(parent, out_keys=["z"])
    data = TensorDict(x=torch.rand(4, 3), batch_size=[4])
    expected = parent(data.clone())["z"]
    parent.to(device)
    data = data.to(device)
    torch.testing.assert_close(selected(data.clone())["z"].cpu(), expected)
    assert_stays_on_the_device(lambda: selected(data.clone()))


@pytest.mark.parametrize("mapper", [rlnb.vmap, rlnb.loop_map])
def test_maps(device, mapper):
    data = TensorDict(x=torch.rand(4, 3), batch_size=[4]).to(device)
    assert_same(mapper(lambda row: row * 2)(data), data * 2)
    assert_stays_on_the_device(lambda: mapper(lambda row: row * 2)(data))
