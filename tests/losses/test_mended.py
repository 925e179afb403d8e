"""Inputs on which TorchRL, or a fast path, could be silently wrong."""

import copy
import math
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from torchrl import objectives
from torchrl.modules import (
    ConvNet,
    GRUModule,
    LSTMModule,
    MaskedCategorical,
    ProbabilisticActor,
    QValueModule,
    ValueOperator,
)
from torchrl.objectives import ValueEstimators
from torchrl.objectives.value import GAE

import rlnb
from tests.losses.builders import (
    ACT,
    ALL,
    FAST,
    OBS,
    Custom,
    assert_agree,
    assert_close,
    assert_train_alike,
    build,
    evaluate,
    gaussian_actor,
    is_fast,
    layered,
    make_batch,
    mlp,
    pair,
    with_targets_apart,
)


def subclassed(name):
    """A library whose loss takes the general path."""
    return type("library", (), {name: type(name, (getattr(rlnb, name),), {})})


class Checkpointed(Custom):
    reentrant = False

    def forward(self, *inputs):
        x = torch.cat(inputs, -1).requires_grad_()
        return checkpoint(self.body, x, use_reentrant=self.reentrant) * self.gain


class Reentrant(Checkpointed):
    reentrant = True


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("name", ["TD3Loss", "SACLoss", "IQLLoss"])
@pytest.mark.parametrize("critic", [Checkpointed, Reentrant])
def test_a_critic_cannot_read_its_weights_in_the_backward_pass(name, critic):
    with pytest.raises(RuntimeError, match=r"during the backward pass.*Remove the checkpoint"):
        evaluate(build(rlnb, name, critic), make_batch(name))


def test_a_network_that_has_its_own_weights_may_checkpoint():
    ours, theirs = (
        build(rlnb, "TD3Loss", mlp, Checkpointed),
        build(objectives, "TD3Loss", mlp, Custom),
    )
    assert_train_alike(ours, theirs, make_batch("TD3Loss"))


def test_a_critic_that_has_borrowed_weights_is_copied_as_any_other():
    loss = build(rlnb, "SACLoss", Custom)
    evaluate(loss, make_batch("SACLoss"))
    for copied in (copy.deepcopy(loss), pickle.loads(pickle.dumps(loss))):
        assert type(copied.qvalue_network.module._parameters) is dict
        assert_agree(copied, loss, make_batch("SACLoss"))


def clipped(method, *args, **kwargs):
    return method(*args, **kwargs).clamp(-0.1, 0.1)


def shifted(method, data, *args, **kwargs):
    return method(data.apply(lambda x: x + 1 if x.is_floating_point() else x), *args, **kwargs)


REPLACED = [
    *((name, lambda loss: loss.value_estimator, "value_estimate", clipped) for name in FAST),
    ("DQNLoss", lambda loss: loss.value_estimator, "_next_value", clipped),
    ("SACLoss", lambda loss: loss, "_alpha_loss", lambda call, log_prob: call(log_prob) + 1),
    ("SACLoss", lambda loss: loss, "_reduce_loss", clipped),
    ("SACLoss", lambda loss: loss, "_vmap_qnetworkN0", lambda call, x, p: call(x, p / 2)),
    ("SACLoss", lambda loss: loss.actor_network, "get_dist", shifted),
    ("DiscreteSACLoss", lambda loss: loss.actor_network, "get_dist_params", shifted),
    ("SACLoss", lambda loss: loss.actor_network[-1], "get_dist", shifted),
    ("SACLoss", lambda loss: loss.qvalue_network, "_call_module", clipped),
]


@pytest.mark.parametrize(("name", "owner", "method", "change"), REPLACED)
def test_a_method_replaced_on_an_object_is_called(name, owner, method, change):
    losses, batch = pair(name), make_batch(name)
    before = evaluate(losses[0], batch)
    for part in map(owner, losses):
        setattr(part, method, partial(change, getattr(part, method)))
    assert_agree(*losses, batch)
    with pytest.raises(AssertionError):
        assert_close(evaluate(losses[0], batch), before)
    assert rlnb.explain(losses[0]).reasons


