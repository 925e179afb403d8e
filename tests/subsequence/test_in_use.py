"""Copies, other processes, torch.compile, CUDA and long sequences."""

import copy
import pickle
import sys
import tracemalloc
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule as Mod
from tensordict.nn import TensorDictSequential as Seq
from torch import nn
from torchrl.collectors import MultiSyncCollector
from torchrl.data import OneHot
from torchrl.envs import GymEnv
from torchrl.modules import GRUModule, QValueActor
from torchrl.objectives import DQNLoss

from rlnb import non_functional, rollout, select_subsequence
from tests.subsequence.helpers import (
    actor_critic,
    assert_same,
    gaussian_actor,
    observations,
    seeded,
)

SELECTIONS = [
    (actor_critic, "state_value"),
    (actor_critic, "action"),
    (gaussian_actor, "action"),
    (gaussian_actor, "loc"),
]
each_class = pytest.mark.parametrize(("make", "wanted"), SELECTIONS)


@each_class
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_follows_the_copy_of_its_parent(make, wanted, duplicate):
    parent, batch = make(), observations()
    selection = select_subsequence(parent, out_keys=[wanted])
    before = seeded(selection, batch.copy())
    new_parent, new_selection = duplicate((parent, selection))
    assert_same(seeded(new_selection, batch.copy()), before)
    for parameter in new_parent.parameters():
        parameter.data.mul_(0.5)
    after = seeded(new_selection, batch.copy())[wanted]
    assert torch.equal(after, seeded(new_parent, batch.copy())[wanted])
    assert not torch.equal(after, before[wanted])
    assert_same(seeded(selection, batch.copy()), before)


def test_a_selection_holds_nothing_that_it_dropped():
    parent = gaussian_actor()
    parent[0].module.register_buffer("ballast", torch.zeros(100_000))
    assert len(pickle.dumps(select_subsequence(parent, in_keys=["loc", "scale"]))) < 100_000


@each_class
def test_a_checkpoint_restores_a_selection(make, wanted):
    saved, restored = (select_subsequence(make(), out_keys=[wanted]) for _ in range(2))
    restored.load_state_dict(saved.state_dict())
    batch = observations()
    assert_same(seeded(restored, batch.copy()), seeded(saved, batch.copy()))


@each_class
def test_compiles_without_a_graph_break(make, wanted):
    torch.compiler.reset()
    selection, batch = select_subsequence(make(), out_keys=[wanted]), observations()
    compiled = torch.compile(selection, backend="eager", fullgraph=True)
    actual, expected = seeded(compiled, batch.copy()), seeded(selection, batch.copy())
    torch.testing.assert_close(actual.to_dict(), expected.to_dict())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@each_class
def test_a_selection_moves_to_cuda_with_its_parent(make, wanted):
    parent, batch = make(), observations().to("cuda")
    selection = select_subsequence(parent, out_keys=[wanted])
    parent.to("cuda")
    assert torch.equal(seeded(selection, batch.copy())[wanted], seeded(parent, batch)[wanted])


def test_as_the_policy_of_a_collector_in_another_process():
    model = Seq(
        Mod(nn.Linear(3, 8), ["observation"], ["hidden"]),
        Mod(nn.Linear(8, 1), ["hidden"], ["state_value"]),
        Mod(nn.Linear(8, 1), ["hidden"], ["action"]),
    )
    policy = select_subsequence(model, out_keys=["action"])
    collector = MultiSyncCollector(
        [partial(GymEnv, "Pendulum-v1")], policy, frames_per_batch=4, total_frames=12
    )
    try:
        for batch in collector:
            assert "state_value" not in batch
            torch.testing.assert_close(
                batch["action"], model(batch.select("observation"))["action"]
            )
            with torch.no_grad():
                model[2].module.bias += 0.25
            collector.update_policy_weights_()
    finally:
        collector.shutdown()


def test_as_the_policy_of_rlnbs_rollout():
    policy, env = select_subsequence(actor_critic(), out_keys=["action"]), GymEnv("Pendulum-v1")
    policy[1][0].module[0] = nn.Linear(3, 2)  # Pendulum has one action
    results = []
    for run in (partial(rollout, env), env.rollout):
        env.set_seed(0)
        results.append(seeded(run, 5, policy))
    assert_same(*results)


def test_as_the_recurrent_network_of_a_non_functional_loss():
    rnn = GRUModule(3, 4, in_key="observation", out_key="memory", default_recurrent_mode=True)
    head = QValueActor(nn.Linear(4, 2), in_keys=["memory"], spec=OneHot(2))
    model = Seq(rnn, head, Mod(nn.Linear(4, 3), ["memory"], ["rebuilt"]))
    seen = torch.randn(2, 5, 3)
    first = (torch.arange(4) == 0).expand(2, 4).unsqueeze(-1)
    never = torch.zeros_like(first)
    following = {"observation": seen[:, 1:], "reward": torch.randn(2, 4, 1), "is_init": never}
    batch = TensorDict(
        observation=seen[:, :-1],
        action=OneHot(2).rand((2, 4)),
        is_init=first,
        next={**following, "done": never, "terminated": never},
        batch_size=[2, 4],
    )
    losses = [
        non_functional(DQNLoss(network, action_space="one-hot", delay_value=False))(batch.clone())
        for network in (select_subsequence(model, out_keys=["action"]), Seq(rnn, head))
    ]
    torch.testing.assert_close(losses[0]["loss"], losses[1]["loss"])


def unlisted_chain(length, name, **options):
    """tensordict's constructor takes quadratic time, so the members are put in afterwards."""
    parent = Seq(**options)
    parent.module.extend(Mod(torch.neg, [name(i)], [name(i + 1)]) for i in range(length))
    return parent


def cost(call):
    """The lines of Python run, and the peak of memory."""
    lines = 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        call()
    finally:
        sys.settrace(before)
    tracemalloc.start()
    try:
        call()
        return lines, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (lambda i: f"h{i}", {}),
        (lambda i: ("group", f"h{i}"), {}),
        (lambda i: "h", {"partial_tolerant": True}),
    ],
    ids=["flat", "one group", "one key, tolerant"],
)
def test_5000_modules_cost_ten_times_500(name, options):
    costs = []
    for length in (500, 5000):
        parent = unlisted_chain(length, name, **options)
        costs.append(cost(partial(select_subsequence, parent, [name(0)], [name(length)])))
    assert len(select_subsequence(parent, [name(0)], [name(length)])) == 5000
    (few_lines, few_bytes), (lines, peak) = costs
    assert lines < 10.5 * few_lines
    assert peak < 14 * few_bytes  # a dict or a set grows in jumps
