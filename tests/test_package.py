"""What `import rlnb` does, and which way the imports point."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import rlnb

PACKAGE = Path(rlnb.__file__).parent
DRAWING = {"matplotlib", "ipywidgets", "IPython"}

# TorchRL's own import changes global state, so it comes before the first snapshot.
SNAPSHOTS = """
import gc, inspect, logging, os, random, signal, sys, warnings
import numpy, tensordict.nn, torch
import torchrl.collectors, torchrl.envs, torchrl.modules, torchrl.objectives

modules = [m for name, m in sys.modules.items()
           if name.split(".")[0] in ("torch", "torchrl", "tensordict") and inspect.ismodule(m)]
classes = {v for m in modules for v in vars(m).values() if issubclass(type(v), type)}

def snapshot():
    functions = {(id(owner), name): value for owner in [*modules, *classes]
                 for name, value in vars(owner).items() if type(value) is type(snapshot)}
    return {
        "functions": functions,
        "random": (torch.get_rng_state().tolist(), random.getstate()),
        "numpy": str(numpy.random.get_state()),
        "torch": (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        "process": (dict(os.environ), gc.isenabled(), sys.getprofile(), sys.getswitchinterval()),
        "signals": [signal.getsignal(number) for number in signal.Signals],
        "messages": (list(warnings.filters), logging.getLogger("torchrl").level),
    }

before, loaded = snapshot(), set(sys.modules)
from rlnb import *
after = snapshot()
print("changed:", *[name for name in before if before[name] != after[name]])
heavy = {"matplotlib", "ipywidgets", "IPython", "pandas", "joblib"}
print("loaded:", *sorted(heavy & set(sys.modules)))
"""


def test_the_import_changes_no_global_state_and_loads_no_drawing_library():
    child = subprocess.run([sys.executable, "-c", SNAPSHOTS], capture_output=True, text=True)
    assert child.stdout.splitlines() == ["changed:", "loaded:"], child.stderr


def imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer(name):
    if name.removesuffix(".py") in ("explaining", "recording", "seeding", "versions", "_devices"):
        return "mechanism"
    own = "_internals", "experiments", "lab", "benchmarks", "lessons"
    return name if name in own else "technique"


@pytest.mark.parametrize(
    ("importer", "allowed"),
    [
        ("_internals", {"_internals"}),
        ("mechanism", {"_internals", "mechanism"}),
        ("technique", {"_internals", "mechanism", "technique"}),
        ("lab", {"_internals", "mechanism", "lab"}),
        (
            "benchmarks",
            {"_internals", "mechanism", "technique", "lab", "experiments", "benchmarks"},
        ),
    ],
)
def test_imports_point_one_way(importer, allowed):
    files = [p for p in PACKAGE.rglob("*.py") if p.parent != PACKAGE or p.name[0] != "_"]
    files = [p for p in files if layer(p.relative_to(PACKAGE).parts[0]) == importer]
    names = {tuple(name.split(".")) for path in files for name in imports(path)}
    assert files
    assert {layer(n[1]) for n in names if n[0] == "rlnb" and n[1:]} <= allowed
    assert importer in ("lab", "benchmarks") or not DRAWING & {name[0] for name in names}


def test_every_public_name_is_documented():
    manual = "".join(p.read_text(encoding="utf-8") for p in PACKAGE.parent.glob("docs/*.md"))
    assert [name for name in rlnb.__all__ if name not in manual] == []
    assert [name for name in rlnb.__all__ if not getattr(rlnb, name).__doc__] == []
