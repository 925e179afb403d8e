import re

from rlnb.benchmarks.replay import transitions
from tests.lessons.test_course import NOTEBOOKS, cells


def test_the_closing_loop_sets_priorities():
    (path,) = (path for path in NOTEBOOKS if path.name.startswith("11"))
    closing = "".join(cells(path, "markdown")[-1]["source"])
    (code,) = re.findall(r"```python\n(.*?)```", closing, re.S)
    names = {
        "collector": transitions(400).split(200),
        "loss": lambda batch: batch.set("td_error", 5 + batch["next", "reward"]),
    }
    exec(code, names)
    assert names["buffer"].sampler.default_priority > 5
