"""Buffers, half precision, sharing, freezing, and tensors that change under the updater."""

from copy import deepcopy

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import objectives

from rlnb.targets import HardUpdate, SoftUpdate, _precision
from tests.losses.builders import OBS, gaussian_actor, q_critic
from tests.targets.builders import (
    assert_equal,
    assert_follows,
    dqn,
    modules,
    sides,
    small,
    state,
    train,
)

every_step = pytest.mark.parametrize(
    "make",
    [
        lambda *loss, **pair: SoftUpdate(*loss, **pair, tau=0.1),
        lambda *loss, **pair: HardUpdate(*loss, **pair, value_network_update_interval=1),
    ],
    ids=["soft", "hard"],
)


def holding(**tensors):
    module = nn.Linear(1, 1)
    for name, tensor in tensors.items():
        setattr(module, name, tensor if isinstance(tensor, nn.Parameter) else nn.Buffer(tensor))
    return module


def normalised_critic():
    return q_critic(lambda inputs, outputs: nn.Sequential(nn.BatchNorm1d(inputs), small()))


@every_step
@pytest.mark.parametrize(
    "make_loss",
    [
        lambda: dqn(small(nn.BatchNorm1d(4))),
        lambda: objectives.SACLoss(gaussian_actor(), normalised_critic()),
        lambda: objectives.SACLoss(gaussian_actor(), [normalised_critic(), normalised_critic()]),
    ],
    ids=["one network", "expanded", "listed"],
)
def test_buffers_are_copied_at_every_update(make, make_loss):
    loss = make_loss()
    updater = make(loss)
    statistics = ("running_mean", "num_batches_tracked")
    named = dict([*loss.named_buffers(), *loss.named_parameters()])
    names = [n for n in named if n.endswith(statistics) and not n.startswith("target_")]
    for name in names:
        named[name].data.fill_(5)
    updater.step()
    assert len(names) == 2
    assert all((state(loss)[f"target_{name}"] == 5).all() for name in names)


@every_step
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (torch.tensor([False]), torch.tensor([True])),
        (torch.zeros(2, dtype=torch.bfloat16), torch.ones(2, dtype=torch.bfloat16)),
        (torch.eye(2).to_sparse(), torch.ones(2, 2).to_sparse()),
        (torch.zeros(2).expand(3, 2), torch.arange(2.0).expand(3, 2)),
        (torch.zeros(0), torch.zeros(0)),
        (
            nn.Parameter(torch.tensor([0]), requires_grad=False),
            nn.Parameter(torch.tensor([7]), requires_grad=False),
        ),
    ],
    ids=["bool", "bfloat16", "sparse", "expanded", "empty", "integer parameter"],
)
def test_unusual_tensors_are_copied(make, before, after):
    target = holding(value=deepcopy(before))
    make(source=holding(value=after), target=target, sync=False).step()
    assert_equal(target.value.to_dense(), after.to_dense())


def test_a_frozen_mask_of_infinities_stays_a_mask():
    mask = nn.Parameter(torch.tensor([0, -torch.inf]), requires_grad=False)
    pair = modules(holding(mask=mask))
    SoftUpdate(**pair, tau=0.1).step()
    assert pair["target"].mask.tolist() == [0, -torch.inf]


def test_complex_weights_are_averaged():
    pair = modules(nn.Linear(2, 2, dtype=torch.complex64))
    assert_follows(SoftUpdate(**pair, tau=0.1), **pair)


def test_a_tensor_subclass_is_averaged():
    class Tagged(torch.Tensor):
        pass

    source, target = (holding(w=nn.Parameter(torch.rand(2).as_subclass(Tagged))) for _ in range(2))
    assert_follows(SoftUpdate(source=source, target=target, tau=0.1), source, target)


def from_one_to_one_and_a_half(source, target):
    for module, value in ((source, 1.5), (target, 1)):
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.data.fill_(value)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_target_moves(dtype):
    loss = dqn(nn.Linear(1, 1, dtype=dtype))
    updater = SoftUpdate(loss, tau=0.005)
    from_one_to_one_and_a_half(*sides(loss))
    for step in range(1, 1001):
        updater.step()
        if step in (100, 1000):
            exact = torch.tensor(1.5 - 0.5 * 0.995**step)
            assert all(t == exact.to(dtype) for t in state(sides(loss)[1]).values())
    for average in updater.state_dict()["float32_targets"].values():
        assert average.item() == pytest.approx(1.497, abs=1e-3)


@pytest.mark.parametrize(
    ("source_dtype", "target_dtype"),
    [
        (torch.bfloat16, torch.bfloat16),
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.float32),
        (torch.float64, torch.float32),
    ],
)
def test_the_target_is_the_rounded_float32_average(source_dtype, target_dtype, monkeypatch):
    monkeypatch.setattr(_precision, "_PIECE", 5)
    source, target = small().to(source_dtype), small().to(target_dtype)
    updater = SoftUpdate(source=source, target=target, eps=0.99, sync=False)
    averages = {name: tensor.float() for name, tensor in state(target).items()}
    for step in range(20):
        train(source, step)
        updater.step()
        for name, tensor in state(source).items():
            averages[name].lerp_(tensor.float(), 1 - 0.99)
    assert_equal(state(target), {name: x.to(target_dtype) for name, x in averages.items()})


