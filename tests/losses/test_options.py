"""The four fast losses remain TorchRL's: each option gives the same numbers, on the fast path."""

import copy
import inspect
import warnings
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict, lazy_stack
from tensordict.nn import (
    CompositeDistribution,
    TensorDictModule,
    TensorDictSequential,
    set_skip_existing,
)
from torch import nn
from torchrl import objectives
from torchrl.data import Bounded
from torchrl.modules import (
    MLP,
    ActorValueOperator,
    IndependentNormal,
    MaskedCategorical,
    MultiAgentMLP,
    ProbabilisticActor,
    QValueActor,
    QValueModule,
    TanhNormal,
    ValueOperator,
)
from torchrl.objectives import ValueEstimators
from torchrl.objectives.value import TD0Estimator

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
    categorical_actor,
    evaluate,
    gaussian_actor,
    is_fast,
    make_batch,
    mlp,
    network,
    pair,
    q_critic,
    rename,
    share_a_trunk,
    tensors_of,
)

SOFT = ["SACLoss", "DiscreteSACLoss"]
ACTOR_CRITIC = [*SOFT, "TD3Loss"]

OPTIONS = [
    *((name, {"loss_function": kind}) for name in FAST for kind in ("l1", "l2", "smooth_l1")),
    *((name, {"num_qvalue_nets": size}) for name in ACTOR_CRITIC for size in (1, 5)),
    *((name, {"delay_qvalue": False}) for name in ACTOR_CRITIC),
    *((name, {"deactivate_vmap": True}) for name in ACTOR_CRITIC),
    *((name, {"fixed_alpha": True, "alpha_init": 0.2}) for name in SOFT),
    *((name, {"min_alpha": 0.1, "max_alpha": 0.5}) for name in SOFT),
    *((name, {"target_entropy": 0.3}) for name in SOFT),
    ("SACLoss", {"delay_actor": True}),
    ("TD3Loss", {"delay_actor": False}),
    ("TD3Loss", {"policy_noise": 2.0, "noise_clip": 0.9, "bounds": (-0.3, 0.4)}),
    ("TD3Loss", {"bounds": None, "action_spec": Bounded(-0.5, torch.tensor([0.1, 2.0]))}),
    ("DQNLoss", {"double_dqn": True}),
    ("DQNLoss", {"delay_value": False}),
]


def check(name, batch=None, *, fast=True, prepare=None, **options):
    ours, theirs = pair(name, **options)
    for loss in (ours, theirs) if prepare else ():
        prepare(loss)
    batch = make_batch(name) if batch is None else batch
    assert_train_alike(ours, theirs, batch)
    assert is_fast(ours, batch) == fast


@pytest.mark.parametrize(("name", "options"), OPTIONS, ids=str)
def test_constructor_options(name, options):
    check(name, **options)


@pytest.mark.parametrize("name", ALL)
def test_the_signature_is_torchrls_with_functional(name):
    *ours, added = inspect.signature(getattr(rlnb, name).__init__).parameters.values()
    assert ours == list(inspect.signature(getattr(objectives, name).__init__).parameters.values())
    assert (added.name, added.default) == ("functional", False)


@given(
    name=st.sampled_from(FAST),
    shape=st.lists(st.integers(1, 4), min_size=1, max_size=3),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    mask=st.sampled_from([None, ("collector", "mask"), "shifted_valid", "own"]),
    weighted=st.sampled_from([None, "auto", True, False]),
    body=st.sampled_from([mlp, Custom]),
)
def test_shapes_reductions_masks_and_priority_weights(name, shape, reduction, mask, weighted, body):
    batch, options = make_batch(name, shape), {"reduction": reduction}
    if name in SOFT:
        options["scalar_output_mode"] = "exclude"
    if mask is not None:
        batch[mask] = torch.arange(batch.numel()).view(shape) % 3 != 1
    if weighted is not None:
        batch["priority_weight"] = torch.linspace(0.1, 1, batch.numel()).view(shape)
        options["use_prioritized_weights"] = weighted
    ours, theirs = pair(name, body, body, **options)
    if mask == "own":
        ours.loss_mask_key = theirs.loss_mask_key = mask
    assert_agree(ours, theirs, batch)
    assert is_fast(ours, batch)


