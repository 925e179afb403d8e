import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from rlnb.benchmarks import __main__ as command
from rlnb.benchmarks.headline import plot_headline
from rlnb.benchmarks.rows import ROWS
from rlnb.benchmarks.tasks import ALL_TASKS, DQN
from rlnb.benchmarks.updates import recording_cost
from rlnb.lab._machine import describe_machine
from rlnb.lab._reports import FORMAT
from rlnb.lab.profiler import PHASES
from tests.benchmarks.conftest import shorten

PNG = b"\x89PNG"


def cells(table):
    heading, _, *rows = [[c.strip() for c in row.split("|")[1:-1]] for row in table.splitlines()]
    return heading, rows


@pytest.mark.parametrize(("bar", "status"), [(0, 0), (501, 1)])
def test_learn_writes_each_return_and_fails_below_the_bar(bar, status, monkeypatch, tmp_path):
    monkeypatch.setitem(ALL_TASKS, "dqn", replace(shorten(DQN), bar=bar))
    (page := tmp_path / "page.md").write_text("| Agent |\n|---|\n| old |\n")
    assert command.main(["learn", "--tasks", "dqn", "--seeds", "2", "--into", str(page)]) == status
    heading, [(title, _, _, stock, ours)] = cells(page.read_text("utf-8"))
    assert (heading[-2:], title) == (["torchrl", "rlnb"], DQN.title)
    assert stock == ours and len(stock.split(", ")) == 2


def test_a_report_fills_in_its_rows_and_leaves_the_rest(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "benchmarks_format_1.json"
    name = json.loads(stored.read_bytes())["benchmarks"][0]["name"]
    rest = "| `other/row` | 9× | Stays |\n\nProse.\n\n| Case |\n|---|\n| 1 |\n"
    text = f"Machine: old\n\n| Row | Speed-up | Why |\n|---|---|---|\n| `{name}` | old | Mine |\n"
    (page := tmp_path / "page.md").write_text(text + rest, "utf-8")
    assert command.main(["tables", str(stored), "--into", str(page)]) == 0
    written = page.read_text("utf-8")
    assert "old" not in written and written.endswith(f") | Mine |\n{rest}")


def test_the_manual_shows_every_row_and_no_other():
    page = (Path(__file__).parents[2] / "docs" / "benchmarks.md").read_text("utf-8")
    shown = set(re.findall(r"^\| `(\S+/\S+)` \|", page, re.MULTILINE))
    assert shown == {row.name for row in ROWS if row.device == "cpu"}


def test_a_tape_holds_more_for_a_larger_batch():
    assert 0 < recording_cost("DQN", 8, 8)[1] < recording_cost("DQN", 8, 64)[1]


def test_profile_prints_every_phase_and_the_overhead(monkeypatch, capsys):
    monkeypatch.setattr(command, "ALL_TASKS", {"dqn": DQN})
    monkeypatch.setattr("rlnb.benchmarks.profiles.DQN", shorten(DQN))
    monkeypatch.setattr("rlnb.benchmarks.profiles.OVERHEAD_UPDATES", 1)
    assert command.main(["profile", "--seconds", "0.05"]) == 0
    table, rest = capsys.readouterr().out.split("\n\n")
    heading, rows = cells(table)
    assert heading == ["Phase", "dqn"]
    assert [row[0] for row in rows] == list(PHASES)
    assert sum(int(row[1].split("/")[1]) for row in rows) == pytest.approx(100, abs=6)
    assert rest.count("The profiler slows") == 2


@pytest.fixture
def report():
    speedups = {"torchrl": 0.9, "torchrl other": 1.0, "rlnb": 2.0, "floor plain PyTorch": 4.5}
    rows = [{"candidate": name, "speedup": speedup} for name, speedup in speedups.items()]
    entry = {"baseline": "torchrl other", "rows": rows, "error": None}
    benchmarks = [entry | {"name": f"loop/{name}"} for name in ALL_TASKS]
    return {"format": FORMAT, "machine": describe_machine(), "benchmarks": benchmarks}


def test_the_headline_shows_the_reports_numbers(report):
    absences = ["not run"] * 4 + ["no such agent"]
    for panel, absent in zip(plot_headline(report).axes, absences, strict=True):
        assert [bar.get_width() for bar in panel.patches] == [1.0, 4.5, 2.0]
        assert [text.get_text() for text in panel.texts] == ["1.0×", absent, "4.5×", "2.0×"]


def test_the_headline_adds_the_rows_that_compile(report):
    speedups = {"torchrl": 1.0, "rlnb": 6.0, "torch.compile": 1.5, "sbx": 3.0}
    rows = [{"candidate": name, "speedup": speedup} for name, speedup in speedups.items()]
    entry = {"name": "compiled/loop-sac", "baseline": "torchrl", "rows": rows, "error": None}
    report["benchmarks"].append(entry)
    dqn, _, sac, *_ = plot_headline(report).axes
    assert [bar.get_width() for bar in sac.patches] == [1.0, 4.5, 2.0, 1.5, 3.0, 6.0]
    assert [text.get_text() for text in dqn.texts][-3:] == ["not run"] * 3


def test_headline_draws_a_stored_report_unless_a_row_failed(report, tmp_path, capsys):
    stored, figure = tmp_path / "report.json", tmp_path / "headline.png"
    stored.write_text(json.dumps(report))
    assert command.main(["headline", str(figure), "--load", str(stored)]) == 0
    drawn = figure.read_bytes()
    assert drawn.startswith(PNG)

    report["benchmarks"][2]["error"] = "rlnb raised"
    stored.write_text(json.dumps(report))
    with pytest.raises(SystemExit):
        command.main(["headline", str(figure), "--load", str(stored)])
    assert "no result for loop/sac" in capsys.readouterr().err and figure.read_bytes() == drawn


@pytest.mark.parametrize(
    "arguments",
    ["learn --seeds 0", "profile --seconds nan", "headline . --load x"],
)
def test_bad_options_are_refused_before_any_training(arguments, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments.split())
    assert "must" in capsys.readouterr().err
