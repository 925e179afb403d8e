import linecache

import pytest
import torch
from torchrl.collectors import Collector

import rlnb
from rlnb.lab.profiler._edits import Sources, add_fused, use_rlnbs

NAMES = {"torch": torch, "rlnb": rlnb, "Collector": Collector, "Gatherer": Collector}


@pytest.fixture
def sources(tmp_path):
    def write(text):
        (tmp_path / "script.py").write_text(text, encoding="utf-8")
        return Sources({str(tmp_path / "script.py"): NAMES})

    return write


def changes(edits):
    return [edit.change for edit in edits]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("c = Collector(\n    env,\n)", ["c = rlnb.Collector("]),
        ("γ = Gatherer(a), Collector(b)", ["γ = rlnb.Collector(a), rlnb.Collector(b)"]),
        ("c = collectors.Collector(env)  # Collector(", ["c = rlnb.Collector(env)  # Collector("]),
        ("c = rlnb.Collector(env)", []),
        ("c = make()(env), 'Collector(env)'", []),
        ("%time c = Collector(env)", []),
    ],
)
def test_only_the_name_in_a_call_changes(sources, text, expected):
    assert changes(sources(text).where_called("Collector", use_rlnbs("Collector"))) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("torch.optim.Adam(p)", ["torch.optim.Adam(p, fused=True)"]),
        ("torch.optim.Adam(\n    p,\n    lr=(3e-4),\n)", ["lr=(3e-4), fused=True,"]),
        ("torch.optim.Adam(p, foreach=True)", []),
        ("torch.optim.Adam(p, **options)", []),
        ("torch.optim.Adam(p for p in weights)", []),  # The edit would not parse.
    ],
)
def test_fused_is_added_where_it_can_be(sources, text, expected):
    assert changes(sources(text).where_called("Adam", add_fused)) == expected


def test_a_function_that_trains_in_a_loop_is_not_captured(sources, tmp_path):
    place = (str(tmp_path / "script.py"), 1)
    assert sources("def train():\n    for b in data:\n        f(b).backward()").capture(place) == []
    linecache.clearcache()
    edits = sources("@timed\ndef update(b):\n    f(b).backward()").capture(place)
    assert [(edit.line, edit.change) for edit in edits] == [(2, "@rlnb.capture\ndef update(b):")]


def test_in_a_notebook_the_latest_cell_that_builds_the_object_is_meant(monkeypatch):
    cells = ["old = Collector(env)\n", "new = Collector(env)\n", "train()\n"]
    names = [f"ipykernel_1/{number}.py" for number in range(3)]
    for name, cell in zip(names, cells, strict=True):
        monkeypatch.setitem(linecache.cache, name, (len(cell), None, [cell], name))
    edits = Sources({names[2]: NAMES}).where_called("Collector", use_rlnbs("Collector"))
    assert changes(edits) == ["new = rlnb.Collector(env)"]
