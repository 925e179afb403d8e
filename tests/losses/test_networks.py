"""Layers that rlnb runs as functions, layers that it calls, and how often it calls them."""

from functools import partial

import pytest
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import (
    NormalParamExtractor,
    TensorDictModule,
    TensorDictSequential,
)
from torch import nn
from torch.nn.utils import parametrizations
from torchrl import objectives
from torchrl.data import Bounded
from torchrl.modules import (
    MLP,
    BatchRenorm1d,
    ConvNet,
    GRUModule,
    LSTMModule,
    NoisyLinear,
    QValueActor,
    SafeModule,
    TanhModule,
)

import rlnb
from rlnb.networks._rules import ACTIVATIONS
from tests.losses.builders import (
    ACT,
    ALL,
    FAST,
    OBS,
    WIDTH,
    Custom,
    assert_agree,
    assert_close,
    assert_train_alike,
    build,
    counting,
    evaluate,
    is_fast,
    layered,
    make_batch,
    mlp,
    network,
    pair,
)

LAYERS = {
    "layer norm": partial(nn.LayerNorm, WIDTH),
    "layer norm without bias": partial(nn.LayerNorm, WIDTH, bias=False),
    "layer norm without weights": partial(nn.LayerNorm, WIDTH, elementwise_affine=False),
    "no bias": partial(nn.Linear, WIDTH, WIDTH, bias=False),
    "in place": partial(nn.ReLU, inplace=True),
    "nested": lambda: nn.Sequential(nn.Sequential(nn.Linear(WIDTH, WIDTH)), nn.Tanh()),
    "one layer twice": lambda: nn.Sequential(*[nn.Linear(WIDTH, WIDTH), nn.Tanh()] * 2),
    "an activation with a weight": nn.PReLU,
    "softmax over the batch": partial(nn.Softmax, 0),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    "noisy": partial(NoisyLinear, WIDTH, WIDTH, use_exploration_type=False),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(activation):
    body = partial(mlp, activation_class=activation)
    assert_agree(*pair("SACLoss", body, body), make_batch("SACLoss", (2, 3)))


@pytest.mark.filterwarnings("ignore:There is a performance drop")  # from vmap
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("name", ["SACLoss", "DQNLoss", "REDQLoss"])
def test_each_layer(name, layer):
    body = layered(LAYERS[layer])
    assert_train_alike(*pair(name, body, body), make_batch(name, (2, 3)))


@pytest.mark.parametrize("name", [*FAST, "CrossQLoss", "IQLLoss"])
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, BatchRenorm1d])
def test_running_statistics_move_as_in_torchrl(name, norm):
    body = layered(partial(norm, WIDTH))
    options = {} if name == "DQNLoss" else {"deactivate_vmap": True}
    ours, theirs = pair(name, body, body, **options)
    assert_train_alike(ours, theirs, make_batch(name))
    means = [value for key, value in ours.named_buffers() if key.endswith("running_mean")]
    assert any(mean.any() for mean in means)


@pytest.mark.parametrize("name", ALL)
def test_dropout_draws_the_same_masks_as_torchrl(name):
    body = partial(mlp, dropout=0.5)
    assert_train_alike(*pair(name, body, body), make_batch(name))


@pytest.mark.parametrize("name", ["SACLoss", "DiscreteSACLoss", "TD3Loss", "REDQLoss"])
@pytest.mark.parametrize("body", [partial(mlp, dropout=0.5), layered(nn.PReLU, nn.Dropout)])
def test_dropout_draws_the_same_masks_as_torchrls_loop(name, body):
    assert_train_alike(*pair(name, body, body, deactivate_vmap=True), make_batch(name))


def test_the_same_masks_for_every_critic():
    ours, theirs = pair("SACLoss", partial(mlp, dropout=0.5))
    for loss in (ours, theirs):
        loss.set_vmap_randomness("same")
    assert_agree(ours, theirs, make_batch("SACLoss"))


def test_a_convolutional_critic():
    def body(inputs, outputs):
        convolution = ConvNet(1, num_cells=[2], kernel_sizes=[1])
        unflatten = nn.Unflatten(-1, (1, 1, inputs))
        return nn.Sequential(unflatten, convolution, nn.Linear(2 * inputs, outputs))

    assert_train_alike(*pair("DiscreteSACLoss", body), make_batch("DiscreteSACLoss"))


