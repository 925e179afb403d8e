"""Selecting from TorchRL's subclasses, and from a user's."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
)
from tensordict.nn import TensorDictSequential as Seq
from torch import nn
from torch.distributions import Normal
from torchrl.data import OneHot
from torchrl.envs import ExplorationType, exploration_type, set_exploration_type
from torchrl.modules import (
    ActorCriticOperator,
    ActorCriticWrapper,
    DistributionalQValueActor,
    QValueActor,
    SafeSequential,
    ValueOperator,
    WorldModelWrapper,
)
from torchrl.objectives import ClipPPOLoss, DQNLoss

from rlnb import select_subsequence
from tests.subsequence.helpers import (
    actor_critic,
    assert_same,
    data,
    gaussian_actor,
    mix,
    mixes,
    observations,
    seeded,
)


def linear(reads, writes, outputs=3):
    return TensorDictModule(nn.Linear(3, outputs), [reads], [writes])


class Both(nn.Module):
    def forward(self, hidden, action):
        return hidden.sum(-1, keepdim=True) + action.sum(-1, keepdim=True)


def distributional():
    network = nn.Sequential(nn.Linear(3, 8), nn.Unflatten(-1, (4, 2)))
    return DistributionalQValueActor(network, torch.arange(4.0), spec=OneHot(2))


PARENTS = {
    "ProbabilisticActor": gaussian_actor,
    "QValueActor": lambda: QValueActor(nn.Linear(3, 2), spec=OneHot(2)),
    "DistributionalQValueActor": distributional,
    "ActorValueOperator": actor_critic,
    "ActorCriticOperator": lambda: ActorCriticOperator(
        linear("observation", "hidden"),
        gaussian_actor("hidden"),
        ValueOperator(Both(), ["hidden", "action"]),
    ),
    "ActorCriticWrapper": lambda: ActorCriticWrapper(
        gaussian_actor(), ValueOperator(nn.Linear(3, 1))
    ),
    "SafeSequential": lambda: SafeSequential(linear("observation", "h"), linear("h", "y")),
    "WorldModelWrapper": lambda: WorldModelWrapper(linear("observation", "h"), linear("h", "r")),
}


@pytest.mark.parametrize("name", PARENTS)
def test_every_output_of_every_subclass(name):
    parent, batch = PARENTS[name](), observations()
    expected = seeded(parent, batch.copy())
    assert_same(seeded(select_subsequence(parent), batch.copy()), expected)
    for key in parent.out_keys:
        selection = select_subsequence(parent, out_keys=[key])
        assert torch.equal(seeded(selection, batch.copy())[key], expected[key])
        assert set(selection.parameters()) <= set(parent.parameters())


@pytest.mark.parametrize("make", [gaussian_actor, actor_critic])
def test_the_distribution_of_a_selection(make):
    parent, batch = make(), observations()
    expected = parent(batch.copy())
    policy = select_subsequence(parent, out_keys=["action"])
    assert torch.equal(policy.get_dist(batch.copy()).loc, expected["loc"])
    assert torch.equal(policy.get_dist_params(batch.copy())["scale"], expected["scale"])
    apart = policy.get_dist_params(batch, TensorDict(batch_size=[5]))
    assert torch.equal(apart["loc"], expected["loc"])
    assert list(batch.keys()) == ["observation"]
    scored = policy.log_prob(expected.select("observation", "action"))
    torch.testing.assert_close(scored, expected["action_log_prob"])
    assert policy.spec["action"] == parent.spec["action"]
    assert set(policy.spec.keys()) <= set(policy.out_keys)

    sampler = select_subsequence(parent, in_keys=["loc", "scale"])
    assert not list(sampler.parameters())
    assert torch.equal(sampler.get_dist(expected.select("loc", "scale")).loc, expected["loc"])
    assert not hasattr(select_subsequence(parent, out_keys=["loc"]), "get_dist")


def test_a_policy_can_be_selected_from_and_nested_again():
    parent, batch = actor_critic(), observations()
    policy = select_subsequence(parent, out_keys=["action"])
    expected = seeded(parent, batch.copy())["action"]
    for again in (select_subsequence(policy), ProbabilisticTensorDictSequential(policy)):
        assert torch.equal(seeded(again, batch.copy())["action"], expected)


def test_a_network_explores_as_it_does_inside_its_actor():
    def kind_of_exploration(x):
        return torch.full_like(x, exploration_type() == ExplorationType.RANDOM)

    network = TensorDictModule(kind_of_exploration, ["observation"], ["m"])
    parent = ProbabilisticTensorDictSequential(network, normal("m", "action"))
    selection = select_subsequence(parent, out_keys=["m"])
    for module in (parent, selection, select_subsequence(selection)):
        assert module(observations())["m"].all()
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            assert not module(observations())["m"].any()


def normal(reads, writes):
    return ProbabilisticTensorDictModule(
        {"loc": reads},
        [writes],
        distribution_class=Normal,
        distribution_kwargs={"scale": 1.0},
        default_interaction_type="random",
        return_log_prob=True,
    )


@pytest.mark.parametrize("wanted", ["first", "second", "other"])
def test_a_sequence_of_several_distributions(wanted):
    parent = ProbabilisticTensorDictSequential(
        {
            "a": linear("observation", "m"),
            "b": normal("m", "first"),
            "c": linear("first", "other"),
            "d": normal("first", "second"),
        }
    )
    batch, selection = observations(), select_subsequence(parent, out_keys=[wanted])
    assert torch.equal(seeded(selection, batch.copy())[wanted], seeded(parent, batch)[wanted])
    assert set(selection.get_dist(batch).dists) == {"first", wanted} - {"other"}


def test_a_last_module_that_scores_an_earlier_sample():
    parent = ProbabilisticTensorDictSequential(
        linear("observation", "m"), linear("observation", "action"), normal("m", "action")
    )
    batch, selection = observations(), select_subsequence(parent, out_keys=["action_log_prob"])
    assert_same(selection(batch.copy()), parent(batch.copy()))
    scorer = select_subsequence(parent, ["observation", "action"], ["action_log_prob"])
    result = scorer(batch.set("action", torch.zeros(5, 3)))
    assert torch.equal(result["action_log_prob"], Normal(result["m"], 1.0).log_prob(torch.zeros(3)))
    assert set(scorer.in_keys) == {"observation", "action"}


def test_ppo_on_selections_equals_ppo_on_torchrls_operators():
    parent = actor_critic()
    batch = parent(observations()).detach()
    batch.update({"advantage": torch.randn(5, 1), "value_target": torch.randn(5, 1)})
    ours = [select_subsequence(parent, out_keys=[key]) for key in ("action", "state_value")]
    results = []
    for actor, critic in (ours, (parent.get_policy_operator(), parent.get_value_operator())):
        losses = seeded(ClipPPOLoss(actor, critic), batch.clone())
        total = losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]
        results.append((total, torch.autograd.grad(total, list(parent.parameters()))))
    torch.testing.assert_close(*results)


def test_dqn_finds_the_action_space_of_a_selection():
    parent = QValueActor(nn.Linear(3, 2), spec=OneHot(2))
    assert DQNLoss(select_subsequence(parent)).action_space == DQNLoss(parent).action_space
    assert select_subsequence(distributional()).support.tolist() == [0, 1, 2, 3]


class Shifted(Seq):
    def __init__(self, shift):
        super().__init__(mixes("x > h, h > y, h > w"))
        self.shift = shift

    def forward(self, tensordict):
        return super().forward(tensordict.set("x", tensordict["x"] + self.shift))


def hooked():
    sequence = Seq(mixes("x > h, h > y, h > w"))
    sequence.register_forward_pre_hook(lambda _, args: args[0].set("x", args[0]["x"] + 5))
    return sequence


@pytest.mark.parametrize("make", [lambda: Shifted(5), hooked])
def test_a_subclass_or_a_hook_is_not_lost(make):
    parent = make()
    selection = select_subsequence(parent, out_keys=["y"])
    assert isinstance(selection, type(parent))
    assert_same(selection(data("x")), parent(data("x")).exclude("w"))
    outer = Seq(parent, mix("x > other"))
    assert list(select_subsequence(outer, out_keys=["y"]).module) == [parent]


def test_a_forward_replaced_on_the_instance_is_refused():
    parent = Seq(mixes("x > y"))
    parent.forward = parent.forward
    with pytest.raises(TypeError, match="forward was replaced"):
        select_subsequence(parent)
