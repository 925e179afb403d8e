from dataclasses import replace
from itertools import islice

import pytest

import rlnb
from rlnb import lab
from rlnb.benchmarks.learning import learn
from rlnb.benchmarks.tasks import DQN, RECURRENT
from rlnb.lessons.exercises.whole_loop import shares_exercise, speedup_exercise, training_exercise
from rlnb.lessons.whole_loop import (
    LiveCurves,
    plot_curves,
)
from tests.benchmarks.conftest import shorten

PNG = b"\x89PNG"


def test_the_recurrent_agent_learns_with_rlnb():
    first, last = learn(RECURRENT, "rlnb", tests=1)
    assert abs(first["return"]) < 0.3 and last["return"] > RECURRENT.bar
    assert (first["frames"], last["frames"]) == (0, RECURRENT.frames)


@pytest.mark.parametrize(("tests", "frames"), [(2, [0, 24, 32]), (9, [0, 20, 24, 28, 32])])
def test_the_tests_are_spread_over_the_updates(tests, frames):
    rows = list(learn(shorten(DQN), "torchrl", tests=tests))
    assert [row["frames"] for row in rows] == frames
    assert rows == sorted(rows, key=lambda row: row["seconds"])


def test_the_button_trains_and_redraws():
    live = LiveCurves([shorten(DQN)])
    empty = live.image.value
    live.seed.value, live.length.value = 2, "full"
    live.button.click()
    assert [rows[-1]["frames"] for rows in live.curves.values()] == [32, 32]
    assert "seed 2" in live.caption.value
    assert live.image.value != empty and bytes(live.image.value).startswith(PNG)
    assert live.status.value == "" and not live.button.disabled


@pytest.mark.parametrize(
    ("error", "words"), [(KeyboardInterrupt(), "Interrupted"), (ValueError("<b>"), "&lt;b&gt;")]
)
def test_the_button_survives_a_failure(error, words):
    def fail(policy):
        raise error

    live = LiveCurves([replace(DQN, test_env=fail)])
    live.button.click()
    assert words in live.status.value and not live.button.disabled


def test_the_exercises_have_the_right_solutions():
    assert shares_exercise.solution({"a": 0.75, "b": 0.25}, {"a": 3}) == {"a": 0.5, "b": 0.5}
    assert speedup_exercise.solution(0.75, 2) == 3
    assert speedup_exercise.solution(0.5, 2) is None


def test_an_interrupt_leaves_the_curves_so_far_with_their_seed():
    envs = [DQN.test_env(None) for _ in range(3)]

    def interrupted_at_the_fourth(policy):
        if not envs:
            raise KeyboardInterrupt
        return envs.pop()

    live = LiveCurves([replace(shorten(DQN), test_env=interrupted_at_the_fourth)])
    live.seed.value, live.length.value = 3, "full"
    live.button.click()
    assert [len(rows) for rows in live.curves.values()] == [3]
    assert "seed 3" in live.caption.value and "Stopped early" in live.caption.value
    assert live.image.value == lab.picture(plot_curves(live.curves, live.tasks, ["seconds"])).png


def test_the_profilers_advice_alone_does_not_solve_the_speed_exercise():
    def advised(env, policy, loss, optimizer, turns):
        options = {"frames_per_batch": 32, "auto_register_policy_transforms": False}
        batches, loss = iter(rlnb.Collector(env, policy, **options)), rlnb.non_functional(loss)
        updater, log = rlnb.SoftUpdate(loss, tau=0.1), []
        for batch in islice(batches, turns):
            log.append(sum(batch[t]["action_value"].max().item() for t in range(32)) / 32)
            loss(batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            updater.step()
        return log

    assert "a rule is broken" in training_exercise.check(advised).details
