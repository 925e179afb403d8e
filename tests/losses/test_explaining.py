"""`explain` names the path that a call takes, and the cause."""

from functools import partial

import pytest
import torch
from tensordict import lazy_stack
from tensordict.nn import set_skip_existing
from torchrl import objectives
from torchrl.modules import LSTMModule, ValueOperator
from torchrl.objectives.value import TD0Estimator

import rlnb
from rlnb.losses._explaining import _WORDS
from tests.losses.builders import (
    ACT,
    FAST,
    OBS,
    Custom,
    build,
    is_fast,
    make_batch,
    mlp,
    network,
    q_critic,
)
from tests.losses.test_mended import subclassed


def sac(*bodies, change=None, **options):
    loss = build(rlnb, "SACLoss", *bodies, **options)
    if change is not None:
        change(loss)
    return loss


def own_estimator(loss):
    loss.make_value_estimator(type("Own", (TD0Estimator,), {})(gamma=0.9, value_network=None))


def reads_a_goal(_):
    return [network("actor", mlp, {"goal": OBS}, ACT, ["action"]), q_critic()]


def reads_the_actor(networks):
    return [networks[0], q_critic(inputs={"loc": ACT})]


def replace(loss):
    loss.actor_loss = partial(loss.actor_loss)


# What `where` says, the loss, and what is done to its batch.
CAUSES = {
    "SACLoss": (lambda: build(objectives, "SACLoss"), None),
    "CQLLoss": (lambda: build(rlnb, "CQLLoss"), None),
    "DQNLoss": (lambda: build(subclassed("DQNLoss"), "DQNLoss"), None),
    "functional=True": (lambda: sac(functional=True), None),
    "actor_loss": (lambda: sac(change=replace), None),
    'set_vmap_randomness("same")': (
        lambda: sac(change=lambda x: x.set_vmap_randomness("same")),
        None,
    ),
    "value_estimator (Own)": (lambda: sac(change=own_estimator), None),
    "skip_done_states=True": (lambda: sac(skip_done_states=True), None),
    "value_network": (lambda: sac(edit=lambda nets: [*nets, ValueOperator(mlp(OBS, 1))]), None),
    "qvalue_network": (lambda: sac(edit=reads_the_actor), lambda b: with_entry(b, "loc", ACT)),
    "the batch (LazyStackedTensorDict)": (sac, lambda batch: lazy_stack(batch.unbind(0))),
    "the batch": (
        lambda: build(rlnb, "TD3Loss", edit=reads_a_goal),
        lambda batch: batch.set("goal", torch.ones(6, OBS)),
    ),
    "the recurrent networks": (lambda: sac(Custom, LSTMModule), None),
}


def with_entry(batch, key, size):
    return batch.update({key: torch.ones(6, size), ("next", key): torch.ones(6, size)})


@pytest.mark.parametrize("where", CAUSES)
def test_each_cause_of_the_general_path(where):
    make, prepare = CAUSES[where]
    loss = make()
    batch = (prepare or (lambda batch: batch))(make_batch(type(loss).__name__))
    explanation = rlnb.explain(loss, batch)
    assert not explanation.fast and not is_fast(loss, batch)
    assert explanation.reasons[0].where == where and explanation.reasons[0].cure


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("body", [mlp, LSTMModule])
def test_the_fast_path_and_no_side_effect(name, body):
    loss, batch = build(rlnb, name, body, body), make_batch(name)
    random_state, keys = torch.get_rng_state(), set(batch.keys(True))
    for explanation in (rlnb.explain(loss), rlnb.explain(loss, batch)):
        assert explanation.fast and not explanation.reasons
    assert torch.equal(torch.get_rng_state(), random_state) and set(batch.keys(True)) == keys
    with set_skip_existing(True):
        assert "set_skip_existing" in rlnb.explain(loss).reasons[0]


@pytest.mark.parametrize(("name", "fast"), [("SACLoss", True), ("REDQLoss", False)])
def test_a_layer_that_is_called_as_it_is_is_named(name, fast):
    explanation = rlnb.explain(build(rlnb, name, Custom))
    assert explanation.fast == fast
    assert explanation.reasons[-1].where == "qvalue_network.module (Custom)"


def test_a_recurrent_batch_without_marks():
    loss, batch = sac(LSTMModule), make_batch("SACLoss")
    assert rlnb.explain(loss, batch.exclude("is_init")).reasons[0].cure == _WORDS["sequences"][2]
    with pytest.raises(TypeError, match="a batch in a TensorDict, not a dict"):
        rlnb.explain(loss, batch.to_dict())
