import re

import pytest

import rlnb
from rlnb.lessons import replay as lesson
from rlnb.lessons.replay import _workloads as work
from tests.lessons.test_course import NOTEBOOKS, cells


@pytest.mark.parametrize(
    "make",
    [
        lambda: work.with_a_list(300),
        lambda: work.extending(300),
        lambda: work.slicing(300),
        lambda: work.epoch(128),
        lambda: work.in_lanes(2),
    ],
)
def test_the_contenders_do_the_same_work(make):
    comparison = rlnb.compare(make(), seconds=0.01)
    assert (comparison.agreed, comparison.errors) == (["torchrl", "rlnb"], {})


@pytest.mark.parametrize(
    "make",
    [
        lambda: work.prefetching(300),
        lambda: work.prioritizing(300),
        lambda: work.slicing_at_two_sizes(200, 400, prioritized=True),
    ],
)
def test_the_contenders_that_cannot_agree_still_run(make):
    comparison = rlnb.compare(make(), seconds=0.01)
    assert "rlnb" in comparison.times and not comparison.errors


def test_the_closing_loop_sets_priorities():
    (path,) = (path for path in NOTEBOOKS if path.name.startswith("11"))
    closing = "".join(cells(path, "markdown")[-1]["source"])
    (code,) = re.findall(r"```python\n(.*?)```", closing, re.S)
    names = {
        "collector": lesson.transitions(400).split(200),
        "loss": lambda batch: batch.set("td_error", 5 + batch["next", "reward"]),
    }
    exec(code, names)
    assert names["buffer"].sampler.default_priority > 5
