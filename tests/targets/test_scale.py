"""The work and memory of an update, by counts."""

import gc
import tracemalloc
import weakref

import pytest
import torch
from torch import nn

from rlnb.lab import count
from rlnb.targets import HardUpdate, SoftUpdate
from tests.targets.builders import dqn, modules, small


def chain(layers, width=2, **options):
    return nn.Sequential(*(nn.Linear(width, width, bias=False, **options) for _ in range(layers)))


def work(call):
    return count({"call": call})["call"]


def test_an_update_is_one_operation_however_deep_the_network():
    shallow, deep = (work(SoftUpdate(dqn(chain(n)), tau=0.1).step) for n in (1, 200))
    assert shallow == deep
    assert (deep.by_operation, deep.allocations) == ({"_foreach_lerp_": 1}, 0)


def test_one_operation_for_each_dtype():
    network = nn.Sequential(chain(3), chain(3, dtype=torch.float64), nn.BatchNorm1d(2))
    operations = work(SoftUpdate(**modules(network), tau=0.1).step).by_operation
    assert operations == {"_foreach_lerp_": 2, "_foreach_copy_": 2}


def test_a_hard_update_does_nothing_between_copies():
    assert work(HardUpdate(dqn()).step).operations == 0
    copying = HardUpdate(dqn(), value_network_update_interval=1)
    assert work(copying.step).by_operation == {"_foreach_copy_": 1}


def test_planning_is_linear_in_the_number_of_layers():
    def calls(layers):
        pair = modules(chain(layers))
        return work(lambda: SoftUpdate(**pair, tau=0.1)).python_calls

    assert calls(500) <= 10 * calls(50)


def test_a_hundred_million_parameters_need_no_more_operations_or_memory():
    source, target = (chain(4, 5000, device="meta").to_empty(device="cpu") for _ in range(2))
    for network, value in ((source, 1), (target, 0)):
        for parameter in network.parameters():
            parameter.data.fill_(value)
    tally = work(SoftUpdate(source=source, target=target, tau=0.5, sync=False).step)
    assert (tally.operations, tally.bytes) == (1, 0)
    assert sum(parameter.numel() for parameter in target.parameters()) == 100_000_000
    assert all(parameter.aminmax() == (0.875, 0.875) for parameter in target.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_memory_stays_flat_over_ten_thousand_updates(dtype):
    updater = SoftUpdate(dqn(chain(1, dtype=dtype)), tau=0.005)
    tracemalloc.start()  # it sees each tensor's Python object, so a leaked one would show
    try:
        for _ in range(100):
            updater.step()
        before, _ = tracemalloc.get_traced_memory()
        for _ in range(10_000):
            updater.step()
        after, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert after - before < 10_000


def test_replaced_tensors_are_let_go_at_the_next_step():
    pair = modules(small())
    updater = SoftUpdate(**pair, tau=0.1)
    old = weakref.ref(pair["source"][0].weight)
    pair["source"][0] = nn.Linear(3, 4)
    updater.step()
    gc.collect()
    assert old() is None