@pytest.mark.parametrize("name", SOFT)
def test_scalars_as_non_tensor_data(name):
    outputs = []
    for loss in pair(name, reduction="none", scalar_output_mode="non_tensor"):
        torch.manual_seed(0)
        output = loss(make_batch(name))
        outputs.append({key: output[key] for key in output.keys()})  # noqa: SIM118
    assert_close(*outputs)


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ValueEstimators.TD0, {"gamma": 0.5}),
        (ValueEstimators.TD0, {"average_rewards": True}),
        (ValueEstimators.TD1, {}),
        (ValueEstimators.TDLambda, {"lmbda": 0.7}),
        (ValueEstimators.TDLambda, {"vectorized": False, "time_dim": 0}),
    ],
    ids=str,
)
def test_value_estimators(name, kind, options):
    batch = make_batch(name, (3, 4))
    check(name, batch, prepare=lambda loss: loss.make_value_estimator(kind, **options))


@pytest.mark.parametrize("name", FAST)
def test_truncation_bootstraps_and_n_step_returns_discount(name):
    batch = make_batch(name)
    batch["next", "done"][2] = True
    check(name, batch)
    check(name, batch.clone().set("steps_to_next_obs", torch.arange(1, 7)))
    check(name, batch.exclude(("next", "terminated")))


@pytest.mark.parametrize("name", FAST)
def test_a_subclass_of_an_estimator_is_called(name):
    class Halved(TD0Estimator):
        def value_estimate(self, *args, **kwargs):
            return super().value_estimate(*args, **kwargs) / 2

    def prepare(loss):
        default = loss.value_estimator
        loss.make_value_estimator(Halved(gamma=0.9, value_network=default.value_network))
        loss.value_estimator.set_keys(value=default.tensor_keys.value)

    check(name, prepare=prepare, fast=False)


@pytest.mark.parametrize("name", ACTOR_CRITIC)
@pytest.mark.parametrize("nest", [lambda key: f"my_{key}", lambda key: ("agent", key)])
def test_set_keys(name, nest):
    value = "action_value" if name == "DiscreteSACLoss" else "state_action_value"
    keys = {key: nest(key) for key in ("action", value, "reward", "done", "terminated")}
    keys |= {"priority": nest("error"), "priority_weight": nest("weight")}
    batch = make_batch(name).set(nest("weight"), torch.linspace(0.1, 1, 6))
    for key in ("observation", "action"):
        batch.rename_key_(key, nest(key))
    for key in ("observation", "reward", "done", "terminated"):
        batch["next"].rename_key_(key, nest(key))

    def edit(networks):
        if name == "TD3Loss":  # a TanhModule names its buffers after its keys
            networks[0] = network("actor", mlp, {}, ACT, ["action"])
        rename(networks, keys | {"observation": nest("observation")})

    options = {"target_entropy": -1.0} if name in SOFT else {}
    check(name, batch, edit=edit, prepare=lambda loss: loss.set_keys(**keys), **options)


@pytest.mark.parametrize("double_dqn", [False, True])
@pytest.mark.parametrize("space", ["categorical", "one_hot"])
@pytest.mark.parametrize("masked", [False, True])
def test_dqn_with_nested_keys_action_spaces_and_masks(double_dqn, space, masked):
    keys = {key: ("agent", key) for key in ("action", "action_value", "value")}
    batch = make_batch("DQNLoss")
    action = batch.pop("action")
    batch[keys["action"]] = action if space == "one_hot" else action.argmax(-1)
    batch["mask"] = action.bool()
    batch["next", "mask"] = action.bool().flip(0)

    def edit(_):
        choose = QValueModule(
            action_space=space,
            action_value_key=keys["action_value"],
            action_mask_key="mask" if masked else None,
            out_keys=list(keys.values()),
        )
        body = TensorDictModule(mlp(OBS, ACT), ["observation"], [keys["action_value"]])
        return [TensorDictSequential(body, choose)]

    options = {"double_dqn": double_dqn, "action_space": space}
    check("DQNLoss", batch, edit=edit, prepare=lambda loss: loss.set_keys(**keys), **options)


