"""Random programs, checked against TorchRL and against a run with missing values poisoned."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict.nn import TensorDictSequential as Seq

from rlnb import select_subsequence
from tests.subsequence.helpers import assert_same, data, mix

NAMES = ["a", "b", "c", "d", "e"]
many = settings(max_examples=200)


def some(names, least=0, most=2):
    return st.lists(st.sampled_from(names), min_size=least, max_size=most, unique=True)


def programs(reads=NAMES, writes=NAMES):
    lines = st.lists(st.tuples(some(reads), some(writes, 1)), min_size=1, max_size=7)
    return lines.map(
        lambda lines: [mix(" ".join([*r, ">", *w]), salt) for salt, (r, w) in enumerate(lines, 1)]
    )


def nest(modules, draw):
    if len(modules) < 2 or draw(st.booleans()):
        return Seq(modules)
    cut = draw(st.integers(1, len(modules) - 1))
    return Seq({"left": nest(modules[:cut], draw), "right": nest(modules[cut:], draw)})


def leaves(sequence):
    return [m for m in sequence.modules() if hasattr(m, "in_keys") and not isinstance(m, Seq)]


@many
@given(programs([*NAMES[:3], "p", "p.u", "p.v.w", "p.v"], [*NAMES[:3], "p.u", "p.v.w"]), st.data())
def test_outputs_are_the_parents_and_every_module_is_needed(modules, choices):
    parent = nest(modules, choices.draw)
    wanted = choices.draw(some(parent.out_keys, 1))
    batch = data("a b c p.u p.v.w")
    expected = parent(batch.clone()).select(*wanted)
    selection = select_subsequence(parent, out_keys=wanted)
    assert_same(selection(batch.clone()).select(*wanted), expected)
    members = leaves(selection)
    for left_out in members:
        result = Seq([m for m in members if m is not left_out])(batch.clone())
        assert any(result[name] != expected[name] for name in wanted)


@many
@given(st.data())
def test_the_same_modules_as_torchrl_when_each_key_is_written_once(choices):
    names, modules = ["x", "y", "z"], []
    for index in range(choices.draw(st.integers(1, 8))):
        modules.append(mix(" ".join([*choices.draw(some(names, 1)), f"> k{index}"])))
        names.append(f"k{index}")
    parent = nest(modules, choices.draw)
    supplied = choices.draw(st.none() | some(parent.in_keys, 1, 3))
    wanted = choices.draw(st.none() | some(parent.out_keys, 1, 1))
    try:
        expected = parent.select_subsequence(supplied, wanted)
    except ValueError:
        with pytest.raises(ValueError, match="missing"):
            select_subsequence(parent, supplied, wanted)
        return
    selection = select_subsequence(parent, supplied, wanted)
    assert leaves(selection) == leaves(expected)
    assert (selection.in_keys, selection.out_keys) == (expected.in_keys, expected.out_keys)


def poisoned_run(parent, batch):
    """Run every module. A missing value is None, and so is all that depends on it."""
    values = dict(batch.items())
    waiting = set(values) - set(parent.in_keys)
    for module in parent.module:
        inputs = [values.get(name) for name in module.in_keys]
        displaced = waiting & set(module.out_keys)
        waiting -= displaced
        runs = not displaced and all(value is not None for value in inputs)
        outputs = module.module(*inputs) if runs else [None] * len(module.out_keys)
        for name, value in zip(module.out_keys, outputs, strict=True):
            values[name] = batch[name] if name in displaced else value
    return values


@many
@given(programs(), st.data())
def test_inputs_give_the_right_value_or_an_error(modules, choices):
    parent = Seq(modules)
    supplied = choices.draw(some(sorted({*parent.in_keys, *parent.out_keys}), 0, 4))
    [wanted] = choices.draw(some(parent.out_keys, 1, 1))
    batch = data(" ".join(supplied))
    expected = poisoned_run(parent, batch)[wanted]
    if expected is None or expected is batch.get(wanted, None):
        with pytest.raises(ValueError, match="Cannot" if expected is None else "already holds"):
            select_subsequence(parent, supplied, [wanted])
    else:
        assert select_subsequence(parent, supplied, [wanted])(batch)[wanted] == expected


@many
@given(programs(), st.data())
def test_partial_tolerant_agrees_with_the_parent_on_any_input(modules, choices):
    parent = Seq(modules, partial_tolerant=True)
    present = [name for name in parent.in_keys if choices.draw(st.booleans())]
    wanted = choices.draw(st.sampled_from(parent.out_keys))
    batch = data(" ".join(present))
    expected = parent(batch.copy()).get(wanted, None)
    assert select_subsequence(parent, None, [wanted])(batch.copy()).get(wanted, None) == expected
    if expected is None or expected is batch.get(wanted, None):
        with pytest.raises(ValueError, match=r"missing|already holds"):
            select_subsequence(parent, present, [wanted])
    else:
        assert select_subsequence(parent, present, [wanted])(batch)[wanted] == expected
