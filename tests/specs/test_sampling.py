import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    Choice,
    Composite,
    MultiCategorical,
    MultiOneHot,
    NonTensor,
    OneHot,
    TensorSpec,
    Unbounded,
    tensor_specs,
)

import rlnb
from rlnb.specs._plan import _PLANNERS
from tests.specs.zoo import (
    INF,
    OWN,
    SAME_AS_TORCHRL,
    ZOO,
    T,
    assert_same,
    flags,
    generator,
    seeded,
)

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
SHAPES = [(), (1,), (5,), (2, 3)]


def test_every_spec_class_of_torchrl_has_a_plan():
    classes = {
        value
        for value in vars(tensor_specs).values()
        if isinstance(value, type) and issubclass(value, TensorSpec)
    }
    assert classes - {TensorSpec} == set(_PLANNERS)


@pytest.mark.parametrize("name", SAME_AS_TORCHRL)
def test_same_seed_gives_torchrls_values_and_random_state(name):
    spec = SAME_AS_TORCHRL[name]()
    draw = rlnb.sampler(spec)
    for shape in SHAPES if "text" in name else [*SHAPES, (600,)]:
        expected, state = seeded(spec.rand, shape), torch.get_rng_state()
        assert_same(seeded(rlnb.rand, spec, shape), expected)
        assert_same(seeded(draw, shape), expected)
        assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", OWN)
def test_draws_have_the_right_shape_and_are_inside(name):
    spec = OWN[name]()
    for shape in SHAPES:
        value = seeded(rlnb.rand, spec, shape)
        assert_same(seeded(rlnb.sampler(spec), shape), value)
        assert value.shape == (*shape, *spec.shape)
        if name == "choice of unlike composites":
            continue  # TorchRL's is_in raises on a missing key
        for index in np.ndindex(shape):
            assert spec.is_in(value[index] if index else value)


@pytest.mark.parametrize("name", ZOO)
def test_a_generator_repeats_and_leaves_the_global_state_alone(name):
    spec = ZOO[name]()
    state = torch.get_rng_state()
    first = rlnb.rand(spec, 4, generator=generator(1))
    assert torch.equal(torch.get_rng_state(), state)
    assert_same(first, seeded(rlnb.rand, spec, 4, seed=1))
    assert_same(rlnb.sampler(spec)(4, generator=generator(1)), first)


@pytest.mark.parametrize("name", [name for name in ZOO if "agents" not in name])
def test_an_empty_batch(name):
    assert rlnb.rand(ZOO[name](), (0,)).shape[0] == 0


@pytest.mark.parametrize("name", ZOO)
def test_samplers_pickle_and_deepcopy(name):
    draw = rlnb.sampler(ZOO[name]())
    for twin in (copy.deepcopy(draw), pickle.loads(pickle.dumps(draw))):
        assert twin.spec is not draw.spec
        assert_same(seeded(twin, 3), seeded(draw, 3))


def test_a_copied_sampler_follows_the_copied_spec():
    spec = Categorical(3, mask=flags("100"))
    draw = rlnb.sampler(spec)
    spec_copy, draw_copy = copy.deepcopy((spec, draw))
    spec_copy.update_mask(flags("001"))
    assert (draw().item(), draw_copy().item()) == (0, 2)


def test_a_checkpoint_resumes_exactly():
    draw, source = rlnb.sampler(Composite(a=OWN["open"](), b=OWN["masked"]())), generator()
    draw(7, generator=source)
    checkpoint = pickle.dumps((draw, source.get_state()))
    resumed, state = pickle.loads(checkpoint)
    restored = torch.Generator().set_state(state)
    assert_same(resumed(5, generator=restored), draw(5, generator=source))


@pytest.mark.parametrize("name", ["bounded scalar", "one-hot", "masked", "multi categorical"])
def test_a_draw_is_fresh_contiguous_memory(name):
    draw = rlnb.sampler(ZOO[name]())
    for shape in SHAPES:
        first = seeded(draw, shape)
        expected = first.clone()
        assert first.is_contiguous()
        first.fill_(7)
        assert_same(seeded(draw, shape), expected)


