import io
import json
from contextlib import redirect_stdout
from pathlib import Path

import nbformat
import pytest
import torch

from rlnb import __main__ as command_line
from rlnb.lab import Benchmark

ROOT = Path(__file__).parents[1]


def ones():
    return torch.ones(3)


BENCHMARKS = [
    Benchmark("sum/right", "Agrees", lambda: {"torchrl": ones, "rlnb": ones}),
    Benchmark("wrong", "Differs", lambda: {"torchrl": ones, "rlnb": lambda: 2 * ones()}),
    Benchmark("gpu", "Needs CUDA", dict, device="cuda"),
    Benchmark("compiled/sum", "τ", lambda: {"torchrl": ones, "rlnb": ones}),
]


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.setattr(command_line, "ROWS", BENCHMARKS)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(*arguments):
        try:
            code = command_line.main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


def test_bench_prints_a_table(run):
    code, table, _ = run("bench", "sum", "--seconds", 0.01)
    assert code == 0
    assert "| sum/right | Agrees" in table
    assert "wrong" not in table


def test_json_reads_back(run, tmp_path):
    _, report, _ = run("bench", "sum", "--seconds", 0.01, "--json")
    (entry,) = json.loads(report)["benchmarks"]
    assert [row["candidate"] for row in entry["rows"]] == ["torchrl", "rlnb"]
    (tmp_path / "report.json").write_text(report)
    assert run("bench", "--load", tmp_path / "report.json", "--json")[1] == report


def test_a_stored_report_of_format_1_opens(run):
    code, table, _ = run("bench", "--load", ROOT / "tests" / "stored" / "benchmarks_format_1.json")
    assert code == 0
    assert "| mdp/" in table
    assert "× (" in table


def test_a_wrong_result_fails_the_run_and_the_rest_are_measured(run):
    code, table, _ = run("bench", "--seconds", 0.01)
    assert code == 1
    assert "wrong failed: Disagreement" in table
    assert "| sum/right" in table
    assert "gpu" not in table


def test_list_measures_nothing(run):
    assert run("bench", "--list")[1].split() == [
        "sum/right",
        "Agrees",
        "wrong",
        "Differs",
        "compiled/sum",
        "τ",
    ]


def test_compiled_benchmarks_run_only_when_named(run):
    _, table, remarks = run("bench", "--seconds", 0.01)
    assert "compiled/" not in table
    assert "python -m rlnb bench compiled/" in remarks
    _, table, remarks = run("bench", "compiled/", "--seconds", 0.01)
    assert "| compiled/sum" in table
    assert "Skipping" not in remarks


def test_output_that_is_redirected_on_windows_can_lack_a_letter(run):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="cp1252", write_through=True)
    with redirect_stdout(stream):
        assert run("bench", "compiled", "--list")[0] == 0
    assert stream.buffer.getvalue().split() == [b"compiled/sum", rb"\u03c4"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "nothing"], "Try sum, wrong, gpu"),
        (["bench", "gpu"], "needs a CUDA device"),
        (["bench", "--seconds", "nan"], "must be a positive number"),
        (["bench", "--load", ROOT / "README.md"], "is not JSON"),
        (["bench", "--load", ROOT / "notebooks" / "00_measuring.ipynb"], "not a benchmark report"),
        (["bench", "--load", "absent.json"], "absent.json"),
        (["copy", ROOT / "README.md"], "is a file"),
        (["refresh", ROOT / "README.md"], "neither a notebook"),
    ],
)
def test_bad_input_is_named(run, arguments, message):
    code, output, error = run(*arguments)
    assert (code, output) == (2, "")
    assert message in error


def test_copy_keeps_a_readers_edits(run, tmp_path):
    folder = tmp_path / "my" / "lessons"
    run("copy", folder)
    lessons = {path.name for path in (ROOT / "notebooks").glob("*.ipynb")}
    assert {path.name for path in folder.iterdir()} == lessons | {"conftest.py"}

    (folder / "00_measuring.ipynb").write_text("mine")
    (folder / "conftest.py").unlink()
    code, output, _ = run("copy", folder)
    assert code == 0
    assert (folder / "00_measuring.ipynb").read_text() == "mine"
    assert (folder / "conftest.py").exists()
    assert "00_measuring.ipynb (it differs" in output


def write_notebook(path, code):
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)]), path)


def test_refresh_stores_outputs_and_leaves_a_failing_notebook_alone(run, tmp_path):
    write_notebook(tmp_path / "a.ipynb", "6 * 7")
    write_notebook(tmp_path / "b.ipynb", "1 / 0")
    before = (tmp_path / "b.ipynb").read_bytes()
    code, _, error = run("refresh", tmp_path)
    assert nbformat.read(tmp_path / "a.ipynb", 4).cells[0].outputs[0].data["text/plain"] == "42"
    assert (tmp_path / "b.ipynb").read_bytes() == before
    assert code == 2
    assert "b.ipynb was left as it was" in error
    assert "ZeroDivisionError" in error
