import sys

import pytest
import torch
from tensordict import TensorDict, lazy_stack

from rlnb import lab
from rlnb.lab._diagrams import _lay_out, _leaves


def test_count_tells_temporaries_from_views_and_in_place_work():
    x = torch.ones(4)
    counts = lab.count({"fresh": lambda: x * 2 + 1, "in place": lambda: x.view(2, 2).mul_(1)})
    assert (counts["fresh"].operations, counts["fresh"].allocations) == (2, 2)
    assert (counts["fresh"].bytes, counts["fresh"].python_calls) == (32, 1)
    assert counts["in place"].by_operation == {"view": 1, "mul_": 1}
    assert counts["in place"].allocations == 0
    assert "mul_ ×1" in counts._repr_html_()


def double_in_place(x):
    return x.mul_(2)


def unsolved(x):
    raise NotImplementedError


DOUBLING = lab.Exercise(double_in_place, lambda: [(torch.tensor([2.0]),), (torch.tensor([3.0]),)])


@pytest.mark.parametrize(
    ("answer", "summary", "detail"),
    [
        (lambda x: x + x, "Right on all 2 cases.", ""),
        (lambda x: x.mul_(x), "Wrong on case 2 of 2.", "x: tensor([3.])"),
        (lambda x: x.nope, "Wrong on case 1 of 2.", "AttributeError"),
        (lambda x: "<b>", "Wrong on case 1 of 2.", "&lt;b&gt;"),
        (unsolved, "Not solved yet.", ""),
    ],
)
def test_exercise_verdicts(answer, summary, detail):
    verdict = DOUBLING.check(answer)
    assert repr(verdict) == summary
    assert verdict.passed == summary.startswith("Right")
    assert detail in verdict._repr_html_()
    assert "def double_in_place" in verdict._repr_html_().partition("<details>")[2]


def test_source_and_table():
    assert "return x.mul_(2)" in lab.source(double_in_place).markdown
    shown = lab.table([{"<a>": 1234.5, "b": "<i>"}, {"b": None}], "Times")
    assert shown.text == "Table: Times"
    assert all(text in shown.html for text in ("&lt;a&gt;", "&lt;i&gt;", "1,234"))


def test_a_contender_keeps_its_colour():
    assert lab.colour("torchrl vmap") == lab.colour("TorchRL") != lab.colour("rlnb")


def test_graph_edges_run_left_to_right_and_nodes_do_not_overlap():
    edges = [("a", "b"), ("b", "c"), ("a", "c"), ("z", "c")]
    routes, place = _lay_out(list("abcz"), edges)
    assert [[place[node][0] for node in route] for route in routes] == [
        [0, 1],
        [1, 2],
        [0, 1, 2],
        [1, 2],
    ]
    assert len(set(place.values())) == len(place)
    assert lab.draw_graph(edges, marked="ab").png != lab.draw_graph(edges).png


def test_sharing_diagram_tells_a_reference_from_a_copy():
    stack = lazy_stack([TensorDict(x=torch.ones(1), name="a"), TensorDict(y={"z": torch.ones(5)})])
    assert [path for path, _ in _leaves(stack)] == ["[0].x", "[1].y.z"]
    shared, copied = (lab.draw_sharing({"a": stack, "b": stack.clone(deep)}) for deep in (0, 1))
    assert shared.png != copied.png


def test_start_swallows_the_notice_of_an_old_gym(tmp_path, monkeypatch, capsys):
    (tmp_path / "gym.py").write_text("import sys; print('unmaintained', file=sys.stderr)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "gym", raising=False)
    lab.start()
    assert sys.modules.pop("gym").__file__ == str(tmp_path / "gym.py")
    assert capsys.readouterr().err == ""