def test_dqn_on_a_plain_module_with_lazy_layers():
    losses, batch = [], make_batch("DQNLoss")
    for library in (rlnb, objectives):
        torch.manual_seed(0)
        loss = library.DQNLoss(MLP(out_features=ACT, num_cells=[4]), action_space="one_hot")
        loss._has_update_associated["value_network"] = True
        losses.append(loss)
    for _ in range(2):
        assert_agree(*losses, batch)


def test_dqn_writes_the_td_error_in_place():
    batch = make_batch("DQNLoss").set("td_error", torch.zeros(6, 1))
    before = batch["td_error"]
    build(rlnb, "DQNLoss")(batch)
    assert batch["td_error"] is before and before.all() and not before.requires_grad


@pytest.mark.parametrize(
    "options",
    [
        {"low": -2.0, "high": 3.0},
        {"low": torch.tensor([-2.0, 0.0]), "high": torch.tensor([0.5, 4.0])},
        {"tanh_loc": True, "upscale": 2.0},
        {"safe_tanh": False},
    ],
    ids=str,
)
def test_sac_with_options_of_the_squashed_normal(options):
    check("SACLoss", edit=lambda networks: [gaussian_actor(**options), networks[1]])


def test_sac_refuses_an_empty_range_of_actions():
    loss = build(rlnb, "SACLoss", edit=lambda nets: [gaussian_actor(low=1.0, high=1.0), nets[1]])
    with pytest.raises(RuntimeError, match="high must be greater"):
        loss(make_batch("SACLoss"))


def test_sac_with_a_saturated_tanh_stays_finite_and_equal():
    batch = make_batch("SACLoss")

    def edit(networks):
        [*networks[0].parameters()][-1].data[:ACT] = torch.tensor([30.0, -30.0])

    check("SACLoss", batch, edit=edit)


@pytest.mark.parametrize("distribution", [IndependentNormal, TanhNormal])
@pytest.mark.parametrize(
    "keys", [{"scale": "b", "loc": "a"}, {"loc": ("p", "a"), "scale": ("p", "b")}], ids=str
)
def test_sac_with_other_distributions_and_keys(distribution, keys):
    def edit(networks):
        body = networks[0][0]
        rename([body], keys)
        return [ProbabilisticActor(body, keys, distribution_class=distribution), networks[1]]

    batch = make_batch("SACLoss")
    for key in keys.values():  # what a collector leaves in the batch
        batch[key] = torch.ones(6, ACT)
    check("SACLoss", batch, edit=edit, target_entropy=-2.0)


@pytest.mark.parametrize("trailing", [(), (1,)])
def test_discrete_sac_with_categorical_actions(trailing):
    batch = make_batch("DiscreteSACLoss")
    batch["action"] = batch["action"].argmax(-1).view(6, *trailing)

    def edit(networks):
        networks[0] = categorical_actor(distribution=torch.distributions.Categorical)

    check("DiscreteSACLoss", batch, edit=edit, action_space="categorical")


def test_discrete_sac_with_an_action_mask():
    batch = make_batch("DiscreteSACLoss")
    batch["action"] = batch["action"].argmax(-1)
    batch["mask"] = batch["next", "mask"] = torch.tensor([[True, False], [True, True]]).repeat(3, 1)

    def edit(networks):
        options = {"distribution_class": MaskedCategorical, "distribution_kwargs": {"neg_inf": -50}}
        networks[0] = ProbabilisticActor(networks[0][0], ["logits", "mask"], **options)

    check("DiscreteSACLoss", batch, edit=edit, action_space="categorical")


@pytest.mark.parametrize("name", ACTOR_CRITIC)
@pytest.mark.parametrize("separate_losses", [False, True])
def test_a_shared_trunk(name, separate_losses):
    check(name, edit=share_a_trunk, separate_losses=separate_losses)


@pytest.mark.parametrize("separate_losses", [False, True])
def test_a_state_dict_with_a_shared_trunk_loads(separate_losses):
    ours, theirs = pair("SACLoss", edit=share_a_trunk, separate_losses=separate_losses)
    for parameter in theirs.parameters():
        parameter.data.mul_(1.1)
    state = copy.deepcopy(theirs.state_dict())
    if separate_losses:
        with pytest.raises(RuntimeError, match="While copying the parameter"):
            theirs.load_state_dict(state)
    ours.load_state_dict(state)
    assert_train_alike(ours, theirs, make_batch("SACLoss"))