finite = st.floats(-(2.0**100), 2.0**100, width=32)


@given(st.lists(st.tuples(finite, finite), min_size=1, max_size=4), st.sampled_from(SHAPES))
def test_any_finite_bounds_match_torchrl_bit_for_bit(pairs, shape):
    spec = Bounded(T([min(pair) for pair in pairs]), T([max(pair) for pair in pairs]))
    assert_same(seeded(rlnb.rand, spec, shape), seeded(spec.rand, shape))


@given(st.integers(0, 100), st.booleans(), st.sampled_from([torch.float32, torch.float64]))
def test_ranges_drawn_in_one_kernel_match_torchrl_bit_for_bit(power, symmetric, dtype):
    spec = Bounded(-(2.0**power) * symmetric, 2.0**power, (3,), dtype=dtype)
    assert_same(seeded(rlnb.rand, spec, 1000), seeded(spec.rand, (1000,)))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=8), st.sampled_from(SHAPES))
def test_any_sizes_match_torchrl(sizes, shape):
    for spec in (MultiCategorical(sizes), MultiOneHot(sizes)):
        assert_same(seeded(rlnb.rand, spec, shape), seeded(spec.rand, shape))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("end", ["least", "greatest"])
def test_the_extreme_random_numbers_stay_inside_without_a_clamp(dtype, end, monkeypatch):
    largest = torch.finfo(dtype).max
    ends = (torch.randn(2, 20_000) * 10 ** torch.empty(2, 20_000).uniform_(-3, 3)).to(dtype)
    low = T([-INF, 0, -INF, -largest, largest, -INF], dtype=dtype)
    high = T([INF, INF, 0, largest, INF, -largest], dtype=dtype)
    specs = [Bounded(*ends.aminmax(dim=0), dtype=dtype), Bounded(low, high, dtype=dtype)]
    specs.append(Bounded(0, torch.arange(1, 2**15, dtype=torch.int16), dtype=torch.int16))

    def extreme(size, *, dtype, **_):
        return torch.full(size, (end == "greatest") * (1 - torch.finfo(dtype).eps / 2), dtype=dtype)

    monkeypatch.setattr(torch, "rand", extreme)
    for spec in specs:
        value = rlnb.rand(spec)
        assert value.isfinite().all() and spec.is_in(value)


DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint16, torch.uint32, torch.uint64),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(dtype):
    specs = [
        Bounded(0, 1, (2,), dtype=dtype),
        Unbounded(2, dtype=dtype),
        Binary(2, dtype=dtype),
        Categorical(2, dtype=dtype, mask=flags("11")),
        MultiCategorical([2, 1], dtype=dtype),
        OneHot(3, dtype=dtype),
        OneHot(70, dtype=dtype),
        MultiOneHot([2, 3], dtype=dtype),
    ]
    for spec in specs:
        value = rlnb.rand(spec, 50)
        assert (value.dtype, value.shape) == (dtype, (50, *spec.shape))
        assert len(np.unique(rlnb.to_numpy(spec, value, safe=True))) > 1


def test_unsigned_bounds_across_the_sign_bit():
    spec = Bounded(2**63 - 2, 2**63 + 1, (), dtype=torch.uint64)
    assert set(rlnb.rand(spec, 100).tolist()) == set(range(2**63 - 2, 2**63 + 2))


