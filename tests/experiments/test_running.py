"""Experiments in this process: rows, settings, bad input, the folder and edits."""

import json
import math
import random
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from tensordict import TensorDict
from torch import nn

import rlnb
from rlnb.experiments import CodeChanged

run = partial(rlnb.experiment, workers=1, progress=False)


def noisy(seed, lr=1.0):
    for step in range(3):
        yield {"frames": 10 * step, "return": lr * torch.rand(1) + np.random.random()}


def test_the_table_has_the_rows_that_seeding_by_hand_gives():
    table = run(noisy, seeds=[3, 1], grid={"lr": [2.0, 0.5]}).table
    expected = []
    for lr in (2.0, 0.5):
        for seed in (3, 1):
            torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
            for row in noisy(seed, lr):
                expected.append({"lr": lr, "seed": seed, **row, "return": row["return"].item()})
    pd.testing.assert_frame_equal(table, pd.DataFrame(expected), check_exact=True)


def test_build_and_loop_give_the_rows_of_the_two_joined():
    def build(seed, lr):
        return torch.rand(()), lr

    def loop(first, lr):
        yield {"value": first + lr * torch.rand(())}

    joined = run(lambda seed, lr: loop(*build(seed, lr)), 2, {"lr": [1, 2]})
    assert run(loop, 2, {"lr": [1, 2]}, build=build).table.equals(joined.table)


def test_rows_are_copied_and_may_be_returned_too():
    def train(seed):
        row = {"a": torch.zeros((), requires_grad=True) + 1, "seed": seed}
        yield row
        row["a"] = np.float32(2)
        yield row
        return TensorDict(b=torch.tensor([3]))

    assert run(train, 1).runs[0].columns == {"a": [1, 2, None], "b": [None, None, 3]}


