"""Statistics, plots and the widget."""

import math
from functools import partial

import numpy as np
import pytest
from scipy import stats

import rlnb
from rlnb.experiments import _statistics as statistics
from rlnb.experiments._widget import Browser

run = partial(rlnb.experiment, workers=1, progress=False)


def scored(**groups):
    seeds = len(next(iter(groups.values())))
    return run(lambda seed, name: {"return": groups[name][seed]}, seeds, {"name": list(groups)})


def texts(figure):
    return " ".join(text.get_text() for text in figure.findobj(lambda x: hasattr(x, "get_text")))


def test_the_summary_is_scipys():
    values = [1.0, 4.0, 2.0, 50.0, 3.0, 9.0, 7.0, 5.0]
    row = scored(a=values).summary().iloc[0]
    assert row["mean"] == np.mean(values)
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert (row["mean_low"], row["mean_high"]) == pytest.approx((low, high))
    assert row["iqm"] == (3 + 4 + 5 + 7) / 4
    # Against a constant, SciPy's test of two trimmed means is that of one.
    yuen = stats.ttest_ind(values, [0.0] * 8, trim=0.25, equal_var=False).confidence_interval()
    assert (row["iqm_low"], row["iqm_high"]) == pytest.approx(tuple(yuen))


@pytest.mark.parametrize("interval", [statistics.mean_interval, statistics.iqm_interval])
@pytest.mark.parametrize("seeds", [2, 3, 4, 5, 8, 20])
def test_an_interval_covers_the_truth_on_normal_returns(interval, seeds):
    _, low, high = interval(np.random.default_rng(0).normal(size=(seeds, 20_000)), 0.95)
    assert 0.93 <= np.mean((low <= 0) & (high >= 0)) <= 0.99


def test_a_score_is_the_mean_of_the_last_values():
    results = run(lambda seed: [{"a": 1}, {"a": 2}, {"a": 6}, {"b": 0}], 2)
    assert [results.summary("a", last=n)["mean"][0] for n in (1, 2, 9)] == [6, 4, 3]


def test_one_seed_has_no_interval_and_says_why():
    results = run(lambda seed: [{"a": 1}, {"a": 2}], 1)
    row = results.summary().iloc[0]
    assert row["mean"] == row["iqm"] == 2
    assert row[["mean_low", "mean_high", "iqm_low", "iqm_high"]].isna().all()
    assert "one seed" in row["note"]
    assert "one seed" in texts(results.plot())
    assert results.curves()["low"].isna().all()


def test_runs_without_a_score_are_counted_out_loud():
    results = scored(a=[1, math.nan, 3], b=[math.nan] * 3)
    assert results.summary()["runs"].tolist() == [2, 0]
    assert results.summary()["note"][0] == "1 failed or without a score"
    assert "4 failed" in results.compare()["note"][0]
    assert results.compare()["verdict"][0] == "no clear difference"


@pytest.mark.parametrize(
    ("a", "b", "probability", "p", "verdict"),
    [
        ([1, 2, 3, 4, 5], [6, 7, 8, 9, 10], 0, 2 / 252, "name=b is higher"),
        ([9] * 5, [1] * 5, 1, 2 / 252, "name=a is higher"),
        ([9] * 3, [1] * 3, 1, 0.1, "no clear difference"),
        ([1, 3, 5], [2, 3, 4], 0.5, 1, "no clear difference"),
        ([1] * 12, [1] * 12, 0.5, 1, "no clear difference"),
    ],
)
def test_compare(a, b, probability, p, verdict):
    row = scored(a=a, b=b).compare().iloc[0]
    assert row["probability"] == probability
    assert row["p_value"] == pytest.approx(p)
    assert row["verdict"] == verdict
    assert ("too few seeds" in row.get("note", "")) == (len(a) == 3)


def test_equal_settings_seldom_differ_however_many_pairs_there_are():
    draws = np.random.default_rng(0).normal(size=(100, 4, 8))
    tables = [scored(**dict(zip("abcd", each, strict=True))).compare() for each in draws]
    assert sum((table["verdict"] != "no clear difference").any() for table in tables) <= 8


def test_holm():
    adjusted = statistics.holm(np.array([0.04, 0.01, 0.03, 0.6]))
    assert adjusted == pytest.approx([0.09, 0.04, 0.09, 0.6])


def ragged(seed):
    rows = [
        [(0, 0), (10, 10), (20, 20), (30, 30)],
        [(5, 7), (15, 17)],
        [(0, 4), (10, 14), (20, math.nan), (30, 34)],
    ]
    for frames, value in rows[seed]:
        yield {"frames": frames, "return": value}
        yield {"frames": frames + 1, "loss": 0}


def test_ragged_runs_share_an_axis_and_each_part_says_what_it_rests_on():
    results = run(ragged, 3)
    curves = results.curves("return", "frames")
    assert curves["frames"].tolist() == [0, 5, 10, 15, 20, 30]
    assert curves["runs"].tolist() == [2, 3, 3, 2, 1, 2]
    assert curves["mean"].tolist() == [2, 7, 12, 16, 20, 32]
    top, bottom = results.plot("return", x="frames", seeds=True).axes
    assert top.lines[0].get_ydata().tolist() == curves["mean"].tolist()
    assert bottom.lines[0].get_ydata().tolist() == curves["runs"].tolist()
    assert len(top.collections[0].get_paths()) == 3


def test_unknown_names_are_refused_with_the_known_ones():
    results = run(ragged, 3)
    with pytest.raises(KeyError, match="frames, return, loss"):
        results.plot("reward")
    with pytest.raises(ValueError, match="both"):
        results.plot("return", x="loss")
    with pytest.raises(ValueError, match="two settings"):
        results.compare()
    with pytest.raises(ValueError, match=r"\[0, 1, 2\]"):
        results.select(seed=7)
    assert len(results.select(seed=[0, 2]).runs) == 2


def test_the_widget_follows_its_controls_and_text_stays_text():
    def train(seed, name):
        if name == "bad":
            raise ValueError("<i>")
        return [{"<u>": seed, "return": 5}] * 2

    with pytest.warns(UserWarning, match="failed"):
        browser = Browser(run(train, 2, {"name": ["<s>", "$x_$", "bad"]}))
    first = browser.image.value
    browser.metric.value = "<u>"
    assert browser.image.value != first
    assert all(f"&lt;{x}&gt;" in browser.caption.value for x in "sui")
    assert not any(f"<{x}>" in browser.caption.value for x in "sui")
    browser.settings.value = ["name=$x_$"]
    assert "&lt;s" not in browser.caption.value
    browser.settings.value = []
    assert not browser.image.value