class TestShapes:
    @pytest.mark.parametrize("shape", [5, [5], torch.Size([5]), np.int64(5), T(5), np.array([5])])
    def test_every_spelling_of_five(self, shape):
        assert rlnb.rand(OneHot(3), shape).shape == (5, 3)
        assert rlnb.sampler(Composite(a=OneHot(3)))(shape).batch_size == (5,)

    def test_none_is_one_sample(self):
        assert rlnb.rand(OneHot(3), None).shape == (3,)

    def test_a_stack_of_categoricals_takes_a_shape(self):
        spec = torch.stack([Categorical(2), Categorical(5)])
        assert rlnb.rand(spec, (7,)).shape == (7, 2)
        assert rlnb.rand(spec, 200).amax(0).tolist() == [1, 4]

    def test_a_ragged_stack_is_a_nested_tensor_as_in_torchrl(self):
        spec = torch.stack([Unbounded(2), Unbounded(3)])
        assert_same(seeded(rlnb.rand, spec), seeded(spec.rand))
        with pytest.raises(ValueError, match="Put each member in a Composite"):
            rlnb.rand(spec, 4)

    def test_dimension_names_move_behind_the_new_dimensions(self):
        inner = Composite(b=Unbounded((2, 3)), shape=(2, 3))
        spec = Composite(inner=inner, shape=(2,), names=["agent"])
        spec["inner"].names = ["agent", "arm"]
        assert_same(seeded(rlnb.rand, spec), seeded(spec.rand))
        value = rlnb.rand(spec, (5,))
        assert value.names == [None, "agent"]
        assert value["inner"].names == [None, "agent", "arm"]

    def test_a_none_entry_is_skipped(self):
        assert list(rlnb.rand(Composite(a=Unbounded(1), b=None)).keys()) == ["a"]

    def test_texts_can_be_set_one_by_one(self):
        value = rlnb.rand(NonTensor(example_data="a"), 2)
        assert value.tensordicts[0] is not value.tensordicts[1]

    def test_the_result_is_an_ordinary_tensordict(self):
        value = rlnb.rand(ZOO["composite nested"](), 3)
        value["group", "new"] = torch.zeros(3, 4, 2)
        assert torch.stack([value, value]).lock_()[0, 1]["group", "new"].shape == (4, 2)


class TestFollowsTheSpec:
    @pytest.mark.parametrize(
        "spec", [Categorical(3), OneHot(3), MultiOneHot([3]), MultiCategorical([3])], ids=type
    )
    def test_a_mask_set_changed_or_removed_after_planning(self, spec):
        draw = rlnb.sampler(Composite(action=spec))

        def seen():
            return set(rlnb.to_categorical(spec, draw(100)["action"]).flatten().tolist())

        shared = np.array([True, False, False])
        spec.update_mask(torch.from_numpy(shared))
        assert seen() == {0}
        shared[:] = [False, True, True]
        assert seen() == {1, 2}
        spec.update_mask(None)
        assert seen() == {0, 1, 2}

    def test_a_provisional_number_of_categories(self):
        spec = Categorical(-1)
        draw = rlnb.sampler(spec)
        with pytest.raises(ValueError, match="set_provisional_n"):
            draw()
        for n in (2, 5):
            spec.set_provisional_n(n)
            assert draw(200).max() == n - 1

    def test_bounds_replaced_or_edited(self):
        spec = Bounded(0, 1, (2,))
        draw = rlnb.sampler(Composite(a=spec))
        spec.space.high = T([100.0, 100.0])
        assert draw(100)["a"].max() > 50
        spec.space.low.fill_(99)
        assert draw(100)["a"].min() >= 99

    def test_entries_added_replaced_or_removed(self):
        spec = Composite(group=Composite(a=Categorical(1)))
        draw = rlnb.sampler(spec)
        spec["group", "b"] = Unbounded(2)
        assert draw()["group", "b"].shape == (2,)
        spec["group", "a"] = OneHot(4)
        assert draw()["group", "a"].shape == (4,)
        del spec["group"]
        assert draw().is_empty()

    def test_names_given_later(self):
        spec = Composite(a=Unbounded(2), shape=(2,))
        draw = rlnb.sampler(spec)
        spec.names = ["env"]
        assert draw().names == ["env"]

    def test_a_spec_made_in_inference_mode(self):
        with torch.inference_mode():
            spec = Bounded(0, 1, (2,))
            draw = rlnb.sampler(spec)
        assert spec.is_in(draw())


class Even(Categorical):
    def rand(self, shape=None):
        return super().rand(shape) // 2 * 2


