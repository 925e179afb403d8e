import linecache
import re
import sys

import nbformat
import pytest
import torch
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymEnv

import rlnb
from rlnb.lab.profiler._edits import Sources, add_fused, use_rlnbs
from rlnb.lessons._notebooks import refresh_notebook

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


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (
            ["a = Collector(x)", "b = Collector(y)"],
            ["b = rlnb.Collector(y)", "a = rlnb.Collector(x)"],
        ),
        (
            ["a = Collector(x)", "b = Collector(y)", "b = rlnb.Collector(y)"],
            ["a = rlnb.Collector(x)"],
        ),
        (
            ["a = Collector(x)", "a = rlnb.Collector(x)", "a = Collector(x)"],
            ["a = rlnb.Collector(x)"],
        ),
        (["a = Collector(x)", "a = iter(a)"], ["a = rlnb.Collector(x)"]),
        (["me.a = Collector(x)", "me.a = Collector(y)"], ["me.a = rlnb.Collector(y)"]),
        (["def make():\n    Collector(x)", "def make():\n    rlnb.Collector(x)"], []),
    ],
)
def test_in_a_notebook_a_cell_that_was_edited_counts_as_it_is_now(cells, expected, monkeypatch):
    monkeypatch.setattr(linecache, "cache", {})
    monkeypatch.setattr(sys.modules["__main__"], "In", ["", *cells], raising=False)
    for cell in cells:  # The kernel names a cell after its code.
        name = f"ipykernel_1/{hash(cell)}.py"
        linecache.cache[name] = len(cell), None, f"{cell}\n".splitlines(keepends=True), name
    edits = Sources({name: NAMES}).where_called("Collector", use_rlnbs("Collector"))
    assert changes(edits) == expected


def test_in_a_real_kernel_the_optimizer_that_is_left_is_named_with_its_cell(tmp_path):
    first, second = (
        f"{name} = torch.optim.Adam(net[{n}].parameters())" for n, name in enumerate("ab")
    )
    profile = """with rlnb.profile(0.001) as p:
    while p.samples < 100:
        a.step(), b.step()
print(p)"""
    start = """import torch, rlnb
net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
net(torch.ones(2)).sum().backward()"""
    cells = [start, first, second, profile, f"{second[:-1]}, fused=True)", profile]
    path = tmp_path / "two.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)]), path)
    refresh_notebook(path)
    before, after = (c.outputs[0].text for c in nbformat.read(path, 4).cells[3::2])
    assert re.findall(r"at (cell.*)", before) == [
        f"cell [3], line 1  {second}",
        f"cell [2], line 1  {first}",
    ]
    assert re.findall(r"at (cell.*)", after) == [f"cell [2], line 1  {first}"]


def test_two_pieces_of_advice_in_words_for_one_line_both_show_with_their_classes():
    makers = Collector, ReplayBuffer  # so that no line builds either by its name
    batches = iter(makers[0](GymEnv("CartPole-v1"), frames_per_batch=1))
    buffer = makers[1](storage=LazyTensorStorage(10))
    with rlnb.profile(0.001) as p:
        while p.samples < 200:
            buffer.extend(next(batches))
    for cls in ("Collector", "ReplayBuffer"):
        assert f"where the {cls} is built, use rlnb.{cls}" in repr(p)
