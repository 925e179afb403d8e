"""Value estimators, alone and inside the on-policy losses."""

import copy
import pickle
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl import objectives
from torchrl.modules import GRUModule, LSTMModule, set_recurrent_mode
from torchrl.objectives import ValueEstimators
from torchrl.objectives.value import GAE, TD0Estimator, TD1Estimator, TDLambdaEstimator, VTrace

import rlnb
from tests.losses.builders import (
    Custom,
    Fused,
    Stepped,
    assert_agree,
    assert_close,
    assert_train_alike,
    counting,
    deterministic_actor,
    gaussian_actor,
    layered,
    make_batch,
    mlp,
    network,
    q_critic,
    with_targets_apart,
)

ESTIMATORS = {
    "TD0": partial(TD0Estimator, gamma=0.9),
    "TD1": partial(TD1Estimator, gamma=0.9),
    "TDLambda": partial(TDLambdaEstimator, gamma=0.9, lmbda=0.8),
    "GAE": partial(GAE, gamma=0.9, lmbda=0.8),
}
ON_POLICY = ["PPOLoss", "ClipPPOLoss", "KLPENPPOLoss", "A2CLoss", "ReinforceLoss"]


def critic(body):
    torch.manual_seed(1)
    return network("critic", body, {}, 1, ["state_value"])


def steps(**options):
    batch = make_batch("PPOLoss", (4, 5), **options).refine_names(None, "time")
    batch["loc"], batch["scale"] = batch["action"] * 0, batch["action"] * 0 + 1
    return batch.set("action_log_prob", torch.full(batch.shape, -1.0))


def estimate(estimator, batch, **options):
    torch.manual_seed(0)
    return estimator(batch.clone(), **options).to_dict()


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize(
    "options",
    [{}, {"differentiable": True}, {"shifted": True}, {"num_chunks": 3}, {"value_chunk_size": 3}],
    ids=str,
)
@pytest.mark.parametrize("body", [mlp, Custom])
def test_an_estimator_writes_what_torchrls_does(name, options, body):
    ours, theirs = (ESTIMATORS[name](value_network=critic(body), **options) for _ in range(2))
    assert rlnb.non_functional(ours) is ours and isinstance(ours, type(theirs))
    assert_close(estimate(ours, steps()), estimate(theirs, steps()))
    assert_close(ours.value_estimate(steps()), theirs.value_estimate(steps()))