def test_a_write_to_a_half_precision_target_is_kept():
    pair = modules(small().bfloat16())
    updater = SoftUpdate(**pair, tau=0.5)
    updater.step()
    from_one_to_one_and_a_half(**pair)
    updater.step()
    assert all((tensor == 1.25).all() for tensor in state(pair["target"]).values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_first_step_in_inference_mode(dtype):
    pair = modules()
    updater = SoftUpdate(**pair, tau=0.5)
    for module in pair.values():
        module.double().to(dtype)
    from_one_to_one_and_a_half(**pair)
    with torch.inference_mode():
        updater.step()
    updater.step()
    assert all((tensor == 1.375).all() for tensor in state(pair["target"]).values())


def test_a_trunk_shared_by_actor_and_critic_follows():
    trunk = nn.Linear(OBS, OBS)
    step = TensorDictModule(trunk, ["observation"], ["observation"])
    actor = gaussian_actor()
    actor.module.insert(0, step)
    loss = objectives.SACLoss(actor, TensorDictSequential(step, q_critic()), separate_losses=True)
    updater = SoftUpdate(loss, tau=0.25)
    before = trunk.weight.detach().clone()
    trunk.weight.data.add_(4)
    updater.step()
    target = loss.target_qvalue_network_params["module", "0", "module", "weight"]
    torch.testing.assert_close(target, (before + 1).expand(2, -1, -1))


def test_a_layer_that_thaws_later_follows():
    network = small()
    network[0].requires_grad_(False)
    loss = dqn(network)
    updater = SoftUpdate(loss, tau=0.1)
    updater.step()
    network[0].requires_grad_(True)
    assert_follows(updater, *sides(loss))


def test_a_tied_weight_moves_once():
    network = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    network[1].weight = network[0].weight
    pair = modules(network)
    assert_follows(SoftUpdate(**pair, tau=0.1), **pair)


def test_a_layer_in_both_networks_is_skipped():
    pair = modules()
    pair["target"][0] = pair["source"][0]
    pair["source"][0].bias.data.fill_(torch.inf)  # averaging it with itself would give NaN
    SoftUpdate(**pair, tau=0.1).step()
    assert pair["source"][0].bias.isinf().all()


def new_parameter(network):
    network[0].weight = nn.Parameter(torch.rand_like(network[0].weight))


def new_memory(network):
    network[0].weight.data = torch.rand_like(network[0].weight)


def new_layer(network):
    network[0] = nn.Linear(OBS, 4)


def assigned(network):
    network.load_state_dict(deepcopy(network.state_dict()), assign=True)


def one_vector(network):
    vector = nn.utils.parameters_to_vector(network.parameters()).detach()
    nn.utils.vector_to_parameters(vector, network.parameters())


@pytest.mark.parametrize("side", ["source", "target"])
@pytest.mark.parametrize(
    "change", [new_parameter, new_memory, new_layer, assigned, one_vector, nn.Module.share_memory]
)
def test_a_module_changed_later(change, side):
    pair = modules()
    updater = SoftUpdate(**pair, tau=0.1)
    updater.step()
    change(pair[side])
    assert_follows(updater, **pair)


@pytest.mark.parametrize(
    "grow",
    [
        lambda network: network.append(nn.Linear(2, 2)),
        lambda network: network[1].register_parameter("gain", nn.Parameter(torch.rand(1))),
        lambda network: nn.utils.parametrizations.weight_norm(network[0]),
    ],
    ids=["layer", "first parameter of a layer", "parametrization"],
)
def test_networks_that_grow(grow):
    pair = modules()
    updater = SoftUpdate(**pair, tau=0.1)
    grow(pair["source"]), grow(pair["target"])
    assert_follows(updater, **pair)


def new_entry(loss):
    loss.target_value_network_params["module", "0", "module", "0", "bias"] = torch.rand(4)


def new_targets(loss):
    loss.target_value_network_params = deepcopy(loss.target_value_network_params)


@pytest.mark.parametrize("change", [nn.Module.double, assigned, new_entry, new_targets])
def test_a_loss_changed_later(change):
    loss = dqn()
    updater = SoftUpdate(loss, tau=0.1)
    updater.step()
    change(loss)
    assert_follows(updater, *sides(loss))


def test_a_buffer_that_is_assigned_anew():
    pair = modules(holding(count=torch.zeros(())))
    updater = SoftUpdate(**pair, tau=0.1)
    for count in (1, 2):
        pair["source"].count = pair["source"].count + 1
        updater.step()
        assert pair["target"].count == count


def test_a_lazy_layer_in_a_loss_follows_once_it_has_run():
    network = nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 2))
    loss = dqn(network)
    updater = SoftUpdate(loss, tau=0.1)
    updater.step()
    network(torch.ones(OBS))
    updater.step()
    assert_equal(*map(state, sides(loss)))
    assert_follows(updater, *sides(loss))


cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_after_flatten_parameters(kind, device):
    pair = modules(kind(3, 4, num_layers=2).to(device))
    updater = SoftUpdate(**pair, tau=0.5)
    for rnn in pair.values():
        one_vector(rnn)  # what cuDNN does to the weights, on any device
        rnn.flatten_parameters()
    assert_follows(updater, **pair)
    updater.init_()
    inputs = torch.rand(5, 2, 3, device=device)
    torch.testing.assert_close(pair["target"](inputs), pair["source"](inputs))


@cuda
def test_a_recurrent_loss_moved_to_cuda_later():
    lstm = nn.LSTM(3, 2)
    loss = dqn(lstm)
    updater = SoftUpdate(loss, tau=0.1)
    loss.cuda()
    lstm.flatten_parameters()
    assert_follows(updater, *sides(loss))


@cuda
def test_a_target_on_another_device():
    source, target = small().cuda(), small()
    updater = SoftUpdate(source=source, target=target, tau=0.5)
    from_one_to_one_and_a_half(source, target)
    updater.step()
    assert all((tensor == 1.25).all() for tensor in state(target).values())
