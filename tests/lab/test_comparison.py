import json
import math
import random
from collections import namedtuple
from dataclasses import replace
from importlib.metadata import PackageNotFoundError
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rlnb
from rlnb.lab import Candidate, Disagreement, _timing
from rlnb.lab._statistics import median_interval


def fail(*_):
    raise ValueError("no <b>luck</b>")


def test_ratios_and_verdicts(clock):
    times = {"naive": 0.008, "torchrl": 0.004, "rlnb": 0.001}
    result = rlnb.compare({name: clock.taking(t) for name, t in times.items()})
    assert result.baseline == "torchrl"
    assert result.speedup("rlnb") == pytest.approx(4)
    assert result.interval("naive") == pytest.approx((0.5, 0.5))
    assert result.seconds("rlnb") == pytest.approx(0.001)
    assert [row["verdict"] for row in result.rows()] == ["slower", "baseline", "faster"]
    assert json.loads(json.dumps(result.rows())) == result.rows()
    assert result.machine["torch"].startswith(torch.__version__.split("+")[0])
    assert "4.00×" in repr(result)


@pytest.mark.parametrize(
    ("baseline", "chosen"), [(None, "torchrl b"), ("c", "c"), (("torchrl a", "c"), "c")]
)
def test_the_fastest_of_several_baselines_is_used(clock, baseline, chosen):
    times = {"torchrl a": 0.03, "torchrl b": 0.02, "c": 0.01}
    result = rlnb.compare({name: clock.taking(t) for name, t in times.items()}, baseline)
    assert result.baseline == chosen


def test_drift_and_noise_give_no_clear_difference(clock):
    noise = random.Random(1)
    call = clock.taking(lambda: 0.01 * (1 + clock.now) * noise.uniform(0.8, 1.2))
    result = rlnb.compare({"a": call, "b": call})
    assert result.verdict("b") == "no clear difference"
    assert result.speedup("b") == pytest.approx(1, abs=0.1)


def test_slow_first_calls_and_set_up_are_off_the_clock(clock):
    costs = iter([50.0, 20.0])
    cold = clock.taking(lambda: next(costs, 0.01))
    prepared = Candidate(clock.taking(0.01), setup=clock.taking(0.5))
    result = rlnb.compare({"cold": cold, "prepared": prepared})
    assert [*result.times["cold"], *result.times["prepared"]] == pytest.approx([0.01] * 14)


@pytest.mark.parametrize("interrupted_call", [1, 2, 5])
def test_an_interruption_in_the_warm_up_does_not_bias_the_rounds(
    clock, monkeypatch, interrupted_call
):
    monkeypatch.setattr(_timing, "synchronise", clock.taking(1e-5))  # each block's fixed cost
    costs = iter([1e-5] * interrupted_call + [0.01])
    unlucky = clock.taking(lambda: next(costs, 1e-5))
    result = rlnb.compare({"a": clock.taking(1e-5), "b": unlucky}, seconds=0.1)
    assert result.speedup("b") == pytest.approx(1)


def test_a_call_that_is_slow_only_now_and_then_keeps_to_its_time(clock):
    costs = cycle([1e-7] * 9 + [0.01])
    rlnb.compare({"a": clock.taking(lambda: next(costs))}, seconds=0.3)
    assert clock.now < 1


def test_queued_work_is_waited_for(clock, monkeypatch):
    queue = []

    def synchronise():
        clock.now += sum(queue)
        queue.clear()

    monkeypatch.setattr(_timing, "synchronise", synchronise)
    result = rlnb.compare({"gpu": lambda: queue.append(0.01)})
    assert result.seconds("gpu") == pytest.approx(0.01)


def test_a_disagreement_stops_the_comparison_before_timing():
    calls = []
    with pytest.raises(Disagreement, match="'b' disagrees with 'a'"):
        rlnb.compare({"a": lambda: calls.append(1) or 1, "b": lambda: 2})
    assert calls == [1]


@pytest.mark.parametrize("check", [True, torch.testing.assert_close, torch.isclose])
def test_candidates_that_share_a_buffer_are_still_told_apart(check):
    buffer = torch.zeros(2)
    with pytest.raises(Disagreement):
        rlnb.compare({"a": lambda: buffer.fill_(1), "b": lambda: buffer.fill_(2)}, check=check)


def test_a_check_gets_named_tuples_and_can_differentiate(clock):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    pair = namedtuple("Pair", ["best", "shape"])

    def check(expected, actual):
        (gradient,) = torch.autograd.grad(actual.best.values, x)
        assert (gradient.tolist(), actual.shape.numel()) == ([0, 1], 2)
        return torch.isclose(expected.best.values, actual.best.values)

    call = clock.taking(0.1, pair(x.max(0), x.shape))
    assert rlnb.compare({"a": call, "b": call}, check=check).agreed == ["a", "b"]


def test_a_result_that_cannot_be_compared_is_named():
    def call():
        return [SimpleNamespace(x=torch.zeros(2))]

    with pytest.raises(TypeError, match=r"result\[0\], of type SimpleNamespace.*check="):
        rlnb.compare({"a": call, "b": call})


