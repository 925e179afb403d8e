import sys
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from torch import nn

from rlnb import lab


def scale(x, gain):
    return x * gain


def cases():
    for size in (1, 40):
        yield torch.rand(size) + 1, torch.tensor(3.0, requires_grad=True)


SCALING = lab.Exercise(scale, cases)


def by_loop(x, gain):
    return torch.stack([value * gain for value in x])


def by_while(x, gain):
    values, result = x.tolist(), []
    while values:
        result.append(values.pop(0) * gain.item())
    return torch.tensor(result)


def by_helper(x, gain):
    return by_loop(x, gain)


def under_no_grad(x, gain):
    with torch.no_grad():
        result = x * gain
    return result


@pytest.mark.parametrize(
    ("options", "answer", "reason"),
    [
        ({"gradients": True}, lambda x, gain: x * gain.detach(), "The gradient by gain differs"),
        ({"unchanged": ["x"]}, lambda x, gain: x.mul_(gain), "x, which must stay as it was"),
        ({"rules": [lab.no_loop]}, by_loop, "loop: `return torch.stack("),
        ({"rules": [lab.no_loop]}, by_while, "It has a loop"),
        ({"rules": [lab.no_loop]}, partial(by_loop), "It has a loop"),
        ({"rules": [lab.no_loop]}, by_helper, "It has a loop"),
        ({"rules": [lab.at_most(operations=3)]}, by_loop, "(mul ×40"),
        ({"rules": [lab.at_most(allocations=1)]}, lambda x, g: x * g + 0, "2 new tensors"),
        ({"rules": [lab.at_most(bytes=lambda x, _: x.nbytes)]}, by_loop, "budget is 4."),
        ({"rules": [lab.at_most(python_calls=1)]}, by_helper, "calls of Python functions"),
        (
            {"rules": [lab.at_most(random_numbers=1)]},
            lambda x, gain: x * gain + 0 * torch.rand_like(x),
            "40 random numbers",
        ),
        ({"rules": [lab.without("div")]}, lambda x, g: x.clone().div_(g**-1), "uses `div_`"),
        ({"rules": [lab.without("tolist")]}, by_while, "uses `tolist`"),
        ({"rules": [lab.calls(by_loop, at_most=0)]}, by_helper, "calls `by_loop`, which"),
    ],
)
def test_an_answer_with_the_right_values_is_refused_for_the_stated_reason(options, answer, reason):
    assert SCALING.check(answer).passed
    exercise = replace(SCALING, **options)
    assert exercise.check(scale).passed
    assert reason in exercise.check(answer).details


def test_a_with_block_is_no_loop_and_tracing_is_left_as_it_was():
    before = sys.gettrace(), sys.getprofile()
    assert replace(SCALING, rules=[lab.no_loop]).check(under_no_grad).passed
    assert (sys.gettrace(), sys.getprofile()) == before


def test_calls_and_gradients_of_a_module_among_the_arguments():
    exercise = lab.Exercise(
        lambda layer, x: layer(x),
        lambda: [(nn.Linear(2, 2), torch.rand(3, 2))],
        gradients=True,
        rules=[lab.calls("layer", at_most=1)],
    )
    by_rows = exercise.check(lambda layer, x: torch.stack([layer(row) for row in x]))
    assert "calls `layer` 3 times" in by_rows.details
    frozen = exercise.check(lambda layer, x: layer.requires_grad_(False)(x))
    assert "gradient by layer['weight']" in frozen.details


def test_preparation_is_free():
    def prepare(x, gain):
        factor = gain.detach() + 0
        return lambda: x * factor

    rules = [lab.at_most(operations=1)]
    exercise = lab.Exercise(prepare, cases, run=lambda f, *a: f(*a)(), rules=rules, prepares=True)
    assert exercise.check(prepare).passed
    assert "2 tensor operations" in exercise.check(lambda x, g: lambda: x * g + 0).details


def test_torchs_own_not_implemented_error_is_shown_with_the_line():
    def averages_integers(x, gain):
        return x.long().lerp_(x.long(), 0.5)

    def unsolved(x, gain):
        raise NotImplementedError("to do")

    class Unsolved:
        def __init__(self, x, gain):
            raise NotImplementedError

    assert SCALING.check(Unsolved).summary == "Not solved yet."
    details = SCALING.check(averages_integers).details
    assert details.startswith("`return x.long().lerp_(x.long(), 0.5)` raised")
    assert "\n\ngain: tensor(3." in details
    assert SCALING.check(unsolved).summary == "Not solved yet."


def test_a_case_says_which_tensors_share_memory():
    def shared():
        x = torch.ones(2)
        yield [x, torch.ones(2)], x[1:]

    exercise = lab.Exercise(lambda many, one: 0, shared)
    assert exercise.check(lambda many, one: 1).details.count("share memory: many[0] and one\n") == 1


def test_the_hint_goes_to_an_answer_that_is_wrong_in_the_same_way():
    exercise = replace(SCALING, mistakes={lambda x, gain: x + gain: "Multiply <b>."})
    verdict = exercise.check(lambda x, gain: gain + x)
    assert verdict.hint == "Multiply <b>."
    assert "Multiply &lt;b&gt;." in verdict._repr_html_()
    assert exercise.check(lambda x, gain: x[0] + gain + 0 * x).hint == ""  # alike on case 1 only


