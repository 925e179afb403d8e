import numpy as np
import pytest

import rlnb
from rlnb.lab import Disagreement


@pytest.fixture
def make(clock):
    def make(width, kind="x"):
        return {"a": clock.taking(0.01 * width), "b": clock.taking(0.02)}

    return make


def test_one_parameter_gives_times_and_ratios_on_log_axes(make):
    result = rlnb.sweep(make, width=np.array([1, 2, 8]))
    assert [c.speedup("b") for c in result.comparisons] == pytest.approx([0.5, 1, 4])
    assert type(result.rows()[0]["width"]) is int
    times, ratios = result.plot().axes
    assert (times.get_xscale(), times.get_yscale()) == ("log", "log")
    assert ratios.get_lines()[1].get_ydata() == pytest.approx([0.5, 1, 4])
    assert len(ratios.collections) == 2  # a band for each candidate


def test_further_parameters_give_panels(make):
    result = rlnb.sweep(make, width=[1, 2], kind=["p", "q", "r", "s"])
    assert len(result.rows()) == 16
    assert [axes.get_title() for axes in result.plot().axes] == [f"kind = {k}" for k in "pqrs"]


def test_values_need_not_be_numbers(make):
    axes = rlnb.sweep(lambda kind: make(1), kind=["lstm", "gru"]).plot().axes[0]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["lstm", "gru"]


def test_a_candidate_that_raises_leaves_a_gap_and_is_listed(clock, displayed):
    def make(n):
        return {"a": clock.taking(0.1), "b": clock.taking(lambda: 0.1 / (n - 1))}

    result = rlnb.sweep(make, n=[1, 2])
    assert np.isnan(result.plot().axes[0].get_lines()[1].get_ydata()).tolist() == [True, False]
    result._ipython_display_()
    assert "ZeroDivisionError" in displayed[1].html


def test_a_disagreement_names_its_setting(clock):
    with pytest.raises(Disagreement, match="At n = 2, 'b' disagrees"):
        rlnb.sweep(lambda n: {"a": clock.taking(1, 1), "b": clock.taking(1, n)}, n=[1, 2])


@pytest.mark.parametrize("function", [rlnb.sweep, rlnb.explore])
@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({}, "Name a parameter"),
        ({"width": 3}, r"width=\[3\]"),
        ({"width": []}, "no values"),
        ({"width": [1], "depth": [1]}, "depth"),
    ],
)
def test_bad_input(function, make, parameters, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(make, **parameters)
