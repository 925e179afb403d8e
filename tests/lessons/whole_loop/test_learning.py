from dataclasses import replace

import pytest

from rlnb.lessons.whole_loop import (
    DQN,
    NEEDED_SPEEDUP,
    RECURRENT,
    SHARES_AFTER,
    Curve,
    LiveCurves,
    learn,
)
from rlnb.lessons.whole_loop._learning import gain
from tests.lessons.whole_loop.conftest import shorten

PNG = b"\x89PNG"


def test_the_recurrent_agent_learns_with_rlnb():
    *_, curve = learn(RECURRENT, "rlnb", tests=1)
    assert abs(curve.returns[0]) < 0.3 and curve.learned
    assert curve.frames == [0, RECURRENT.frames]


@pytest.mark.parametrize(("tests", "frames"), [(2, [0, 24, 32]), (9, [0, 20, 24, 28, 32])])
def test_the_tests_are_spread_over_the_updates(tests, frames):
    *_, curve = learn(shorten(DQN), "torchrl", tests=tests)
    assert curve.frames == frames and curve.seconds == sorted(curve.seconds)


def test_the_gain_pairs_runs_by_seed():
    seconds = {"torchrl": [8, 30, 20], "rlnb": [4, 10, 2]}
    curves = [
        Curve(DQN, name, seed, seconds=[spent])
        for name in seconds
        for seed, spent in enumerate(seconds[name])
    ]
    assert gain(curves, DQN) == 3


def test_the_button_trains_and_redraws():
    live = LiveCurves([shorten(DQN)])
    empty = live.image.value
    live.seed.value, live.length.value = 2, "full"
    live.button.click()
    runs = [(curve.contender, curve.seed, curve.frames[-1]) for curve in live.curves]
    assert runs == [("torchrl", 2, 32), ("rlnb", 2, 32)]
    assert live.image.value != empty and bytes(live.image.value).startswith(PNG)
    assert live.status.value == "" and not live.button.disabled


@pytest.mark.parametrize(
    ("error", "words"), [(KeyboardInterrupt(), "Interrupted"), (ValueError("<b>"), "&lt;b&gt;")]
)
def test_the_button_survives_a_failure(error, words):
    def fail(policy):
        raise error

    live = LiveCurves([replace(DQN, evaluate=fail)])
    live.button.click()
    assert words in live.status.value and not live.button.disabled


def test_the_exercises_have_the_right_solutions_and_catch_likely_slips():
    assert SHARES_AFTER.solution({"a": 0.75, "b": 0.25}, {"a": 3}) == {"a": 0.5, "b": 0.5}
    assert NEEDED_SPEEDUP.solution(0.75, 2) == 3
    assert NEEDED_SPEEDUP.solution(0.5, 2) is None

    def forgets_the_new_total(shares, speedups):
        return {phase: share / speedups.get(phase, 1) for phase, share in shares.items()}

    assert not SHARES_AFTER.check(forgets_the_new_total).passed
    assert not NEEDED_SPEEDUP.check(lambda share, gain: share / (1 / gain - 1 + share)).passed