def test_an_mlp_with_a_shaped_output():
    def body(inputs, outputs):
        return MLP(inputs, (outputs,), num_cells=[])

    assert_agree(*pair("DiscreteSACLoss", body), make_batch("DiscreteSACLoss"))


def test_a_scale_mapping_with_weights_uses_the_targets():
    def edit(networks):
        extractor = NormalParamExtractor()
        extractor.scale_mapping = nn.Linear(ACT, ACT)
        steps = [nn.Linear(OBS, 2 * ACT), extractor]
        networks[0] = TensorDictModule(nn.Sequential(*steps), ["observation"], ["_", "action"])

    assert_train_alike(*pair("TD3Loss", edit=edit), make_batch("TD3Loss"))


STEPS = {
    "bounds": lambda: TanhModule(["raw"], ["action"], low=-0.5, high=2.0, clamp=True),
    "function": lambda: TensorDictModule(lambda raw: raw.sin(), ["raw"], ["action"]),
    "keyword": lambda: TensorDictModule(
        nn.Tanh(), {"input": "raw"}, ["action"], out_to_in_map=True
    ),
    "dict": lambda: TensorDictModule(lambda raw: {"action": raw.sin()}, ["raw"], ["action"]),
    "a group, then its entry": lambda: TensorDictSequential(
        TensorDictModule(lambda raw: TensorDict({"a": raw.sin()}, [6]), ["raw"], ["group"]),
        TensorDictModule(nn.Tanh(), [("group", "a")], ["action"]),
    ),
    "an entry, then its group": lambda: TensorDictSequential(
        TensorDictModule(nn.Tanh(), ["raw"], [("group", "a")]),
        TensorDictModule(lambda group: group["a"].sin(), ["group"], ["action"]),
    ),
    "an optional input": lambda: TensorDictModule(
        lambda raw, absent: raw.sin() if absent is None else raw, ["raw", "absent"], ["action"]
    ),
    "a string between steps": lambda: TensorDictSequential(
        TensorDictModule(lambda raw: (raw, "sin"), ["raw"], ["x", "how"]),
        TensorDictModule(lambda x, how: getattr(x, how)(), ["x", "how"], ["action"]),
    ),
    "safe": lambda: SafeModule(
        nn.Softplus(), ["raw"], ["action"], spec=Bounded(-0.1, 0.1, (ACT,)), safe=True
    ),
    "selected": lambda: TensorDictSequential(
        TensorDictModule(nn.Tanh(), ["raw"], ["action"]), selected_out_keys=["action"]
    ),
    "tolerant": lambda: TensorDictSequential(
        TensorDictModule(nn.Tanh(), ["raw"], ["action"]),
        TensorDictModule(nn.Tanh(), ["absent"], ["unused"]),
        partial_tolerant=True,
    ),
}


@pytest.mark.parametrize("step", STEPS)
def test_each_kind_of_step(step):
    def edit(networks):
        networks[0] = TensorDictSequential(network("actor", mlp, {}, ACT, ["raw"]), STEPS[step]())

    ours, theirs = pair("TD3Loss", edit=edit)
    assert_train_alike(ours, theirs, make_batch("TD3Loss"))
    assert is_fast(ours, make_batch("TD3Loss"))


@pytest.mark.parametrize("name", ["SACLoss", "IQLLoss"])
@pytest.mark.parametrize(
    "result", [lambda q: {"state_action_value": q, "extra": q}, lambda q: (q, None)]
)
def test_a_critic_with_a_result_that_is_no_tensor(name, result):
    class Wrapped(Custom):
        def forward(self, *inputs):
            return result(super().forward(*inputs))

    def edit(networks):
        keys = ["state_action_value", "extra"]
        networks[1] = TensorDictModule(Wrapped(OBS + ACT, 1), ["observation", "action"], keys)

    assert_agree(*pair(name, edit=edit, deactivate_vmap=True), make_batch(name))