def test_a_run_changes_nothing_for_the_next_run_or_for_the_caller():
    def train(seed, sizes):
        sizes.append(1)
        yield {"n": len(sizes), "bytes": torch.zeros(1).itemsize, "t": torch.get_num_threads()}
        torch.set_default_dtype(torch.float64)
        torch.set_num_threads(3)

    def state():
        generators = torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate()
        return generators, torch.get_num_threads(), torch.get_default_dtype()

    before = state()
    results = run(train, 2, {"sizes": [[]]})
    results.plot("n"), results.summary("n")
    assert results.table[["bytes", "t"]].to_numpy().tolist() == [[4, 1]] * 2
    assert [each.columns["n"] for each in results.runs] == [[1], [1]]
    assert state() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {}}, "grid is empty"),
        ({"grid": {"lr": []}}, "is empty"),
        ({"grid": {"lr": 0.1}}, r"write \[0.1\]"),
        ({"grid": {"lr": "abc"}}, "must be a list"),
        ({"grid": {"lr": [1.0, np.float64(1)]}}, "twice"),
        ({"grid": {"rate": [1]}}, "unexpected keyword argument 'rate'"),
        ({"grid": {"seed": [1]}}, "Pass seeds"),
        ({"grid": [1]}, "must be a dict"),
        ({"seeds": 0}, "at least 1"),
        ({"seeds": 2.5}, "whole number"),
        ({"seeds": [1, 1]}, "distinct"),
        ({"seeds": [-1]}, "from 0"),
        ({"workers": 0}, "at least 1"),
        ({"on_change": "yes"}, "on_change must be"),
        ({"build": lambda: ()}, "must take `seed`"),
    ],
)
def test_bad_input_is_refused_before_anything_is_made(options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        run(noisy, folder=tmp_path / "study", **options)
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize(
    "row", [1.0, None, {}, {"a": "1"}, {"a": None}, {"a": torch.ones(2)}, {1: 2}, {"seed": 9}]
)
def test_a_bad_row_stops_the_experiment_at_its_first_run(row):
    calls = []
    with pytest.raises(TypeError, match=r"dict|strings|Rename"):
        run(lambda seed: calls.append(seed) or row, seeds=5)
    assert calls == [0]


def test_a_bad_row_after_a_good_run_costs_only_its_own_run():
    with pytest.warns(UserWarning, match="1 of 3 runs failed"):
        results = run(lambda seed: {"a": None if seed == 1 else 0}, seeds=3)
    assert results.table["seed"].tolist() == [0, 2]


@pytest.mark.parametrize("name", ["notes.txt", "experiment.json"])
def test_a_folder_that_holds_something_else_is_left_alone(name, tmp_path):
    (tmp_path / name).write_text("[1]")
    with pytest.raises(FileExistsError, match=name):
        run(noisy, folder=tmp_path)
    with pytest.raises(NotADirectoryError):
        run(noisy, folder=tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["[1]"]


@pytest.fixture
def counted():
    calls = []

    def train(seed, lr=1.0):
        calls.append((lr, seed))
        return noisy(seed, lr)

    return train, calls


def test_more_seeds_or_values_make_only_the_new_runs(counted, tmp_path):
    train, calls = counted
    run(train, 2, {"lr": [2.0]}, tmp_path)
    results = run(train, 3, {"lr": [1.0, 2.0]}, tmp_path)
    assert calls[2:] == [(1.0, 0), (1.0, 1), (1.0, 2), (2.0, 2)]
    assert results.table.equals(run(noisy, 3, {"lr": [1.0, 2.0]}).table)
    assert results.table.equals(rlnb.Results.load(tmp_path).table)
    assert len(run(train, 1, {"lr": [1.0]}, tmp_path).runs) == 1
    assert len(rlnb.Results.load(tmp_path).runs) == 6


@pytest.mark.parametrize("error", [ValueError("boom"), SystemExit("boom")])
def test_a_run_that_raises_is_reported_and_redone_alone(error, counted, tmp_path):
    inner, calls = counted
    broken, folder = tmp_path / "broken", tmp_path / "study"

    def train(seed):
        yield from inner(seed)
        if seed == 3 and broken.exists():
            raise error

    broken.touch()
    with pytest.warns(UserWarning, match="boom"):
        results = run(train, 6, folder=folder)
    assert len(results.runs) == 5
    assert 3 not in set(results.table["seed"])
    for (failure,) in (results.failures, rlnb.Results.load(folder).failures):
        assert failure.seed == 3
        assert "raise error" in failure.traceback
    broken.unlink()
    assert run(train, 6, folder=folder).table.equals(run(noisy, 6).table)
    assert calls[6:] == [(1.0, 3)]


def test_an_interrupt_keeps_what_has_finished_even_without_a_folder():
    def train(seed):
        if seed == 2:
            raise KeyboardInterrupt
        return {"a": seed}

    with pytest.raises(KeyboardInterrupt, match="2 of 5") as caught:
        run(train)
    assert caught.value.results.table["a"].tolist() == [0, 1]


def test_a_damaged_file_counts_as_missing(counted, tmp_path):
    train, calls = counted
    whole = run(train, 3, folder=tmp_path).table
    (path,) = tmp_path.glob("runs/*-1.json")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.warns(UserWarning, match="damaged"):
        assert run(train, 3, folder=tmp_path).table.equals(whole)
    assert calls[3:] == [(1.0, 1)]


def test_a_file_is_strict_json_and_keeps_every_bit(tmp_path):
    values = [0.1 + 0.2, math.nan, -math.inf, 5e-324]
    run(lambda seed, lr: [*({"a": x} for x in values), {"b": 2**60}], 1, {"lr": [0.3]}, tmp_path)
    (path,) = tmp_path.glob("runs/*")
    stored = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert (stored["format"], stored["settings"], stored["seed"]) == (1, {"lr": 0.3}, 0)
    assert stored["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert stored["columns"]["a"] == [0.1 + 0.2, "nan", "-inf", 5e-324, None]
    assert repr(rlnb.Results.load(tmp_path).runs[0].columns["a"]) == repr([*values, None])


def test_a_folder_of_format_1_opens(tmp_path):
    (tmp_path / "runs").mkdir()
    index = '{"kind": "rlnb experiment", "format": 1, "order": ["k-2"]}'
    (tmp_path / "experiment.json").write_text(index)
    (tmp_path / "runs" / "k-2.json").write_text(
        '{"format": 1, "settings": {"lr": 0.5}, "seed": 2, "key": "k", "traceback": null, '
        '"seconds": 1.0, "versions": {}, "code": {}, "columns": {"a": [1.5, "inf"]}}'
    )
    table = rlnb.Results.load(tmp_path).table
    assert table.to_dict("list") == {"lr": [0.5, 0.5], "seed": [2, 2], "a": [1.5, math.inf]}


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "experiment.json").write_text('{"kind": "rlnb experiment", "format": 2}')
    with pytest.raises(ValueError, match="Upgrade"):
        rlnb.Results.load(tmp_path)


def test_odd_settings_are_distinct_runs_inside_the_folder(tmp_path):
    values = ["a/b", "A/B", "../..", 0.1 + 0.2, 0.3, nn.ReLU, "ReLU", "<b>", "$x_$", 1, True, "1"]
    values += [None, math.nan, (1, 2), [1, 2], lambda: 1, lambda: 2, partial(nn.ELU, alpha=2)]
    calls = []

    def train(seed, value):
        calls.append(value)
        return {"return": len(calls)}

    results = run(train, 1, {"value": values}, tmp_path / "study")
    assert len(list(tmp_path.rglob("*.json"))) == len(list(tmp_path.glob("study/runs/*"))) + 1
    assert run(train, 1, {"value": values}, tmp_path / "study").table.equals(results.table)
    assert len(calls) == len(values)
    assert results.summary()["mean"].tolist() == list(range(1, len(values) + 1))
    assert rlnb.Results.load(tmp_path / "study").table.equals(results.table)
    assert results.plot()._repr_png_()


CELL = """
import dataclasses, functools, torch, numpy
import helpers
GAMMA, TABLE, WEIGHTS = 0.9, {"a": [1, {2, "b"}]}, torch.ones(2)
@dataclasses.dataclass
class Config:
    width: int = 8
    @property
    def double(self): return 2 * self.width
CONFIG = Config()
class Base(torch.nn.Module):
    def forward(self, x): return x + 10
class Net(Base): pass
@functools.cache
def cached(): return 20
@torch.no_grad()
def decorated(scale=30): return scale
def make(offset):
    return lambda: offset
closure, bound = make(40), functools.partial(max, 50)
def unused(): return 60
def train(seed, kind=None):
    import later
    inner = sum(GAMMA * x for x in TABLE["a"][:1]) + WEIGHTS.sum() + CONFIG.double + Net()(0)
    inner += round(number=1)
    return {"a": inner + cached() + decorated() + closure() + bound(1) + helpers.used() + 70}
class Kind:
    size = 80
"""
HELPERS = "SIZE = 100\ndef used(): return SIZE\ndef spare(): return 200\n"


@pytest.fixture
def study(tmp_path, monkeypatch):
    """Runs the cell and its modules afresh, after an edit, on one folder."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        sys.modules.pop("helpers", None), sys.modules.pop("later", None)

    def again(old="", new="", **options):
        forget()
        (tmp_path / "helpers.py").write_text(HELPERS.replace(old, new))
        (tmp_path / "later.py").write_text("LIMIT = 300".replace(old, new))
        scope = {"__name__": "__main__"}
        exec(CELL.replace(old, new), scope)
        return run(scope["train"], 2, {"kind": [scope["Kind"]]}, tmp_path / "study", **options)

    yield again
    forget()


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("+ 70", "- 70", "train"),
        ("number=", "ndigits=", "train"),
        ("0.9", "0.8", "GAMMA"),
        ('"b"', '"c"', "TABLE"),
        ("ones", "zeros", "WEIGHTS"),
        ("Config()", "Config(9)", "CONFIG"),
        ("2 * self", "3 * self", "Config.double"),
        ("x + 10", "x + 11", "Base.forward"),
        ("return 20\n", "return 21\n", "cached"),
        ("scale=30", "scale=31", "decorated"),
        ("(40)", "(41)", "offset"),
        ("max, 50", "min, 50", "bound"),
        ("= 80", "= 81", "Kind"),
        ("= 100", "= 101", "SIZE"),
        ("= 300", "= 301", "the module later"),
    ],
)
def test_an_edit_is_named_and_nothing_is_reused_or_lost(study, tmp_path, old, new, name):
    before = study().table
    with pytest.raises(CodeChanged, match=rf"(?s)Changed since: [^\n]*{name}.*redo.*keep"):
        study(old, new)
    assert rlnb.Results.load(tmp_path / "study").table.equals(before)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return 60", "return 61"),
        ("return 200", "return 201"),
        ("    import later\n", '    """Text."""\n\n    import later  # a comment\n'),
    ],
)
def test_an_edit_that_the_function_cannot_reach_is_none(study, old, new):
    assert study().runs == study(old, new).runs


def test_the_choices_after_an_edit(study, tmp_path):
    old = study().table
    assert study("+ 70", "+ 71", on_change="keep").table.equals(old)
    new = study("+ 70", "+ 71", on_change="redo").table
    assert (new["a"] - old["a"]).tolist() == pytest.approx([1, 1], abs=1e-3)
    assert rlnb.Results.load(tmp_path / "study" / "replaced-1").table.equals(old)
    assert study("+ 70", "+ 71").table.equals(new)


def test_a_terminal_gets_a_bar(capsys):
    rlnb.experiment(noisy, 3, workers=1)
    assert "3/3" in capsys.readouterr().err