@pytest.mark.parametrize("normalise", [parametrizations.spectral_norm, nn.utils.spectral_norm])
@pytest.mark.parametrize("options", [{}, {"deactivate_vmap": True}, {"num_chunks": 2}], ids=str)
def test_a_critic_with_state_moves_as_in_torchrls_estimator(normalise, options):
    results = []
    for convert in (rlnb.non_functional, lambda estimator: estimator):
        torch.manual_seed(0)
        critic = ValueOperator(normalise(nn.Linear(OBS, 8)), out_keys=["hidden"])
        [*critic.parameters()][-1].data.normal_()  # far from where the iteration has settled
        critic = TensorDictSequential(critic, ValueOperator(nn.Linear(8, 1), ["hidden"]))
        estimator = convert(GAE(gamma=0.9, lmbda=0.9, value_network=critic, **options))
        advantages = [estimator(make_batch("SACLoss"))["advantage"] for _ in range(2)]
        results.append([advantages, list(critic.buffers())])
    assert_close(*results)


FRESH = """
import os, sys
import rlnb
from torchrl import objectives
from tests.losses.builders import ALL, build, make_batch
def check(name):
    selected = []
    for library in (rlnb, objectives):
        loss = build(library, name)
        key = next(key for key in loss.out_keys if key.startswith("loss"))
        selected.append(set(loss.select_out_keys(key)(make_batch(name)).keys()))
    assert selected[0] == selected[1] and key in selected[0], name
for name in sys.argv[1:]:
    if not hasattr(os, "fork"):
        check(name)
    elif child := os.fork():  # each class is then the first that its process has built
        assert os.waitpid(child, 0)[1] == 0, name
    else:
        check(name)
        os._exit(0)
"""


def test_select_out_keys_before_torchrls_class_has_been_built(request):
    names = [name for name in ALL if name != "TransitiveQLoss"]  # which declares no out_keys
    command = [sys.executable, "-c", FRESH, *names]
    child = subprocess.run(command, capture_output=True, text=True, cwd=request.config.rootpath)
    assert child.returncode == 0, child.stderr


def assert_ignores_what_follows_the_end(loss, batch):
    lost, ended = batch.clone(), batch["next", "terminated"]
    lost["next", "observation"] = batch["next", "observation"].masked_fill(ended, torch.nan)
    batch["next", "observation"] = batch["next", "observation"].masked_fill(ended, 0)
    results = [evaluate(copy.deepcopy(loss), each) for each in (lost, batch)]
    for result in results:
        result.pop("next_state_value", None)  # a note of TD3's, not a loss
    assert_close(*results)
    loss(lost)
    assert lost["next", "observation"].isnan().any()


@pytest.mark.parametrize("name", sorted(set(ALL) - {"TransitiveQLoss"}))
def test_a_nan_after_a_terminal_step(name):
    assert_ignores_what_follows_the_end(build(rlnb, name), make_batch(name))


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("body", [LSTMModule, layered(partial(nn.BatchNorm1d, 5)), "λ", "subclass"])
def test_a_nan_after_a_terminal_step_does_not_spread(name, body):
    options = {"double_dqn": True} if name == "DQNLoss" else {}
    library = subclassed(name) if body == "subclass" else rlnb
    loss = build(library, name, *[] if isinstance(body, str) else [body, body], **options)
    if body == "λ":
        loss.make_value_estimator(ValueEstimators.TDLambda)
    assert_ignores_what_follows_the_end(loss, make_batch(name))


def constant(outputs, value):
    layer = nn.Linear(OBS, outputs)
    nn.init.zeros_(layer.weight), nn.init.constant_(layer.bias, value)
    return layer


def with_constant_critics(loss, value):
    for params in (loss.qvalue_network_params, loss.target_qvalue_network_params):
        for key, tensor in params.items(True, True):
            tensor.data.fill_(value if key[-1] == "bias" else 0)
    return loss


@pytest.mark.parametrize("library", [rlnb, subclassed("DiscreteSACLoss")])
def test_an_action_that_is_masked_adds_nothing(library):
    logits = TensorDictModule(constant(4, 0), ["observation"], ["logits"])
    actor = ProbabilisticActor(logits, ["logits", "mask"], distribution_class=MaskedCategorical)
    critic = TensorDictModule(constant(4, 0), ["observation"], ["action_value"])
    loss = library.DiscreteSACLoss(actor, critic, action_space="categorical", num_actions=4)
    batch = make_batch("DiscreteSACLoss").set("action", torch.zeros(6, dtype=torch.long))
    batch["mask"] = batch["next", "mask"] = torch.tensor([True, False, True, False]).repeat(6, 1)
    result = evaluate(with_constant_critics(with_targets_apart(loss), 0), batch)
    assert result["loss_actor"].item() == pytest.approx(-math.log(2))
    assert all(value.isfinite().all() for value in result.values())


