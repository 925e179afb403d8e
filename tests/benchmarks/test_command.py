import json
from dataclasses import replace

import pytest

from rlnb.benchmarks import __main__ as command
from rlnb.benchmarks.headline import plot_headline
from rlnb.benchmarks.tasks import ALL_TASKS, DQN
from rlnb.lab._machine import describe_machine
from rlnb.lab._reports import FORMAT
from rlnb.lab.profiler import PHASES
from tests.benchmarks.conftest import shorten

PNG = b"\x89PNG"


@pytest.mark.parametrize(("bar", "status"), [(0, 0), (501, 1)])
def test_learn_prints_each_run_and_says_if_one_missed(bar, status, monkeypatch, capsys):
    monkeypatch.setitem(ALL_TASKS, "dqn", replace(shorten(DQN), bar=bar))
    arguments = ["learn", "--tasks", "dqn", "--seeds", "2"]
    assert command.main(arguments) == status
    rows = capsys.readouterr().out.splitlines()[1:-1]
    runs = [" ".join(row.split()[3:5]) for row in rows]
    assert runs == ["torchrl 0", "rlnb 0", "rlnb 1", "torchrl 1"]
    assert all(row.endswith("missed") == bool(status) for row in rows)


def test_profile_prints_every_phase_and_the_overhead(monkeypatch, capsys):
    monkeypatch.setattr(command, "ALL_TASKS", {"dqn": DQN})
    monkeypatch.setattr("rlnb.benchmarks.profiles.DQN", shorten(DQN))
    monkeypatch.setattr("rlnb.benchmarks.profiles.OVERHEAD_UPDATES", 1)
    assert command.main(["profile", "--seconds", "0.05"]) == 0
    table, rest = capsys.readouterr().out.split("\n\n")
    heading, _, *rows = [[c.strip() for c in row.split("|")[1:-1]] for row in table.splitlines()]
    assert heading == ["phase", "dqn torchrl", "dqn rlnb"]
    assert [row[0] for row in rows] == list(PHASES)
    assert sum(int(row[2].rstrip("%")) for row in rows) == pytest.approx(100, abs=6)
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
    ["learn --seeds 0", "profile --seconds nan", "headline ."],
)
def test_bad_options_are_refused_before_any_training(arguments, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments.split())
    assert "must" in capsys.readouterr().err
