import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.utils import is_non_tensor
from torchrl.data import (
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    MultiOneHot,
    OneHot,
    Unbounded,
)

import rlnb
from tests.specs.zoo import ZOO, T, agents, assert_same, flags

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

DISCRETE = [
    name
    for name, make in ZOO.items()
    if any(word in name for word in ("one-hot", "categorical", "masked", "binary", "flag"))
    and name not in ("multi categorical table", "multi categorical lone")
]


def assert_same_arrays(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same_arrays(actual[key], expected[key])
    elif is_non_tensor(expected):
        assert actual.tolist() == expected.tolist()
    else:
        assert type(actual) is type(expected)
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("name", [n for n in ZOO if n not in ("agents", "agents nested")])
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_to_numpy_matches_torchrl(name, shape):
    if name.startswith("choice of"):
        shape = ()
    spec = ZOO[name]()
    value = rlnb.rand(spec, shape)
    checked = rlnb.to_numpy(spec, value, safe=True)
    assert_same_arrays(rlnb.to_numpy(spec, value), checked)
    if name not in ("choice of words", "choice of texts"):
        assert_same_arrays(checked, spec.to_numpy(value))


@pytest.mark.parametrize("name", DISCRETE)
@pytest.mark.parametrize("method", ["to_one_hot", "to_categorical"])
def test_encodings_match_torchrl(name, method):
    spec = ZOO[name]()
    for shape in [(), (2, 3)]:
        value = rlnb.rand(spec, shape)
        expected = getattr(spec, method)(value)
        for safe in (False, True):
            actual = getattr(rlnb, method)(spec, value, safe)
            assert_same(actual, expected)
            assert (actual is value) == (expected is value)


@given(st.lists(st.integers(1, 9), min_size=2, max_size=5), st.integers(0, 4))
def test_a_round_trip_returns_the_indices(sizes, count):
    spec = MultiCategorical(sizes)
    value = rlnb.rand(spec, count)
    codes = rlnb.to_one_hot(spec, value, safe=True)
    assert torch.equal(rlnb.to_categorical(MultiOneHot(sizes), codes, safe=True), value)


@given(st.lists(st.integers(-1, 4), min_size=2, max_size=2))
def test_the_check_agrees_with_is_in(numbers):
    value = T(numbers)
    for spec in (
        Bounded(T([0, 1]), T([2, 3]), dtype=torch.int64),
        Categorical(3, (2,)),
        MultiCategorical([2, 4]),
    ):
        if spec.is_in(value):
            assert rlnb.to_numpy(spec, value, safe=True).tolist() == numbers
        else:
            with pytest.raises(ValueError, match="outside its"):
                rlnb.to_numpy(spec, value, safe=True)


def test_an_array_shares_memory_and_drops_the_graph():
    value = torch.zeros(2, requires_grad=True)
    assert np.shares_memory(rlnb.to_numpy(Unbounded(2), value), value.detach().numpy())


def test_bfloat16_becomes_float32():
    array = rlnb.to_numpy(Unbounded(1, dtype=torch.bfloat16), T([1.5], dtype=torch.bfloat16))
    assert (array.dtype, array.tolist()) == (np.float32, [1.5])


def test_a_straight_through_code_just_below_one_keeps_its_index():
    assert rlnb.to_categorical(OneHot(3, dtype=torch.float32), T([0, 0, 0.99999994])) == 2


def test_a_register_gives_back_the_original_labels(monkeypatch):
    spec = OneHot(3, use_register=True)
    monkeypatch.setattr(type(spec.space), "register", type(spec.space.register)())
    spec.space.register[40] = 0
    spec.space.register[70] = 1
    assert rlnb.to_numpy(spec, flags("010", "100")).tolist() == [70, 40]


def test_a_batch_of_a_lone_variable_gets_a_code_for_each_sample():
    codes = rlnb.to_one_hot(MultiCategorical([3]), T([2, 0]), safe=True)
    assert torch.equal(codes, flags("001", "100"))


def test_rows_with_codes_of_different_lengths_match_torchrl():
    spec = ZOO["multi categorical table"]()
    value = rlnb.rand(spec)
    assert_same(rlnb.to_one_hot(spec, value), spec.to_one_hot(value))


class TestContainers:
    def test_only_discrete_entries_are_converted_and_the_input_is_kept(self):
        spec = Composite(agent=Composite(move=Categorical(3), speed=Unbounded(1)), extra=None)
        value = TensorDict(agent={"move": T(1), "speed": T([0.5])}, extra=T(1), other=T(2))
        codes = rlnb.to_one_hot(spec, value, safe=True)
        assert torch.equal(codes["agent", "move"], flags("010"))
        for key in [("agent", "speed"), "extra", "other"]:
            assert codes[key] is value[key]
        assert value["agent", "move"] == 1
        back = rlnb.to_categorical(Composite(agent=Composite(move=OneHot(3))), codes)
        assert_same(back, value)

    def test_a_tensorclass_stays_one(self):
        spec = ZOO["tensorclass"]()
        codes = rlnb.to_one_hot(spec, rlnb.rand(spec, 2))
        assert (type(codes), codes.gear.shape) == (spec.data_cls, (2, 3))

    def test_members_that_differ_become_lists(self):
        value = rlnb.rand(agents(), 7)
        arrays = rlnb.to_numpy(agents(), value, safe=True)
        assert arrays["act"].shape == (7, 2)
        assert [array.shape for array in arrays["obs"]] == [(7, 3), (7, 5)]
        assert arrays["lidar"][0].shape == (7, 4) and arrays["lidar"][1] is None
        codes = rlnb.to_one_hot(agents(), value)
        assert [member["act"].shape for member in codes.unbind(1)] == [(7, 2), (7, 5)]

    def test_a_dense_stack_shares_memory_unless_it_holds_codes(self):
        for leaf, shared in [(Categorical(3, (1,)), True), (OneHot(3), False)]:
            spec = torch.stack([Composite(a=leaf.clone(), b=Bounded(0, n, (1,))) for n in (1, 2)])
            value = rlnb.rand(spec, 5)
            arrays = rlnb.to_numpy(spec, value)
            assert np.shares_memory(arrays["a"], value["a"].numpy()) == shared
            np.testing.assert_equal(arrays, rlnb.to_numpy(spec, value, safe=True))

    def test_a_ragged_stack_of_one_hots_becomes_indices(self):
        spec = torch.stack([OneHot(2), OneHot(3)])
        value = torch.nested.nested_tensor([flags("01"), flags("001")])
        assert rlnb.to_numpy(spec, value, safe=True).tolist() == [1, 2]
        assert rlnb.to_categorical(spec, value).tolist() == [1, 2]

    def test_a_subclass_converts_by_its_own_method(self):
        class Shifted(Categorical):
            def to_numpy(self, val, safe=None):
                return super().to_numpy(val, safe) + 10

        class Group(Composite):
            pass

        assert rlnb.to_numpy(Composite(a=Shifted(3)), TensorDict(a=T(1))) == {"a": 11}
        assert rlnb.to_one_hot(Group(a=Categorical(3)), TensorDict(a=T(1)))["a"].shape == (3,)
        with pytest.raises(ValueError, match="At 'a'"):
            rlnb.to_numpy(Composite(a=Shifted(3)), TensorDict(a=T(3)), safe=True)


class TestChecks:
    def test_a_value_out_of_bounds_names_its_key(self):
        spec = Composite(arm=Composite(torque=Bounded(-1, 1, (2,))))
        value = TensorDict(arm={"torque": T([0.0, 3.0])})
        assert rlnb.to_numpy(spec, value)["arm"]["torque"][1] == 3
        with pytest.raises(ValueError, match=r"At \('arm', 'torque'\).*3.0 at \[1\] is out of"):
            rlnb.to_numpy(spec, value, safe=True)

    def test_a_conversion_that_changes_nothing_still_checks(self):
        with pytest.raises(AssertionError, match="9 is not one of its categories"):
            rlnb.to_categorical(Categorical(3), T(9), safe=True)
        with pytest.raises(ValueError, match="exactly one hot"):
            rlnb.to_one_hot(OneHot(3), flags("110"), safe=True)

    @pytest.mark.parametrize(
        ("spec", "value", "words"),
        [
            (Bounded(0, 1, (1,)), T([float("nan")]), "nan at"),
            (Bounded(0, 1, (2,)), T([0.5] * 3), r"must end in \(2,\)"),
            (Unbounded(1), T([1]), "convert it to torch.float32"),
            (Unbounded(1), [1.0], "Its type is list"),
            (Categorical(3, dtype=torch.float32), T(0.5), "not one of"),
            (Categorical(3, mask=flags("110")), T([0, 2]), r"2 at \[1\] is forbidden"),
            (Categorical(3, mask=flags("110")), T(9), "not one of"),
            (MultiCategorical([2, 2], mask=flags("1110")), T([1, 1]), r"at \[1\] is forbidden"),
            (OneHot(3, mask=flags("110")), flags("001"), "forbidden by the mask"),
            (OneHot(3, mask=flags("110")), flags("110"), "exactly one hot"),
            (OneHot(2, dtype=torch.int64), T([2, -1]), "zeros and ones"),
            (MultiOneHot([2, 2]), flags("1100"), "exactly one hot"),
            (ZOO["choice"](), T([5.0, 5.0]), "matches none"),
            (ZOO["stack"](), T([[1, 4], [1, 5]]), "At 1: .*5 at"),
            (ZOO["stack"](), T([1, 1, 1]), "must end in the stack's"),
            (Composite(a=Unbounded(1)), TensorDict(), "At 'a'.*lacks it"),
        ],
    )
    def test_each_fault_is_named(self, spec, value, words):
        with pytest.raises(ValueError, match=words):
            rlnb.to_numpy(spec, value, safe=True)

    def test_a_batch_may_mix_the_choices(self):
        value = T([[0.5, 0.5], [10.5, 10.5]])
        assert rlnb.to_numpy(ZOO["choice"](), value, safe=True).shape == (2, 2)

    def test_the_environment_sets_the_default(self, monkeypatch):
        spec, value = Categorical(3), T(9)
        monkeypatch.delenv("CHECK_SPEC_ENCODE", raising=False)
        assert rlnb.to_numpy(spec, value) == 9
        monkeypatch.setenv("CHECK_SPEC_ENCODE", "1")
        assert rlnb.to_numpy(spec, value, safe=False) == 9
        for convert in (rlnb.to_numpy, rlnb.to_one_hot, rlnb.to_categorical):
            with pytest.raises(ValueError, match="outside its Categorical"):
                convert(spec, value)
        monkeypatch.setenv("CHECK_SPEC_ENCODE", "maybe")
        with pytest.raises(ValueError, match="Set it to 0 or 1"):
            rlnb.to_numpy(spec, value)


class TestBadInput:
    def test_an_index_never_spills_into_the_next_variable(self):
        with pytest.raises(ValueError, match=r"2 at \[0\] is not one of"):
            rlnb.to_one_hot(MultiCategorical([2, 3]), T([2, 0]))

    def test_a_wrong_width(self):
        with pytest.raises(ValueError, match="size 3"):
            rlnb.to_categorical(OneHot(3), flags("01"))
        with pytest.raises(ValueError, match=r"must end in \(2,\)"):
            rlnb.to_one_hot(MultiCategorical([2, 3]), T([0, 0, 0]))

    def test_a_key_that_the_spec_lacks(self):
        with pytest.raises(KeyError, match="'b'"):
            rlnb.to_numpy(Composite(a=Unbounded(1)), TensorDict(b=T([1.0])))

    @pytest.mark.parametrize(
        ("convert", "spec", "value", "words"),
        [
            (rlnb.to_numpy, "spec", T(1), "TorchRL spec"),
            (rlnb.to_one_hot, None, T(1), "TorchRL spec"),
            (rlnb.to_one_hot, Unbounded(1), T([1.0]), "categorical or one-hot spec"),
            (rlnb.to_one_hot, Categorical(3), 1, "Expected a tensor"),
            (rlnb.to_numpy, Unbounded(1), np.ones(1), "Expected a tensor"),
            (rlnb.to_numpy, Composite(), T(1), "is a TensorDict"),
            (rlnb.to_numpy, ZOO["stack"](), [1, 1], "tensor or TensorDict"),
        ],
    )
    def test_wrong_types(self, convert, spec, value, words):
        with pytest.raises(TypeError, match=words):
            convert(spec, value)