@pytest.mark.parametrize("name", ACTOR_CRITIC)
def test_subsequences_as_the_actor_and_the_critic(name):
    def edit(networks):
        actor, critic = networks
        actor = rlnb.select_subsequence(actor, out_keys=["action"])
        return [actor, rlnb.select_subsequence(TensorDictSequential(critic))]

    check(name, edit=edit, **{"target_entropy": -1.0} if name in SOFT else {})


def test_torchrls_operator_for_a_shared_trunk():
    def edit(networks):
        trunk = TensorDictModule(nn.Linear(OBS, OBS), ["observation"], ["hidden"])
        rename(networks, {"observation": "hidden"})
        operator = ActorValueOperator(trunk, *networks)
        return [operator.get_policy_operator(), operator.get_value_operator()]

    check("DiscreteSACLoss", edit=edit)


@pytest.mark.parametrize("name", ACTOR_CRITIC)
def test_a_list_of_critics(name):
    def edit(networks):
        if name == "DiscreteSACLoss":
            networks[1] = [network("critic", mlp, {}, ACT, ["action_value"]) for _ in range(2)]
        else:
            networks[1] = [q_critic(), q_critic()]

    check(name, edit=edit)


@pytest.mark.parametrize("name", ["SACLoss", "TD3Loss"])
def test_several_agents_behind_the_batch_dimensions(name):
    batch = make_batch(name, (4, 3))
    batch.batch_size = [4]
    check(name, batch)


@pytest.mark.parametrize("name", ["DiscreteSACLoss", "DQNLoss"])
@pytest.mark.parametrize("share_params", [False, True])
def test_a_multi_agent_network(name, share_params):
    def body(inputs, outputs):
        options = {"centralized": False, "share_params": share_params, "num_cells": 4, "depth": 1}
        return MultiAgentMLP(inputs, outputs, n_agents=3, **options)

    batch = make_batch(name, (4, 3))
    batch.batch_size = [4]
    check(name, batch, critic=body, actor=body, fast=False)


@pytest.mark.parametrize("name", FAST)
def test_double_precision(name):
    batch = make_batch(name).apply(lambda x: x.double() if x.is_floating_point() else x)
    check(name, batch, prepare=lambda loss: loss.double())


@pytest.mark.parametrize("name", FAST)
def test_autocast(name):
    results = []
    for loss in pair(name):
        with torch.autocast("cpu", torch.bfloat16):
            torch.manual_seed(0)
            results.append(loss(make_batch(name)).to_dict())
    torch.testing.assert_close(*results, atol=0.05, rtol=0.05, check_dtype=False)


@pytest.mark.parametrize("name", FAST)
def test_gradients_reach_an_encoder_outside_the_loss(name):
    gradients = []
    for loss in pair(name):
        batch = make_batch(name)
        observations = [
            batch[key].requires_grad_() for key in ("observation", ("next", "observation"))
        ]
        torch.manual_seed(0)
        output = loss(batch)
        sum(output[key] for key in output.keys() if key.startswith("loss")).backward()  # noqa: SIM118
        gradients.append([observation.grad for observation in observations])
    assert_close(*gradients)


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("updater", [objectives.SoftUpdate, rlnb.SoftUpdate])
def test_either_librarys_updater(name, updater):
    assert_train_alike(*pair(name), make_batch(name), steps=4, updater=updater)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("SACLoss", "actor_loss"),
        ("SACLoss", "qvalue_v2_loss"),
        ("DiscreteSACLoss", "actor_loss"),
        ("DiscreteSACLoss", "qvalue_loss"),
        ("TD3Loss", "actor_loss"),
        ("TD3Loss", "value_loss"),
    ],
)
def test_each_term_alone(name, method):
    results = []
    for loss in pair(name):
        torch.manual_seed(0)
        value, notes = getattr(loss, method)(tensordict=make_batch(name))
        value.backward()
        results.append([value, notes, {key: p.grad for key, p in loss.named_parameters()}])
    assert_close(*results)


@pytest.mark.parametrize("name", [*FAST, "IQLLoss"])
def test_a_call_with_keywords(name):
    keywords, results = make_batch(name).exclude("is_init", ("next", "is_init")), []
    for loss in pair(name):
        torch.manual_seed(0)
        results.append(loss(**keywords.flatten_keys("_")))
    assert_close(*results)


