import torch
from torchrl.data import Bounded, Categorical, Choice, Composite

from rlnb._internals import specs


def test_stored_bounds_are_the_live_tensors_and_broadcast_to_the_public_ones():
    spec = Bounded(0, 1, (4, 2))
    assert specs.stored_bounds(spec)[0] is spec.low
    batched = Composite(a=spec, shape=(4,))["a"]
    low, high = specs.stored_bounds(batched)
    assert low is specs.stored_bounds(batched)[0]
    assert torch.equal(low.expand(4, 2), batched.low)
    assert torch.equal(high.expand(4, 2), batched.high)


def test_a_composites_entries_and_names():
    leaf = Categorical(2, (3,))
    spec = Composite(a=leaf, b=None, shape=(3,))
    assert list(specs.specs_of(spec)) == ["a", "b"]
    assert specs.specs_of(spec)["a"] is leaf
    assert specs.dim_names_of(spec) is None
    spec.names = ["env"]
    assert specs.dim_names_of(spec) == ["env"]


def test_members_and_choices():
    parts = [Categorical(2), Categorical(3)]
    assert specs.members_of(torch.stack(parts)) == parts
    composites = [Composite(a=part) for part in parts]
    assert specs.members_of(torch.stack(composites)) == composites
    assert specs.choices_of(Choice(parts)) == parts