@pytest.mark.parametrize("name", ["SACLoss", "DiscreteSACLoss"])
def test_a_truncated_step_bootstraps_when_done_states_are_skipped(name):
    loss = with_constant_critics(build(rlnb, name, skip_done_states=True, alpha_init=1e-9), 4)
    loss.make_value_estimator(gamma=0.5)
    batch = make_batch(name).set(("next", "reward"), torch.ones(6, 1))
    batch["next", "done"][2] = True
    assert_close(evaluate(loss, batch)["td_error"], torch.tensor([1.0, 1, 1, 1, 1, 3]))
    assert loss.tensor_keys.done == loss.value_estimator.tensor_keys.done == "done"
    if name == "SACLoss":  # here the action matters, which TorchRL sets to zero at such a step
        skipping, plain = (build(rlnb, name, skip_done_states=skip) for skip in (True, False))
        batch["next", "terminated"][:] = False
        assert_agree(skipping, plain, batch)
    else:  # with no observation to bootstrap from, the step is skipped as in TorchRL
        batch["next", "observation"] = batch["next", "observation"].clone()
        batch["next", "observation"][2] = torch.nan
        keys = set(batch["next"].keys())
        loss(batch)
        assert batch["td_error"][2].item() == pytest.approx(3) and set(batch["next"].keys()) == keys


@pytest.mark.parametrize("shape", [(6,), (2, 4), (2, 1, 3)])
@pytest.mark.parametrize("bare", [False, True])
def test_a_cnn_before_an_rnn_takes_the_fast_path(shape, bare):
    """The network of TorchRL's tutorial on recurrent DQN."""

    def edit(_, flatten_from):
        pooled = {"aggregator_class": nn.AdaptiveAvgPool2d, "aggregator_kwargs": {"output_size": 1}}
        cnn = ConvNet(1, num_cells=[2, OBS], kernel_sizes=1, squeeze_output=True, **pooled)
        if bare:  # this one counts the dimensions of the batch
            cnn = nn.Sequential(nn.Flatten(flatten_from), nn.Linear(2 * OBS, OBS))
        return [
            TensorDictSequential(
                TensorDictModule(cnn, ["pixels"], ["embed"]),
                GRUModule(input_size=OBS, hidden_size=4, in_key="embed", out_key="embed"),
                TensorDictModule(mlp(4, ACT), ["embed"], ["action_value"]),
                QValueModule(action_space="one_hot"),
            )
        ]

    batch = make_batch("DQNLoss", shape)
    for step in (batch, batch["next"]):
        step["pixels"] = step["observation"][..., None, None, :].expand(*shape, 1, 2, OBS)
    fast = build(rlnb, "DQNLoss", edit=partial(edit, flatten_from=len(shape)))
    general = build(subclassed("DQNLoss"), "DQNLoss", edit=partial(edit, flatten_from=-3))
    assert is_fast(fast, batch) and not rlnb.explain(fast, batch).reasons
    assert_agree(fast, general, batch)


@pytest.mark.parametrize("name", FAST)
def test_a_call_reads_no_value_in_python(name, monkeypatch):
    """Each read would make Python wait for a GPU, and a recorded update would have to check it."""
    bounds = {"low": -torch.ones(ACT), "high": 2 * torch.ones(ACT)}
    edit = (lambda nets: [gaussian_actor(**bounds), nets[1]]) if name == "SACLoss" else None
    loss, batch = build(rlnb, name, edit=edit), make_batch(name)
    loss(batch)
    for method in ("item", "tolist", "numpy", "__bool__"):
        monkeypatch.setattr(torch.Tensor, method, None)
    assert isinstance(loss(batch), TensorDict)


def test_a_loss_of_the_users_own_with_no_keys_or_a_locked_next():
    class Own(objectives.LossModule):
        def __init__(self):
            super().__init__()
            self.convert_to_functional(ValueOperator(mlp(OBS, 1)), "value_network")

        def forward(self, batch):
            return TensorDict(loss=self.value_network(batch)["state_value"].mean())

    batch = make_batch("IQLLoss")
    assert rlnb.non_functional(Own())(batch.copy())["loss"].isfinite()
    batch["next"].lock_()
    build(rlnb, "IQLLoss")(batch)
    assert "td_error" in batch
