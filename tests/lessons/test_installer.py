"""The first cell of a lesson, run with a stand-in for pip."""

import sys
from types import SimpleNamespace

import pytest

from tests.lessons.test_course import NOTEBOOKS, installer

COLAB = {"torch": "2.11.0+cu128", "ipywidgets": "7.7.1", "numpy": "2.1.3"}
KEPT = ["torch==2.11.0+cu128", "ipywidgets==7.7.1"]


@pytest.fixture
def pip_calls(monkeypatch):
    def run(source, installed, complaint=""):
        packages = [SimpleNamespace(name=name, version=v) for name, v in installed.items()]
        monkeypatch.setattr("importlib.metadata.distributions", lambda: packages)
        calls = []

        def pip(command, shell=False, **_):
            assert not shell, "each shell has its own quoting"
            assert command[:2] == [sys.executable, "-m"]
            calls.append(command[2:])
            return SimpleNamespace(returncode=bool(complaint), stderr=complaint)

        monkeypatch.setattr("subprocess.run", pip)
        cell = installer(NOTEBOOKS[0]).replace('RLNB_SOURCE = ""', f"RLNB_SOURCE = {source!r}")
        exec(cell, {})
        return calls

    return run


def test_nothing_is_installed_where_rlnb_is(pip_calls):
    assert pip_calls("rlnb.whl", COLAB | {"rlnb": "0.1.0"}) == []


def test_without_a_source_it_says_what_to_do(pip_calls):
    with pytest.raises(RuntimeError, match="Set RLNB_SOURCE above"):
        pip_calls(" ", COLAB)


def test_a_failure_shows_what_pip_said(pip_calls):
    with pytest.raises(RuntimeError, match=r"could not install absent\.whl:\nNo such file"):
        pip_calls("absent.whl", COLAB, complaint="No such file")


@pytest.mark.parametrize(
    ("source", "requirement"),
    [
        ("rlnb-0.1.0-py3-none-any.whl", "rlnb-0.1.0-py3-none-any.whl"),
        ("rlnb-main (1).zip ", "rlnb-main (1).zip"),
        (r"C:\My files & more\rlnb.zip", r"C:\My files & more\rlnb.zip"),
        ("file:///clones/rlnb", "git+file:///clones/rlnb"),
        ("git+file:///clones/rlnb", "git+file:///clones/rlnb"),
        ("rlnb", "git+rlnb"),  # which pip refuses: that name on PyPI is not this project
    ],
)
def test_the_source_is_installed_beside_the_torch_that_is_there(pip_calls, source, requirement):
    assert pip_calls(source, COLAB) == [["pip", "install", "--quiet", requirement, *KEPT]]
