import copy
import pickle
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import lazy_stack
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch.testing import assert_close
from torchrl.modules import set_recurrent_mode

from rlnb.losses.recurrent import Layout, Recurrence, _layout, run_rnn, weight_names
from tests.losses.recurrent.reference import (
    FEATURES,
    HIDDEN,
    batch_of,
    linear,
    marks,
    network,
    rnn,
    step_by_step,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
RAGGED = marks("x..x..", "..xx..", "......")


@pytest.fixture(autouse=True)
def _recurrent_mode():
    with set_recurrent_mode(True):
        yield


def general(net, batch, recurrence=None, states=True):
    """As DQNLoss does it: the root pass writes into the batch that the next pass reads."""
    with (recurrence or Recurrence([net])).running(batch, states=states) as marked:
        scratch = net(marked.copy())
        return [scratch["value"], net(scratch["next"].copy())["value"]]


def fused(net, batch, recurrence=None):
    return general(net, batch, recurrence, states=False)


def fast(net, batch, recurrence=None):
    encoder, module, head = net
    weights = [module.get_parameter(name) for name in weight_names(module)]

    def forward(observation, layout, state=()):
        return head.module(run_rnn(module, weights, encoder.module(observation), layout, state))

    sequences = (recurrence or Recurrence([net])).sequences(batch)
    root, following = batch["observation"], batch["next", "observation"]
    unrolled = sequences.unrolled(net)
    if unrolled is None:
        return [
            forward(root, sequences.root, sequences.state(module)),
            forward(following, sequences.next, sequences.state(module, "next")),
        ]
    both = forward(unrolled.join(root, following), unrolled.layout)
    shared = unrolled.continuous(root, following)
    return [unrolled.root(both) if shared else forward(root, sequences.root), unrolled.next(both)]


def store_states(net, batch):
    """Record the states that `net` has when it acts, from random ones at each start."""
    keys = net[1].in_keys[1:-1]
    for key in keys:
        batch[key] = torch.randn(*batch.shape, 1, HIDDEN)
    after = {key: step_by_step(net, batch, ("next", key))[0].detach() for key in keys}
    batch["next"].update(after)
    return batch


class Opaque(TensorDictModuleBase):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.in_keys, self.out_keys = inner, inner.in_keys, inner.out_keys

    def forward(self, tensordict):
        return self.inner(tensordict)


@settings(max_examples=20)
@given(
    kind=st.sampled_from(["lstm", "gru"]),
    shape=st.sampled_from([(9,), (3, 1), (3, 4), (2, 2, 3)]),
    resets=st.sampled_from([0.0, 0.3]),
    stored=st.booleans(),
    seed=st.integers(0, 999),
)
def test_both_paths_match_acting_step_by_step(kind, shape, resets, stored, seed):
    torch.manual_seed(seed)
    net, batch = network(kind), batch_of(torch.rand(*shape, 1) < resets)
    if stored:
        store_states(net, batch)
    expected = step_by_step(net, batch, "value")
    for path in (general, fused, fast):
        actual = path(net, batch)
        assert_close(actual, expected)
        if not stored:
            gradients = [
                torch.autograd.grad(sum(values).sum(), net.parameters(), retain_graph=True)
                for values in (actual, expected)
            ]
            assert_close(*gradients, atol=1e-5, rtol=1e-4)


def hooked():
    net = network()
    net[1].register_forward_hook(lambda *_: None)
    return net


def two_rnns():
    encoder, _, head = network()
    return TensorDictSequential(encoder, rnn("gru", "inner"), rnn(source="inner"), head)


@pytest.mark.parametrize(
    "make",
    [
        hooked,
        two_rnns,
        lambda: Opaque(network()),
        lambda: network(num_layers=2, dropout=0.5).eval(),
        lambda: network("gru", python_based=True),
    ],
)
def test_unusual_networks_get_the_same_history(make):
    net, batch = make(), batch_of(RAGGED)
    assert_close(general(net, batch), step_by_step(net, batch, "value"))


def test_a_later_module_can_read_the_written_state():
    encoder, module, _ = network()
    net = TensorDictSequential(encoder, module, linear(("next", "memory_c"), "value"))
    batch = batch_of(RAGGED)
    assert_close(general(net, batch)[0], net(batch.copy())["value"])


def test_a_state_stored_only_at_the_root_is_unrolled_from():
    net = network()
    batch = store_states(net, batch_of(RAGGED)).exclude(("next", "memory_h"), ("next", "memory_c"))
    assert Recurrence([net]).sequences(batch) is None
    assert_close(general(net, batch), step_by_step(net, batch, "value"))


@pytest.mark.parametrize("path", [general, fast])
def test_a_state_left_under_next_by_an_earlier_call_is_not_trusted(path):
    net, batch = network(), batch_of(RAGGED)
    expected = step_by_step(net, batch, "value")
    assert_close(path(net, net(batch)), expected)


@pytest.mark.parametrize("path", [general, fast])
def test_a_reset_marked_under_next_starts_from_zero(path):
    net, batch = network(), batch_of(marks("x..x."))
    batch["next", "is_init"] = marks("..x..")
    fresh = net(batch["next"][:, 2:3].copy())["value"]
    expected = step_by_step(net, batch, "value")
    expected[1][:, 2:3] = fresh
    assert_close(path(net, batch), expected)


@pytest.mark.parametrize("combine", [torch.stack, torch.cat])
def test_root_and_next_may_be_run_in_one_call(combine):
    net, batch = network("gru"), batch_of(RAGGED)
    with Recurrence([net]).running(batch):
        both = combine([batch.select(*net.in_keys), batch["next"].select(*net.in_keys)])
        values = net(both)["value"]
    assert_close(values, combine(step_by_step(net, batch, "value")))


@pytest.mark.parametrize("prepare", [lambda b: b.lock_(), lambda b: lazy_stack(b.unbind(0))])
def test_locked_and_lazy_batches(prepare):
    net, batch = network(), batch_of(RAGGED)
    expected = step_by_step(net, batch, "value")
    assert_close(general(net, prepare(batch)), expected)


@pytest.mark.parametrize("cell", ["gru", "lstm"])
def test_the_state_that_a_module_writes_can_be_read(cell):
    net, batch = network(cell), batch_of(RAGGED)
    expected, keys = net(batch.copy()), set(batch.keys(True))
    with Recurrence([net]).running(batch):
        net(batch)
        for key in net[1].out_keys[1:]:
            assert_close(batch[key], expected[key])
        following = net(batch["next"].clone())["value"]  # which still starts from o₀
    assert_close(following, step_by_step(net, batch, "value")[1])
    assert {key for key in batch.keys(True) if key[0] == "next"} <= keys


def test_batch_and_modules_are_put_back_after_an_error():
    net, batch = network(), batch_of(RAGGED)
    before, recurrence = dict(batch.items(True, True)), Recurrence([net])
    with pytest.raises(KeyboardInterrupt), recurrence.running(batch), recurrence.running(batch):
        raise KeyboardInterrupt
    after = dict(batch.items(True, True))
    assert before.keys() == after.keys()
    assert all(after[key] is before[key] for key in before)
    assert "forward" not in vars(net[1])


def test_outside_recurrent_mode_nothing_changes():
    net, batch = network(), batch_of(RAGGED)
    with set_recurrent_mode(False):
        assert_close(general(net, batch)[0], net(batch.copy())["value"])


@pytest.mark.parametrize("path", [fused, fast])
def test_the_layout_is_planned_once_for_all_networks(path, monkeypatch):
    plans, arrange = [], Layout._arrange
    monkeypatch.setattr(Layout, "_arrange", lambda *args: plans.append(1) or arrange(*args))
    _layout._layout_of.cache_clear()
    net = network()
    path(net, store_states(net, batch_of(RAGGED)))
    assert len(plans) == 1


@pytest.mark.parametrize("path", [general, fast])
def test_training_can_follow_a_call_in_inference_mode(path):
    _layout._layout_of.cache_clear()
    net, batch = network(), batch_of(RAGGED)
    with torch.inference_mode():
        expected = path(net, batch)
    actual = path(net, batch)
    sum(actual).sum().backward()
    assert_close(actual, expected)


def test_an_rnn_that_reads_the_action_gets_one_warning():
    _, module, head = network()
    mix = TensorDictModule(torch.add, ["observation", "action"], ["mixed"])
    net = TensorDictSequential(mix, linear("mixed", "embedding", (FEATURES, HIDDEN)), module, head)
    batch = batch_of(RAGGED, torch.randn(3, 6, FEATURES))
    batch["next", "action"] = torch.randn(3, 6, FEATURES)
    recurrence = Recurrence([net])
    with pytest.warns(UserWarning, match="reads the action") as caught:
        values = [general(net, batch, recurrence)[1] for _ in range(2)]
        assert recurrence.sequences(batch).unrolled(net) is None
    assert len(caught) == 1
    assert_close(values[0], net(batch["next"].copy().set("is_init", RAGGED))["value"])


@pytest.mark.parametrize("path", [general, fast])
def test_shuffled_transitions_get_one_warning(path):
    net, batch = network(), batch_of(torch.rand(64, 1) < 0.1)
    recurrence = Recurrence([net])
    path(net, batch, recurrence)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            path(net, batch[torch.randperm(64)], recurrence)
    (warning,) = caught
    assert "shuffled" in str(warning.message) and "'observation'" in str(warning.message)


def test_trajectory_ids_show_shuffling_where_observations_do_not():
    net, batch = network(), batch_of(marks("x......."))
    batch["collector", "traj_ids"] = torch.arange(8)[None]
    with pytest.warns(UserWarning, match="traj_ids"):
        general(net, batch)


def test_an_n_step_batch_is_not_taken_for_a_shuffled_one():
    net, batch = network(), batch_of(RAGGED)
    batch["next", "observation"] = batch["next", "observation"].roll(-2, 1)
    batch["steps_to_next_obs"] = torch.full((3, 6), 3)
    assert_close(fast(net, batch), general(net, batch))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_serves_the_copied_network(clone):
    net, batch = network(), batch_of(RAGGED)
    net, recurrence = clone((net, Recurrence([net])))
    assert_close(general(net, batch, recurrence), step_by_step(net, batch, "value"))


def test_networks_without_memory_need_nothing():
    assert not Recurrence([linear("a", "b")])
    assert Recurrence([linear("a", "b"), network()])
