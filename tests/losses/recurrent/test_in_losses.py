"""Sequences through real losses: no leak between slices, true histories, and the two warnings."""

import copy
import pickle
import warnings
from functools import partial

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import objectives
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import Compose, GymEnv, InitTracker, TransformedEnv
from torchrl.modules import GRUModule, LSTMModule, QValueActor, set_recurrent_mode
from torchrl.objectives.value import GAE, TD0Estimator, TDLambdaEstimator

import rlnb
from tests.losses.builders import (
    ACT,
    ALL,
    DISCRETE,
    FAST,
    assert_close,
    build,
    categorical_actor,
    evaluate,
    mlp,
)
from tests.losses.builders import network as named_network
from tests.losses.recurrent.reference import (
    FEATURES,
    HIDDEN,
    batch_of,
    linear,
    marks,
    network,
    rnn,
    step_by_step,
    with_true_histories,
)

pytestmark = pytest.mark.filterwarnings("error:The (batch looks|target cannot)")
RAGGED, WHOLE = marks("x..x..", "..xx..", "......"), marks("x...", "x...")
# Its batches are (state, subgoal, goal) records, which have no history.
ON_SEQUENCES = [name for name in ALL if name != "TransitiveQLoss"]


def batch_for(name, is_init):
    action = torch.randn(*is_init.shape[:-1], ACT).tanh()
    if name in DISCRETE:
        action = nn.functional.one_hot(action.argmax(-1), ACT)
    return batch_of(is_init, action)


def replaying(name, batch, critic, actor, **options):
    edit = partial(with_true_histories, batch=batch)
    return build(objectives, name, critic, actor, edit=edit, **options)


def on_general_path(loss):
    """A subclass may have changed any step, so rlnb runs TorchRL's own code for it."""
    loss.__class__ = type("Subclass", (type(loss),), {})
    return loss


both_paths = pytest.mark.parametrize(
    "path", [lambda loss: loss, on_general_path], ids=["fast", "general"]
)


@pytest.mark.parametrize("critic, actor", [(LSTMModule, GRUModule), (GRUModule, mlp)])
@pytest.mark.parametrize("name", ON_SEQUENCES)
def test_every_loss_matches_replaying_each_episode(name, critic, actor):
    batch = batch_for(name, RAGGED)
    expected = evaluate(replaying(name, batch, critic, actor), batch)
    assert_close(evaluate(build(rlnb, name, critic, actor), batch), expected)


@both_paths
@pytest.mark.parametrize("is_init", [WHOLE, RAGGED.flatten(0, 1)], ids=["whole", "flat"])
@pytest.mark.parametrize("name", FAST)
def test_both_paths_match_replaying_each_episode(name, is_init, path):
    batch = batch_for(name, is_init)
    options = {"double_dqn": True} if name == "DQNLoss" else {}
    expected = evaluate(replaying(name, batch, LSTMModule, LSTMModule, **options), batch)
    loss = path(build(rlnb, name, LSTMModule, LSTMModule, **options))
    assert_close(evaluate(loss, batch), expected)


def test_torchrl_itself_misses_the_first_observation():
    batch = batch_for("DQNLoss", WHOLE)
    expected = evaluate(replaying("DQNLoss", batch, LSTMModule, mlp), batch)["td_error"]
    actual = evaluate(build(objectives, "DQNLoss", LSTMModule), batch)["td_error"]
    assert (actual - expected).abs().max() > 1e-3


@pytest.mark.parametrize(
    "make",
    [
        partial(GAE, lmbda=0.9),
        partial(GAE, lmbda=0.9, shifted=True, shifted_budget=3),
        TD0Estimator,
        partial(TDLambdaEstimator, lmbda=0.5),
    ],
)
def test_value_estimators_see_the_true_history(make):
    net, batch = network(out_key="state_value"), batch_of(RAGGED)
    given = batch.copy()
    given["state_value"], given["next", "state_value"] = step_by_step(net, batch, "state_value")
    expected = make(gamma=0.9, value_network=None)(given)["advantage"]
    with set_recurrent_mode(True):
        actual = rlnb.non_functional(make(gamma=0.9, value_network=net))(batch)["advantage"]
    assert_close(actual, expected)