@pytest.mark.parametrize("name", ALL)
def test_state_dicts_load_both_ways(name):
    batch = make_batch(name)
    for source, destination in (pair(name), pair(name)[::-1]):
        evaluate(source, batch), evaluate(destination, batch)
        for parameter in source.parameters():
            parameter.data.mul_(1.1)
        destination.load_state_dict(source.state_dict())
        assert_close(tensors_of(destination), tensors_of(source))
        assert_agree(source, destination, batch)


@pytest.mark.parametrize("name", FAST)
def test_the_batch_gains_the_td_error_and_nothing_else(name):
    batch = make_batch(name)
    before = batch.clone()
    build(rlnb, name)(batch)
    assert (batch.exclude("td_error") == before).all() and "td_error" in batch


@pytest.mark.parametrize("name", FAST)
def test_a_locked_batch_is_not_written_to(name):
    batch = make_batch(name).lock_()
    with pytest.raises(RuntimeError, match="locked"):
        build(rlnb, name)(batch)
    assert "td_error" not in batch


def test_an_unreduced_dqn_loss_outlives_the_next_call():
    loss, batch = build(rlnb, "DQNLoss", reduction="none"), make_batch("DQNLoss")
    first = loss(batch)["loss"]
    before = first.clone()
    batch["next", "reward"] += 1
    loss(batch)
    assert torch.equal(first, before)


class TestGeneralPath:
    """What the fast path does not cover is never ignored."""

    @pytest.mark.parametrize("name", SOFT)
    def test_skip_done_states(self, name):
        check(name, skip_done_states=True, fast=False)

    def test_sac_with_a_value_network(self):
        check("SACLoss", edit=lambda nets: [*nets, ValueOperator(mlp(OBS, 1))], fast=False)

    @pytest.mark.parametrize("name", FAST)
    def test_a_lazy_stack(self, name):
        check(name, lazy_stack(make_batch(name).unbind(0)), fast=False)

    @pytest.mark.parametrize("name", FAST)
    def test_functional_can_be_switched_at_any_time(self, name):
        ours, theirs = pair(name)
        for functional in (True, False, True):
            ours.functional = functional
            assert_agree(ours, theirs, make_batch(name))
            assert is_fast(ours, make_batch(name)) != functional

    def test_a_critic_that_reads_what_the_actor_wrote(self):
        def edit(networks):
            networks[1] = q_critic(inputs={"raw": ACT})

        batch = make_batch("TD3Loss").set("raw", torch.ones(6, ACT))
        check("TD3Loss", batch, edit=edit, fast=False)

    def test_td3_with_a_goal_at_the_root_alone(self):
        def edit(_):
            inputs = {"goal": OBS}
            return [network("actor", mlp, inputs, ACT, ["action"]), q_critic(inputs=inputs)]

        batch = make_batch("TD3Loss").set("goal", torch.randn(6, OBS))
        check("TD3Loss", batch, edit=edit, fast=False)

    def test_sac_with_a_composite_action(self):
        def edit(networks):
            body = networks[0][0]
            rename([body], {key: ("params", "arm", key) for key in ("loc", "scale")})
            rename(networks[1:], {"action": ("action", "arm")})
            options = {"distribution_class": CompositeDistribution}
            options["distribution_kwargs"] = {"distribution_map": {"arm": TanhNormal}}
            networks[0] = ProbabilisticActor(body, ["params"], ["action"], **options)

        batch = make_batch("SACLoss")
        batch["action"] = TensorDict({"arm": batch["action"]}, [6])
        check("SACLoss", batch, edit=edit, target_entropy=-2.0, fast=False)

    def test_skip_existing(self):
        batch = make_batch("DiscreteSACLoss").set("action_value", torch.ones(6, ACT))
        with set_skip_existing(True):
            check("DiscreteSACLoss", batch, fast=False)

    @pytest.mark.parametrize("name", ACTOR_CRITIC)
    def test_a_method_replaced_on_the_object(self, name):
        def doubled(original, batch):
            value, notes = original(batch)
            return 2 * value, notes

        ours, theirs = pair(name)
        for loss in (ours, theirs):
            loss.actor_loss = partial(doubled, loss.actor_loss)
        assert_agree(ours, theirs, make_batch(name))

    @pytest.mark.parametrize("converted", [False, True])
    def test_a_subclass_that_overrides_a_step(self, converted):
        def subclass(base):
            class Shifted(base):
                def _compute_target_v2(self, batch):
                    return super()._compute_target_v2(batch) + 1

            return type("library", (), {"SACLoss": Shifted})

        ours = build(subclass(objectives.SACLoss if converted else rlnb.SACLoss), "SACLoss")
        theirs = build(subclass(objectives.SACLoss), "SACLoss")
        assert_train_alike(rlnb.non_functional(ours), theirs, make_batch("SACLoss"))

    @pytest.mark.parametrize("converted", [False, True])
    def test_a_subclass_that_builds_its_own_ensemble_call(self, converted):
        def subclass(base):
            class Halved(base):
                def _make_vmap(self):
                    super()._make_vmap()
                    call = self._vmap_qnetworkN0
                    self._vmap_qnetworkN0 = lambda data, params: call(data, params / 2)

            return type("library", (), {"SACLoss": Halved})

        ours = build(subclass(objectives.SACLoss if converted else rlnb.SACLoss), "SACLoss")
        theirs = build(subclass(objectives.SACLoss), "SACLoss")
        assert_agree(rlnb.non_functional(ours), theirs, make_batch("SACLoss"))


