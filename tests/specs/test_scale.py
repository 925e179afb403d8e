"""Operation counts, memory, torch.compile and CUDA."""

import gc

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchrl.data import Bounded, Categorical, Composite, MultiCategorical, OneHot

import rlnb
from tests.specs.zoo import ZOO, assert_same, generator, seeded


class Work(TorchDispatchMode):
    """The number of tensor operations in a call, and the bytes in its largest result."""

    def __init__(self, function, *arguments):
        super().__init__()
        self.operations = self.largest = 0
        with self:
            function(*arguments)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.operations += 1
        sizes = [leaf.nbytes for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.largest = max(self.largest, *sizes, 0)
        return result


@pytest.mark.parametrize(
    ("name", "operations"),
    [("bounded", 3), ("bounded unit", 2), ("one-hot", 2), ("categorical", 1), ("masked", 3)],
)
def test_operations_per_draw(name, operations):
    draw = rlnb.sampler(ZOO[name]())
    assert Work(draw).operations == Work(draw, 1000).operations == operations


def test_a_one_hot_batch_makes_nothing_larger_than_itself():
    assert Work(rlnb.sampler(OneHot(1000)), 64).largest == 64 * 1000


def test_a_mask_is_never_repeated_for_the_samples():
    for mask in (torch.rand(64) < 0.5, torch.rand(2, 64) < 0.5):
        assert Work(rlnb.sampler(Categorical(64, (2,), mask=mask)), 512).largest == 512 * 2 * 8


def test_many_variables_take_one_draw():
    assert Work(rlnb.sampler(MultiCategorical([2, 3, 4] * 50))).operations == 2


def test_work_grows_in_proportion_to_keys_and_members():
    def operations(count):
        keys = Composite({f"k{i}": Bounded(-1, i + 2, (2,)) for i in range(count)})
        members = torch.stack([Composite(a=Categorical(i + 1)) for i in range(count)])
        return Work(rlnb.rand, Composite(keys_=keys, members=members)).operations

    assert operations(1000) <= 11 * operations(100)


def test_memory_is_flat_over_many_draws_and_mask_updates():
    spec = Composite(a=Categorical(8), b=Bounded(0, 1, (2,)))
    draw = rlnb.sampler(spec)

    def live_objects(steps):
        for step in range(steps):
            spec["a"].update_mask(torch.arange(8) != step % 8)
            draw(step % 50)
        gc.collect()
        return len(gc.get_objects())

    before = live_objects(100)
    assert live_objects(2000) - before < 100


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **options)


def test_unmasked_samplers_compile_to_one_graph():
    names = ["bounded", "pixels", "open", "one-hot", "one-hot wide", "categorical", "unbounded"]
    names += ["bounded unit", "multi one-hot", "multi categorical", "composite nested", "stack"]
    draw = rlnb.sampler(Composite({name: ZOO[name]() for name in names}))
    fast = compiled(lambda shape: draw(shape), fullgraph=True)
    for shape in [(), (3,)]:
        assert_same(seeded(fast, shape), seeded(draw, shape))


def test_a_compiled_sampler_takes_changing_sizes():
    draw = rlnb.sampler(Composite(a=ZOO["bounded"](), b=ZOO["one-hot"](), c=Bounded(0, 1, (2,))))
    fast = compiled(lambda size: draw(size))
    for size in (2, 3, 4):
        assert_same(seeded(fast, size), seeded(draw, size))


def test_masks_and_unplanned_draws_give_the_same_values_when_compiled():
    spec = Composite(a=ZOO["masked"](), b=ZOO["bounded"]())
    fast = compiled(lambda: rlnb.rand(spec, 20))
    assert_same(seeded(fast), seeded(rlnb.rand, spec, 20))
    spec["a"].update_mask(torch.tensor([True, False, False, False]))
    assert not fast()["a"].any()


def test_a_generator_a_choice_and_a_check_work_across_graph_breaks():
    spec = Composite(a=ZOO["choice"](), b=ZOO["bounded unit"](), c=Categorical(3))
    draw = rlnb.sampler(spec)

    def encode(source):
        return rlnb.to_one_hot(spec, draw(20, generator=source), safe=True)

    assert_same(compiled(encode)(generator()), encode(generator()))
    with pytest.raises(ValueError, match="9 is not one of"):
        compiled(rlnb.to_one_hot)(Categorical(3), torch.tensor(9), safe=True)


def test_conversions_compile_to_one_graph():
    indices, codes = MultiCategorical([2, 3]), MultiCategorical([2, 3]).to_one_hot_spec()
    flat, flat_codes = Categorical(3), OneHot(3)

    def round_trip(value):
        value = rlnb.to_categorical(codes, rlnb.to_one_hot(indices, value))
        return rlnb.to_categorical(flat_codes, rlnb.to_one_hot(flat, value))

    value = rlnb.rand(indices, 5)
    assert torch.equal(compiled(round_trip, fullgraph=True)(value), value)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(
    "name",
    ["bounded", "open", "pixels", "one-hot", "masked", "masked rows", "multi one-hot", "stack"],
)
def test_draws_on_cuda(name):
    spec = ZOO[name]().to("cuda")
    first, second = (
        rlnb.rand(spec, 100, generator=torch.Generator("cuda").manual_seed(0)) for _ in range(2)
    )
    assert first.is_cuda and torch.equal(first, second)
    assert len(rlnb.to_numpy(spec, first, safe=True)) == 100