def test_ppos_own_advantage_sees_the_true_history():
    batch = batch_for("DQNLoss", RAGGED).set("action_log_prob", torch.full((3, 6), -0.7))

    def make(edit):
        torch.manual_seed(1)
        networks = (
            categorical_actor(GRUModule),
            named_network("critic", LSTMModule, {}, 1, ["state_value"]),
        )
        edit(networks)
        return objectives.ClipPPOLoss(*networks)

    expected = evaluate(make(partial(with_true_histories, batch=batch)), batch)
    assert_close(evaluate(rlnb.non_functional(make(lambda _: None)), batch), expected)


def dqn(library, net):
    loss = library.DQNLoss(QValueActor(net, action_space="categorical"), action_space="categorical")
    objectives.SoftUpdate(loss, tau=0.1)
    return loss


def slices(net, stored, buffer_class=TensorDictReplayBuffer):
    """Four slices of five steps from long episodes, flat, as a SliceSampler returns them."""
    episodes = batch_of(marks(*["x" + "." * 19] * 3))
    episodes["collector", "traj_ids"] = torch.arange(3)[:, None].expand(3, 20)
    keys = net[1].in_keys[1:-1] if stored else ()
    states = {key: step_by_step(net, episodes, ("next", key))[0].detach() for key in keys}
    for key, after in states.items():
        episodes[key] = after.roll(1, 1) * ~episodes["is_init"].unsqueeze(-1)
        episodes["next", key] = after
    sampler = SliceSampler(slice_len=5, traj_key=("collector", "traj_ids"))
    buffer = buffer_class(storage=LazyTensorStorage(60), sampler=sampler, batch_size=20)
    buffer.extend(episodes.flatten())
    return buffer.sample()


def td_errors(loss, batch):
    batch = batch.clone()
    loss(batch)
    return batch["td_error"].flatten()


def with_first_slice_changed(batch):
    changed = batch.clone()
    changed["next", "observation"][4] += 5
    return changed


@both_paths
@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_slices_match_acting_step_by_step_and_do_not_leak(kind, stored, path):
    net = network(kind, "action_value", ACT)
    batch = slices(net, stored)
    q, next_q = step_by_step(net, batch, "action_value")
    target = batch["next", "reward"].squeeze(-1) + 0.99 * next_q.amax(-1)
    expected = (q[range(20), batch["action"]] - target).square()

    loss = path(dqn(rlnb, net))
    before, after = td_errors(loss, batch), td_errors(loss, with_first_slice_changed(batch))
    assert_close(before, expected.detach())
    assert after[4] != before[4] and torch.equal(after[5:], before[5:])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_collectors_batch_with_resets_matches_acting_step_by_step():
    encoder = linear("observation", "embedding", (4, HIDDEN))
    net = TensorDictSequential(encoder, *list(network("lstm", "action_value", ACT))[1:])
    loss = dqn(rlnb, net)
    env = GymEnv("CartPole-v1", categorical_action_encoding=True)
    env = TransformedEnv(env, Compose(InitTracker(), net[1].make_tensordict_primer()))
    env.set_seed(0)
    collector = iter(Collector(env, loss.value_network, frames_per_batch=35))
    next(collector)
    batch = next(collector)
    assert batch["is_init"].sum() > 1 and not batch["is_init"][0]

    q, next_q = step_by_step(net, batch, "action_value")
    going_on = ~batch["next", "terminated"].squeeze(-1)
    target = batch["next", "reward"].squeeze(-1) + 0.99 * going_on * next_q.amax(-1)
    assert_close(td_errors(loss, batch), (q[range(35), batch["action"]] - target).square().detach())


def test_torchrl_itself_leaks_between_slices():
    net = network("lstm", "action_value", ACT)
    loss, batch = dqn(objectives, net), slices(net, stored=True)
    moved = td_errors(loss, with_first_slice_changed(batch)) - td_errors(loss, batch)
    assert moved[5:].abs().max() > 1e-3