class TestBadInput:
    @pytest.mark.parametrize("name", FAST)
    @pytest.mark.parametrize("key", ["observation", "action"])
    def test_a_missing_entry_is_named(self, name, key):
        batch = make_batch(name).exclude(key)
        with pytest.raises(KeyError, match=key):
            build(rlnb, name)(batch)
        assert "td_error" not in batch

    @pytest.mark.parametrize("name", FAST)
    def test_a_missing_reward_is_named(self, name):
        with pytest.raises(KeyError, match="reward"):
            build(rlnb, name)(make_batch(name).exclude(("next", "reward")))

    @pytest.mark.parametrize("name", FAST)
    def test_a_reward_without_its_last_dimension_is_not_broadcast(self, name):
        batch = make_batch(name)
        batch["next", "reward"] = batch["next", "reward"].squeeze(-1)
        with pytest.raises(RuntimeError, match="shape"):
            build(rlnb, name)(batch)

    def test_a_critic_that_writes_another_key(self):
        loss = build(rlnb, "SACLoss", edit=lambda nets: rename(nets, {"state_action_value": "q"}))
        with pytest.raises(KeyError, match=r"state_action_value.*set_keys"):
            loss(make_batch("SACLoss"))

    def test_an_actor_and_a_critic_that_count_other_actions(self):
        def edit(networks):
            networks[1] = network("critic", mlp, {}, 1, ["action_value"])

        with pytest.raises(RuntimeError, match="shape mismatch"):
            build(rlnb, "DiscreteSACLoss", edit=edit)(make_batch("DiscreteSACLoss"))

    def test_functional_is_a_bool(self):
        with pytest.raises(TypeError, match="True or False"):
            build(rlnb, "SACLoss", functional="no")

    def test_a_loss_without_an_updater_warns_as_torchrls_does(self):
        loss = rlnb.DQNLoss(
            QValueActor(nn.Linear(OBS, ACT), action_space="one_hot"), action_space="one_hot"
        )
        with pytest.warns(UserWarning, match="No target network updater"):
            loss(make_batch("DQNLoss"))
        rlnb.SoftUpdate(loss, tau=0.1)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert isinstance(loss(make_batch("DQNLoss")), TensorDict)


@pytest.mark.parametrize("name", FAST)
def test_autocast_agrees_to_its_precision(name):
    outputs = []
    for loss in pair(name):
        torch.manual_seed(0)
        with torch.autocast("cpu"):
            outputs.append(loss(make_batch(name)).to_dict())
    torch.testing.assert_close(*outputs, atol=0.02, rtol=0.02, check_dtype=False)


@pytest.mark.parametrize("name", FAST)
def test_only_the_actors_loss_can_do_without_next(name):
    loss, batch = build(rlnb, name), make_batch(name).exclude("next")
    with pytest.raises(KeyError, match="no 'next'"):
        loss(batch)
    assert name == "DQNLoss" or loss.actor_loss(batch)[0].isfinite().all()