def test_state_is_checked_through_result():
    def adding(amount):
        return Candidate(lambda x: x.add_(amount), lambda: torch.zeros(2), lambda x: x.abs())

    assert rlnb.compare({"a": adding(1), "b": adding(-1)}, seconds=0.01).agreed == ["a", "b"]
    with pytest.raises(Disagreement):
        rlnb.compare({"a": adding(1), "b": adding(2)})


def test_what_was_not_checked_is_not_said_to_agree(clock):
    one, two, nothing = (clock.taking(0.1, value) for value in (1, 2, None))
    assert rlnb.compare({"a": one, "b": two}, check=False).agreed == []
    assert rlnb.compare({"a": nothing, "b": nothing}).agreed == []
    floor = Candidate(two, check=False)
    assert rlnb.compare({"floor": floor, "a": one, "b": one}).agreed == ["a", "b"]
    assert rlnb.compare({"a": one, "b": two}, check=lambda a, b: a < b).agreed == ["a", "b"]
    with pytest.raises(Disagreement, match="returned False"):
        rlnb.compare({"a": one, "b": two}, check=lambda a, b: torch.tensor(a > b))


def test_random_candidates_start_alike_and_leave_the_generators_alone():
    def draw():
        return torch.rand(1).item(), np.random.rand(), random.random()

    rlnb.lab.start(3)
    expected = draw()
    rlnb.lab.start(3)
    assert rlnb.compare({"a": draw, "b": draw}, seconds=0.01).agreed == ["a", "b"]
    assert draw() == expected


def test_threads_are_restored_after_an_interrupt():
    seen = []

    def interrupted():
        seen.append(torch.get_num_threads())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rlnb.compare({"a": interrupted}, threads=2)
    assert (seen, torch.get_num_threads()) == ([2], 1)


@pytest.mark.parametrize("good_calls", [0, 1, 4])
def test_a_candidate_that_raises_is_reported(clock, good_calls):
    costs = iter([0.1] * good_calls)
    result = rlnb.compare(
        {"a": clock.taking(0.1), "b": clock.taking(lambda: next(costs, 0) or fail())}
    )
    assert result.verdict("b") == "raised ValueError: no <b>luck</b>"
    assert result.rows()[1]["seconds"] is None
    with pytest.raises(RuntimeError, match="'b' has no time"):
        result.speedup("b")


def test_a_baseline_that_raises(clock):
    candidates = {"torchrl": fail, "rlnb": clock.taking(0.1)}
    assert rlnb.compare(candidates).baseline == "rlnb"
    named = rlnb.compare(candidates, baseline="torchrl")
    assert named.verdict("rlnb") == "no baseline to compare with"
    assert len(named.plot().axes[0].patches) == 2
    with pytest.raises(RuntimeError, match="Every candidate raised"):
        rlnb.compare({"a": fail})


def test_display_keeps_text_as_text_and_times_out_of_plain_text(clock, displayed):
    name = r"<i>$\oops$</i>"
    rlnb.compare({name: clock.taking(0.1), "b": fail}, title="<u>")._ipython_display_()
    table, plot = displayed
    assert not any(tag in table.html for tag in ("<i>", "<u>", "<b>luck"))
    assert "&lt;i&gt;" in table.html
    assert "100 ms" in table.html
    assert table.text == "Results were not checked. b raised ValueError."
    assert plot.png.startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("candidates", "options", "message"),
    [
        ({}, {}, "nothing to compare"),
        ([fail], {}, "dict of calls"),
        ({"a": torch.zeros(1)}, {}, "Pass `lambda"),
        ({1: fail}, {}, "with a string"),
        ({"a": fail}, {"baseline": "z"}, "'z' is not among"),
        ({"a": fail}, {"check": "yes"}, "check must be"),
        ({"a": fail}, {"seconds": math.nan}, "seconds must be"),
        ({"a": fail}, {"rounds": 0}, "rounds must be"),
    ],
)
def test_bad_input(candidates, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rlnb.compare(candidates, **options)


@pytest.mark.parametrize(
    ("n", "interval"), [(5, (0, math.inf)), (6, (1, 6)), (9, (2, 8)), (31, (10, 22))]
)
def test_median_interval_takes_the_order_statistics_of_the_sign_test(n, interval):
    assert median_interval(range(n, 0, -1)) == interval


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_work_has_finished_when_compare_returns():
    x = torch.rand(4096, 4096, device="cuda")
    result = rlnb.compare({"a": lambda: x @ x}, seconds=0.05)
    assert torch.cuda.current_stream().query()
    assert result.machine["gpu"]


def test_a_clone_that_is_not_installed_can_compare(clock, monkeypatch):
    def absent(package):
        raise PackageNotFoundError(package)

    monkeypatch.setattr("rlnb.lab._machine.version", absent)
    assert rlnb.compare({"a": clock.taking(0.1)}).machine["rlnb"] == "not installed"


def test_times_that_contradict_a_speed_up_are_explained(clock):
    steady = rlnb.compare({"old": clock.taking(0.02), "new": clock.taking(0.01)})
    old, new = [1.0] * 7 + [1.1, 1.1] + [3.0] * 8, [0.9] * 7 + [2.0, 2.0] + [2.7] * 8
    busy = replace(steady, times={"old": old, "new": new})
    assert busy.verdict("new") == "faster" and busy.seconds("new") > busy.seconds("old")
    assert "the machine's speed changed" in repr(busy)
    assert "the machine's speed changed" not in repr(steady)
