"""What holds for every lesson."""

import json
import re
import runpy
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

import pytest

from rlnb import lab
from rlnb.lessons import exercises

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
every_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def cells(path, kind):
    return [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == kind]


def installer(path):
    return "".join(cells(path, "code")[0]["source"]).partition("# End of the installer.")[0]


def unsolved(*_, **__):
    raise NotImplementedError


MODULES = [
    import_module(f"{exercises.__name__}.{m.name}") for m in iter_modules(exercises.__path__)
]
EXERCISES = [e for module in MODULES for e in vars(module).values() if isinstance(e, lab.Exercise)]
MISTAKES = [
    pytest.param(exercise, mistake, id=f"{exercise.solution.__name__}-{mistake.__name__}")
    for exercise in EXERCISES
    for mistake in exercise.mistakes
]
RACES = [exercise for exercise in EXERCISES if exercise.contenders]


def name(exercise):
    return exercise.solution.__name__


@pytest.mark.parametrize("exercise", EXERCISES, ids=name)
def test_the_solution_passes_and_no_answer_does_not(exercise):
    verdict = exercise.check(exercise.solution)
    assert verdict.passed, verdict.details
    assert exercise.check(unsolved).summary == "Not solved yet."
    assert not exercise.check(lambda *_, **__: None).passed


def test_every_exercise_has_generated_inputs_and_a_likely_mistake():
    assert [name(e) for e in EXERCISES if not (e.inputs and e.mistakes)] == []


@every_notebook
def test_every_lesson_has_an_exercise_on_speed(path):
    assert any(".race(" in "".join(cell["source"]) for cell in cells(path, "code"))


@pytest.mark.parametrize(("exercise", "mistake"), MISTAKES)
def test_a_likely_mistake_is_refused_with_a_case_and_its_hint(exercise, mistake):
    verdict = exercise.check(mistake)
    assert verdict.summary.startswith("Wrong on case")
    assert verdict.hint == exercise.mistakes[mistake]
    reason, _, case = verdict.details.partition("\n\n")
    assert not re.search("NameError|ImportError|positional argument", reason), "it is misspelt"
    assert reason != "The check returned False", "make `agree` say what is wrong"
    assert case
    assert not re.search(r"^argument \d| at 0x", case, re.MULTILINE), "give it a name, or a repr"


@pytest.mark.parametrize("exercise", RACES, ids=name)
def test_the_solution_runs_its_race_against_rlnb(exercise):
    assert exercise.rules, "an exercise on speed has a budget"
    verdict = exercise.race(exercise.solution, seconds=0.01)
    assert verdict.passed, verdict.details
    assert verdict.race.baseline.startswith("rlnb")
    assert "yours" in verdict.race.times
    assert not verdict.race.errors


@every_notebook
def test_stored_after_one_clean_run(path):
    # Without stored outputs nbval has nothing to compare, and a wrong result would pass.
    code = cells(path, "code")
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell["outputs"]]
    assert not [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert "widgets" not in json.loads(path.read_bytes())["metadata"]


@every_notebook
def test_links_lead_somewhere(path):
    prose = "".join(line for cell in cells(path, "markdown") for line in cell["source"])
    links = re.findall(r"\]\((?!http)([^)#]+\.\w+)\)", prose)
    assert links
    assert [link for link in links if not (path.parent / link).exists()] == []


@every_notebook
def test_every_lesson_has_the_same_installer(path):
    assert installer(path) == installer(NOTEBOOKS[0])


@every_notebook
def test_only_the_set_up_cell_is_exempt_from_comparison(path):
    first, *others = cells(path, "code")
    assert first["metadata"] == {"tags": ["nbval-ignore-output"]}
    assert not [c for c in others if c["metadata"] or "NBVAL" in "".join(c["source"])]


def closing_examples(path):
    prose = "\n".join("".join(cell["source"]) for cell in cells(path, "markdown"))
    return re.findall(r"```python\n(.*?)```", prose.partition("## In your own work")[2], re.S)


def run_alone(code, folder):
    (folder / "example.py").write_text(code, encoding="utf-8")
    return runpy.run_path(str(folder / "example.py"), run_name="__main__")


@every_notebook
def test_the_lines_to_paste_run_alone(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert closing_examples(path)
    for code in closing_examples(path):
        run_alone(code, tmp_path)


@pytest.mark.parametrize(
    ("lesson", "promise"),
    [
        (0, "in_place.agreed == ['before', 'after']"),
        (3, "len(buffer) == 100 and not buffer[:].requires_grad"),
        (6, "not loss.functional"),
        (7, "rlnb.explain(loss, batch).fast and batch['is_init'][::8].all()"),
        (10, "rlnb.explain(update).fast"),
        (11, "len(buffer.sample()['priority_weight'].unique()) > 1"),
    ],
)
def test_the_lines_to_paste_do_what_they_say(lesson, promise, tmp_path):
    assert eval(promise, run_alone(closing_examples(NOTEBOOKS[lesson])[0], tmp_path))