def test_tied_greedy_actions_score_as_in_torchrl():
    def edit(_):
        constant = nn.Linear(OBS, ACT)
        nn.init.zeros_(constant.weight), nn.init.ones_(constant.bias)
        return [QValueActor(constant, action_space="one_hot")]

    assert_agree(*pair("DQNLoss", edit=edit), make_batch("DQNLoss"))


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("where", [nn.Linear, MLP, TensorDictModule])
def test_a_hook_added_between_calls_is_seen(name, where):
    def double(module, inputs, output):
        if isinstance(output, TensorDictBase):
            return output.set(module.out_keys[0], 2 * output[module.out_keys[0]])
        return 2 * output

    batch, losses = make_batch(name), pair(name)
    before = evaluate(losses[0], batch)
    for loss in losses:
        critic = loss.value_network if name == "DQNLoss" else loss.qvalue_network
        part = next(module for module in critic.modules() if type(module) is where)
        part.register_forward_hook(double)
    assert_agree(*losses, batch)
    assert not torch.equal(evaluate(losses[0], batch)["td_error"], before["td_error"])


@pytest.mark.parametrize("name", ["SACLoss", "REDQLoss"])
def test_a_critic_that_raises_gets_its_own_weights_back(name):
    class Failing(Custom):
        def forward(self, *inputs):
            raise KeyboardInterrupt

    loss = build(rlnb, name, Failing)
    before = list(loss.qvalue_network.parameters())
    with pytest.raises(KeyboardInterrupt):
        loss(make_batch(name))
    assert [*map(id, loss.qvalue_network.parameters())] == [*map(id, before)]


def test_a_buffer_that_a_critic_assigns_is_kept_for_each_member():
    class Counting(Custom):
        def __init__(self, *sizes):
            super().__init__(*sizes)
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, *inputs):
            self.calls = self.calls + 1
            return super().forward(*inputs)

    loss = build(rlnb, "SACLoss", Counting)
    loss(make_batch("SACLoss"))
    assert loss.qvalue_network_params["module", "calls"].tolist() == [2, 2]
    assert loss.target_qvalue_network_params["module", "calls"].tolist() == [1, 1]


class TestCounts:
    @staticmethod
    def calls(loss, batch, owner, name):
        with counting(owner, name) as calls:
            loss(batch)
        return len(calls)

    @pytest.mark.parametrize("name", ALL)
    def test_no_loss_calls_vmap(self, name):
        def levels(library):
            loss = build(library, name, Custom)
            return self.calls(loss, make_batch(name), torch._functorch.vmap, "_flat_vmap")

        assert levels(rlnb) == 0
        assert levels(objectives) > 0 or name == "DQNLoss"

    @pytest.mark.parametrize("critics", [2, 20])
    @pytest.mark.parametrize(("name", "passes"), [("SACLoss", 3), ("DiscreteSACLoss", 2)])
    def test_one_product_for_each_layer_serves_all_critics(self, name, passes, critics):
        loss = build(rlnb, name, num_qvalue_nets=critics)
        assert self.calls(loss, make_batch(name), torch, "baddbmm") == 2 * passes

    @pytest.mark.parametrize(("training", "passes"), [(True, 3), (False, 2)])
    def test_discrete_sac_runs_a_critic_again_only_if_it_may_differ(self, training, passes):
        loss = build(rlnb, "DiscreteSACLoss", partial(mlp, dropout=0.5)).train(training)
        assert self.calls(loss, make_batch("DiscreteSACLoss"), torch, "baddbmm") == 2 * passes

    @pytest.mark.parametrize(("states", "actor_passes"), [(True, 2), (False, 1)])
    def test_a_recurrent_actor_reads_the_history_once(self, states, actor_passes):
        loss = build(rlnb, "DiscreteSACLoss", LSTMModule, LSTMModule)
        batch = make_batch("DiscreteSACLoss", (2, 4), states=states)
        assert self.calls(loss, batch, torch, "lstm") == actor_passes + 2 * 2


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("kind", [LSTMModule, GRUModule])
@pytest.mark.parametrize("states", [False, True])
@pytest.mark.parametrize("gap", [False, True])
def test_both_paths_agree_on_recurrent_networks(name, kind, states, gap):
    batch = make_batch(name, (2, 6), states=states)
    batch["is_init"][0, 2] = True
    if gap:  # one step does not begin where the last one ended
        batch["observation"] = batch["observation"].clone()
        batch["observation"][1, 3] += 1
    options = {"double_dqn": True} if name == "DQNLoss" else {}
    subclass = type("library", (), {name: type(name, (getattr(rlnb, name),), {})})
    fast, general = (build(library, name, kind, kind, **options) for library in (rlnb, subclass))
    assert is_fast(fast, batch) and not is_fast(general, batch)
    assert_close(evaluate(fast, batch), evaluate(general, batch))