@pytest.mark.parametrize("name", [*ESTIMATORS, "VTrace"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_fused_rnn_works_after_the_conversion(name, kind):
    make = ESTIMATORS.get(name, partial(VTrace, gamma=0.9, actor_network=gaussian_actor()))
    fused = make(value_network=critic(partial(Fused, kind=kind)))
    with pytest.raises(RuntimeError, match="Batching rule not implemented"):
        copy.deepcopy(fused)(steps())
    stepped = make(value_network=critic(partial(Stepped, kind=kind)))
    assert_close(estimate(rlnb.non_functional(fused), steps()), estimate(stepped, steps()))


@pytest.mark.parametrize("kind", [LSTMModule, GRUModule])
@pytest.mark.parametrize("recurrent_mode", [False, True])
def test_recurrent_modules_equal_torchrls_loop(kind, recurrent_mode):
    ours = rlnb.non_functional(ESTIMATORS["GAE"](value_network=critic(kind)))
    theirs = ESTIMATORS["GAE"](value_network=critic(kind), deactivate_vmap=True)
    with set_recurrent_mode(recurrent_mode):
        assert_close(estimate(ours, steps(states=True)), estimate(theirs, steps(states=True)))


@pytest.mark.parametrize("body", [mlp, Custom])
def test_given_parameters_for_the_root_and_for_next(body):
    ours, theirs = (ESTIMATORS["GAE"](value_network=critic(body)) for _ in range(2))
    params = TensorDict.from_module(ours.value_network).detach() * 2
    options = {"params": params, "target_params": params * 0.3}
    rlnb.non_functional(ours)
    assert_close(estimate(ours, steps(), **options), estimate(theirs, steps(), **options))
    with pytest.raises(ValueError, match="both params and target_params"):
        ours(steps(), target_params=params)


def test_skip_existing_keeps_the_values_in_the_batch():
    batch = steps()
    batch["state_value"] = batch["next", "state_value"] = torch.ones(4, 5, 1)
    ours, theirs = (ESTIMATORS["GAE"](value_network=critic(mlp), skip_existing=True) for _ in "ab")
    assert_close(estimate(rlnb.non_functional(ours), batch), estimate(theirs, batch))


def test_a_nan_for_an_observation_that_was_not_kept():
    batch = steps().clone()
    batch["next", "observation"][:, -1] = torch.nan
    ours, theirs = (ESTIMATORS["GAE"](value_network=critic(mlp)) for _ in range(2))
    advantage = rlnb.non_functional(ours)(batch.clone())["advantage"]
    assert_close(advantage, theirs(batch.clone())["advantage"])


def test_a_frozen_layer_stays_frozen():
    value_network = critic(mlp)
    value_network.module[-1].requires_grad_(False)
    before = [parameter.requires_grad for parameter in value_network.parameters()]
    rlnb.non_functional(ESTIMATORS["GAE"](value_network=value_network))(steps())
    assert [parameter.requires_grad for parameter in value_network.parameters()] == before


def test_eval_reaches_the_value_network():
    estimator = rlnb.non_functional(ESTIMATORS["GAE"](value_network=critic(layered(nn.Dropout))))
    estimator.eval()
    assert torch.equal(estimator(steps())["advantage"], estimator(steps())["advantage"])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_an_estimator_or_of_ppo(duplicate):
    estimator = rlnb.non_functional(ESTIMATORS["GAE"](value_network=critic(Fused)))
    assert_close(estimate(duplicate(estimator), steps()), estimate(estimator, steps()))
    loss = rlnb.non_functional(on_policy("ClipPPOLoss", Fused))
    loss(steps())
    assert_train_alike(duplicate(loss), on_policy("ClipPPOLoss", Stepped), steps())


def on_policy(name, body, **options):
    value_network = critic(body)
    return getattr(objectives, name)(gaussian_actor(), value_network, **options)


@pytest.mark.parametrize("name", ON_POLICY)
@pytest.mark.parametrize("functional", [True, False])
def test_a_fused_rnn_in_a_losss_own_advantage(name, functional):
    ours = rlnb.non_functional(on_policy(name, Fused, functional=functional))
    assert ours.functional is functional  # to these losses it says where the weights are
    assert_train_alike(ours, on_policy(name, Stepped, functional=functional), steps())


@pytest.mark.parametrize("kind", [LSTMModule, GRUModule])
@pytest.mark.parametrize("built", ["before", "after", "at first use"])
def test_ppo_with_recurrent_modules_whenever_its_estimator_is_built(kind, built):
    ours, theirs = on_policy("ClipPPOLoss", kind), on_policy("ClipPPOLoss", kind)
    theirs.make_value_estimator(ValueEstimators.GAE, deactivate_vmap=True)
    if built == "before":
        ours.make_value_estimator(ValueEstimators.GAE)
    rlnb.non_functional(ours)
    if built == "after":
        ours.make_value_estimator(ValueEstimators.GAE)
    with counting(torch._functorch.vmap, "_flat_vmap") as maps:
        assert_agree(ours, theirs, steps(states=True))
    assert not maps


@pytest.mark.parametrize("body", [mlp, Fused])
def test_a_loss_that_rlnb_has_no_class_for(body):
    def ddpg():
        torch.manual_seed(1)
        return with_targets_apart(objectives.DDPGLoss(deterministic_actor(), q_critic(body)))

    ours = rlnb.non_functional(ddpg())
    assert isinstance(ours, objectives.DDPGLoss) and not ours.functional
    assert_train_alike(ours, ddpg(), make_batch("DDPGLoss"))