@pytest.mark.parametrize("name", ["SACLoss", "DiscreteSACLoss", "TD3Loss", "IQLLoss", "CrossQLoss"])
def test_no_actor_critic_leaks_between_slices(name):
    loss = build(rlnb, name, LSTMModule, GRUModule)
    batch = batch_for(name, marks("x....x....x....")[0])
    before, after = (
        evaluate(loss, b)["td_error"] for b in (batch, with_first_slice_changed(batch))
    )
    assert_close(after[5:], before[5:])


def warnings_of(loss, batches):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for batch in batches:
            loss(batch.clone())
    return [str(warning.message) for warning in caught]


@both_paths
@pytest.mark.parametrize("name", ["SACLoss", "TD3Loss"])
def test_a_critic_whose_rnn_reads_the_action_gets_one_warning(name, path):
    def edit(networks):
        mix = TensorDictModule(
            mlp(FEATURES + ACT, HIDDEN), ["observation", "action"], ["embedding"]
        )
        head = linear("memory", "state_action_value", (HIDDEN, 1))
        return [networks[0], TensorDictSequential(mix, rnn(), head)]

    loss = path(build(rlnb, name, actor=GRUModule, edit=edit))
    (message,) = warnings_of(loss, [batch_for(name, RAGGED)] * 2)
    assert "reads the action" in message


@both_paths
@pytest.mark.parametrize("name", FAST)
def test_shuffled_transitions_get_one_warning(name, path):
    loss = path(build(rlnb, name, LSTMModule))
    batch = batch_for(name, torch.rand(40, 1) < 0.1)
    assert warnings_of(loss, [batch]) == []
    (message,) = warnings_of(loss, [batch[torch.randperm(40)] for _ in range(2)])
    assert "shuffled" in message


def test_slices_that_the_buffer_does_not_mark_get_one_warning():
    net = network("lstm", "action_value", ACT)
    loss, batch = dqn(rlnb, net), slices(net, stored=True, buffer_class=ReplayBuffer)
    (message,) = warnings_of(loss, [batch] * 2)
    assert "unmarked slices" in message and "traj_ids" in message


def test_single_steps_with_stored_states_are_the_cure_for_shuffling():
    net = network("lstm", "action_value", ACT)
    loss, batch, order = dqn(rlnb, net), slices(net, stored=True), torch.randperm(20)
    assert_close(td_errors(loss, batch[order].unsqueeze(-1)), td_errors(loss, batch)[order])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda loss: pickle.loads(pickle.dumps(loss))])
@pytest.mark.parametrize("name", ["DiscreteSACLoss", "IQLLoss"])
def test_a_copy_of_a_recurrent_loss_has_the_same_histories(name, clone):
    loss, batch = build(rlnb, name, LSTMModule, GRUModule), batch_for(name, RAGGED)
    expected = evaluate(loss, batch)
    assert_close(evaluate(clone(loss), batch), expected)


def test_torch_compile_gives_the_same_loss():
    loss, batch = build(rlnb, "DQNLoss", LSTMModule), batch_for("DQNLoss", RAGGED)
    expected = loss(batch.clone())["loss"]
    assert_close(torch.compile(loss, backend="eager")(batch.clone())["loss"], expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@both_paths
@pytest.mark.parametrize("cell", [LSTMModule, GRUModule])
@pytest.mark.parametrize("is_init", [WHOLE, RAGGED], ids=["whole", "ragged"])
@pytest.mark.filterwarnings("ignore:RNN module weights are not part")
def test_cudnn_matches_replaying_each_episode(is_init, cell, path):
    name = "DiscreteSACLoss"
    batch = batch_for(name, is_init)
    expected = evaluate(replaying(name, batch, cell, cell), batch)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual = evaluate(path(build(rlnb, name, cell, cell)).cuda(), batch.cuda())
    assert_close({key: value.cpu() for key, value in actual.items()}, expected)