class TestGeneralPath:
    def test_a_subclass_draws_by_its_own_method(self):
        spec = Composite(a=Even(100))
        assert_same(seeded(rlnb.rand, spec, (50,)), seeded(spec.rand, (50,)))

    def test_a_subclass_honours_a_generator(self):
        draw, source, state = rlnb.sampler(Even(100)), generator(), torch.get_rng_state()
        first, second = draw(50, generator=source), draw(50, generator=source)
        assert torch.equal(torch.get_rng_state(), state)
        assert not torch.equal(first, second) and not (first % 2).any()
        assert_same(seeded(lambda: draw(50, generator=generator()), seed=9), first)

    def test_a_method_replaced_on_the_instance(self):
        spec = Categorical(3)
        spec.rand = lambda shape: torch.full(shape, 7)
        assert rlnb.rand(spec, 2).tolist() == [7, 7]

    def test_gradients_reach_learnable_bounds(self):
        high = torch.ones(2, requires_grad=True)
        value = rlnb.rand(Bounded(torch.zeros(2), high))
        value.sum().backward()
        torch.testing.assert_close(high.grad, value.detach())


class TestBadInput:
    def test_not_a_spec(self):
        for function in (rlnb.rand, rlnb.sampler):
            with pytest.raises(TypeError, match=r"TorchRL spec.*got dict"):
                function({"a": Unbounded(1)})

    @pytest.mark.parametrize("shape", [2.5, "ab", (2, None), [[2]]])
    def test_a_shape_that_is_no_integers(self, shape):
        with pytest.raises(TypeError, match="shape must be"):
            rlnb.rand(Unbounded(1), shape)

    def test_a_negative_size(self):
        with pytest.raises(ValueError, match="negative"):
            rlnb.rand(Unbounded(1), (2, -1))

    def test_a_seed_for_a_generator(self):
        with pytest.raises(TypeError, match="manual_seed"):
            rlnb.rand(Unbounded(1), generator=0)

    @pytest.mark.parametrize(
        "spec",
        [
            Categorical(3, mask=flags("000")),
            OneHot(3, mask=flags("000")),
            MultiOneHot([2, 2], mask=flags("1100")),
            MultiCategorical([2, 2], mask=flags("0011")),
        ],
        ids=type,
    )
    def test_a_mask_that_allows_nothing(self, spec):
        with pytest.raises(ValueError, match=r"At \('agent', 'move'\): The mask allows no"):
            rlnb.rand(Composite(agent=Composite(move=spec)))

    def test_the_empty_row_is_named(self):
        with pytest.raises(ValueError, match=r"mask allows no category in row \[1\]"):
            rlnb.rand(Categorical(2, (3,), mask=flags("10", "00", "11")))

    def test_a_mask_of_the_wrong_width(self):
        with pytest.raises(ValueError, match="last size must be 5"):
            rlnb.rand(MultiCategorical([2, 3], mask=flags("1111")))

    def test_a_mask_over_rows_that_differ(self):
        with pytest.raises(ValueError, match="same nvec"):
            rlnb.rand(MultiCategorical([[2, 3], [3, 2]], mask=flags("11111")))

    @pytest.mark.parametrize(
        ("low", "high", "dtype"),
        [
            (1, 0, torch.float32),
            (float("nan"), 1, torch.float32),
            (INF, INF, torch.float32),
            (1, 0, torch.uint8),
            (2**63 - 1, -(2**63), torch.int64),
            (2**63, 1, torch.uint64),
        ],
    )
    def test_bounds_that_hold_nothing(self, low, high, dtype):
        with pytest.raises(ValueError, match="At 'a': The bounds hold no value"):
            rlnb.sampler(Composite(a=Bounded(low, high, (2,), dtype=dtype)))

    @pytest.mark.parametrize(
        "spec", [Categorical(0), OneHot(0), MultiCategorical([2, 0])], ids=type
    )
    def test_no_categories(self, spec):
        with pytest.raises(ValueError, match="no category"):
            rlnb.rand(spec)


def test_a_choice_of_one_sample_is_torchrls():
    spec = Choice([Bounded(0, 1, (2,)), Bounded(10, 11, (2,))])
    for seed in range(5):
        assert_same(seeded(rlnb.rand, spec, seed=seed), seeded(spec.rand, seed=seed))