def test_any_loop_gets_the_hint_of_the_one_known_loop():
    exercise = replace(SCALING, rules=[lab.no_loop], mistakes={by_loop: "Use `<mul>`."})
    assert "Use <code>&lt;mul&gt;</code>." in exercise.check(by_while)._repr_html_()


def test_only_a_right_answer_is_raced(clock):
    x, gain = torch.ones(100), torch.tensor(2.0)

    def contenders(answer):
        tick = clock.taking(0.01)
        return {"yours": lambda: answer(x, gain) + tick(), "rlnb": clock.taking(0.02, x * gain)}

    exercise = replace(SCALING, contenders=contenders)
    assert exercise.race(scale).race.speedup("yours") == pytest.approx(2)
    assert "2.00×" in exercise.race(scale)._repr_html_()
    assert exercise.race(torch.add).race is None
    short = exercise.race(lambda x, gain: x[:50] * gain)
    assert (short.passed, short.summary) == (False, "Wrong on the race's larger input.")
    with pytest.raises(ValueError, match="no race"):
        SCALING.race(scale)


def any_input(draw):
    return draw.tensor(draw.integer(1, 4), draw.length()), torch.tensor(3.0)


GENERATED = replace(SCALING, inputs=any_input)


def test_a_failure_on_a_generated_input_is_shrunk_and_the_same_each_time():
    def forgets_the_fourth(x, gain):
        return x * gain + (x.ndim == 2) * (torch.arange(x.shape[-1]) == 3)

    state = torch.get_rng_state()
    assert SCALING.check(forgets_the_fourth).passed
    verdict = GENERATED.check(forgets_the_fourth)
    assert "Mismatched elements: 1 / 4 " in verdict.details
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(99)
    assert GENERATED.check(forgets_the_fourth) == verdict
    assert GENERATED.check(scale).summary == "Right on all 62 cases."


@pytest.mark.parametrize(
    "is_special",
    [
        lambda x: (x == 0).any(),
        lambda x: (x < 0).all(),
        lambda x: x.shape[-1] > 500,
        lambda x: x.storage_offset(),
        lambda x: not x.is_contiguous(),
        lambda x: x.dtype == torch.float64,
    ],
)
def test_generated_tensors_include_what_an_author_leaves_out(is_special):
    assert not GENERATED.check(lambda x, gain: x * gain + bool(is_special(x))).passed


def test_a_verdict_shows_the_layout_or_the_dtype_only_if_it_is_the_cause():
    viewing = GENERATED.check(lambda x, gain: x.view(-1).view(x.shape) * gain).details
    assert "Not contiguous: x" in viewing and "float64" not in viewing
    casting = GENERATED.check(lambda x, gain: x.float() * gain).details
    assert "float64" in casting and "contiguous" not in casting
    assert torch.get_default_dtype() == torch.float32


def test_an_unchanged_module_keeps_its_mode_and_its_frozen_weights():
    exercise = lab.Exercise(lambda layer: 0, lambda: [(nn.Linear(1, 1),)], unchanged=["layer"])
    assert "eval mode" in exercise.check(lambda layer: layer.eval() and 0).details
    assert "frozen" in exercise.check(lambda layer: layer.requires_grad_(False) and 0).details


def test_an_array_is_no_tensor_and_rounding_is_no_error():
    assert "a NumPy array" in SCALING.check(lambda x, g: (x * g).detach().numpy()).details
    cancelling = lab.Exercise(lambda x: x, lambda: [(torch.tensor([1000.0, 0.0]),)])
    assert cancelling.check(lambda x: x + 0.001).passed
    assert not cancelling.check(lambda x: x + 0.1).passed


def test_the_pages_naive_version_joins_the_race_on_the_same_input():
    def contenders(answer):
        x, gain = torch.rand(5), torch.tensor(2.0)
        return {"yours": partial(answer, x, gain), "rlnb": partial(scale, x, gain)}

    verdict = replace(SCALING, contenders=contenders).race(scale, 0.01, naive=by_loop)
    assert verdict.race.agreed == ["naive", "yours", "rlnb"]


def test_an_answer_that_remembers_an_edited_argument_is_refused():
    exercise = replace(SCALING, unchanged=["x"])
    copy_once = cache(torch.clone)
    verdict = exercise.check(lambda x, gain: copy_once(x) * gain)
    assert "not a second one" in verdict.details
    assert exercise.check(scale).passed


def test_a_second_call_may_not_overwrite_the_first_result():
    exercise, buffer = replace(SCALING, unchanged=["x"]), cache(torch.empty)
    verdict = exercise.check(lambda x, gain: buffer(x.shape).copy_(x * gain.detach()))
    assert "overwrote the result of the first" in verdict.details


def test_a_result_may_be_a_view_of_an_argument():
    exercise = lab.Exercise(lambda x, gain: x[:1].clone(), cases, unchanged=["x"])
    assert exercise.check(lambda x, gain: x[:1]).passed
