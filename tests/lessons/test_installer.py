"""The first cell of a lesson, run by IPython with a stand-in for pip."""

import shlex
from types import SimpleNamespace

import pytest
from IPython.core.inputtransformer2 import TransformerManager
from IPython.utils.text import DollarFormatter

from tests.lessons.test_course import NOTEBOOKS, installer

COLAB = {"torch": "2.11.0+cu128", "ipywidgets": "7.7.1", "numpy": "2.1.3"}
KEPT = ["torch==2.11.0+cu128", "ipywidgets==7.7.1"]


@pytest.fixture
def pip_calls(monkeypatch):
    def run(source, installed):
        packages = [SimpleNamespace(name=name, version=v) for name, v in installed.items()]
        monkeypatch.setattr("importlib.metadata.distributions", lambda: packages)
        calls = []

        def magic(name, line):
            calls.append([name, *shlex.split(DollarFormatter().format(line, **variables))])

        variables = {"get_ipython": lambda: SimpleNamespace(run_line_magic=magic)}
        cell = installer(NOTEBOOKS[0]).replace('RLNB_SOURCE = ""', f"RLNB_SOURCE = {source!r}")
        exec(TransformerManager().transform_cell(cell), variables)
        return calls

    return run


def test_nothing_is_installed_where_rlnb_is(pip_calls):
    assert pip_calls("rlnb.whl", COLAB | {"rlnb": "0.1.0"}) == []


def test_without_a_source_it_says_what_to_do(pip_calls):
    with pytest.raises(RuntimeError, match="Set RLNB_SOURCE above"):
        pip_calls(" ", COLAB)


@pytest.mark.parametrize(
    ("source", "requirement"),
    [
        ("rlnb-0.1.0-py3-none-any.whl", "rlnb-0.1.0-py3-none-any.whl"),
        ("rlnb-main (1).zip ", "rlnb-main (1).zip"),
        ("file:///clones/rlnb", "git+file:///clones/rlnb"),
        ("git+file:///clones/rlnb", "git+file:///clones/rlnb"),
        ("rlnb", "git+rlnb"),  # which pip refuses: that name on PyPI is not this project
    ],
)
def test_the_source_is_installed_beside_the_torch_that_is_there(pip_calls, source, requirement):
    assert pip_calls(source, COLAB) == [["pip", "install", "--quiet", requirement, *KEPT]]
