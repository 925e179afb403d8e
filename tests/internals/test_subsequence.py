"""Pins the private names in rlnb._internals.subsequence."""

import inspect

import torch
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictModule as Sampler
from tensordict.nn import ProbabilisticTensorDictSequential, WrapModule
from tensordict.nn import TensorDictModule as Mod
from tensordict.nn import TensorDictSequential as Seq
from torch import nn

from rlnb._internals import subsequence as private
from rlnb._internals.modules import draws_sample, hides_outputs


def negate(reads="x", writes="y", **options):
    return Mod(torch.neg, [reads], [writes], **options)


def test_declared_keys():
    assert private.declares_keys(WrapModule(print, in_keys=[], out_keys=[]))
    assert not private.declares_keys(WrapModule(print, out_keys=["y"]))


def test_hiding_outputs():
    ours, theirs = (Seq(negate(), negate("y", "z")) for _ in range(2))
    assert not hides_outputs(ours)
    private.show_only(ours, ["z"])
    assert hides_outputs(theirs.select_out_keys("z"))
    assert set(ours(TensorDict(x=1)).keys()) == set(theirs(TensorDict(x=1)).keys()) == {"x", "z"}


def test_a_rebuilt_actor_has_the_attributes_of_a_constructed_one():
    members = [negate(), Sampler({"param": "y"}, ["action"])]
    actor = ProbabilisticTensorDictSequential(members)
    rebuilt = private.copy_without_members(actor, ProbabilisticTensorDictSequential)
    assert not any(isinstance(value, nn.Module) for value in vars(rebuilt).values())
    private.set_members(rebuilt, nn.ModuleList(members), ["x"], ["y", "action"])
    private.set_head(rebuilt, Seq(members[0]), composite=False, draws=True)
    assert {k: repr(v) for k, v in vars(rebuilt).items()} == {
        k: repr(v) for k, v in vars(actor).items()
    }
    assert private.DRAWS_ARGUMENT in inspect.signature(actor.forward).parameters
    assert draws_sample(actor)
    scoring = ProbabilisticTensorDictSequential(negate("x", "action"), *members)
    assert not draws_sample(scoring)
