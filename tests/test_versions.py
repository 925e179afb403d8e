"""On a TorchRL that rlnb has not been tried with, it runs TorchRL's own code."""

import subprocess
import sys

import pytest
import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import envs, objectives
from torchrl.data import OneHot
from torchrl.objectives.value import GAE

import rlnb
from rlnb import versions
from rlnb.explaining import Reason
from tests.losses.builders import FAST, assert_agree, build, counting, make_batch, pair

# A later release, in which the private functions and classes that rlnb names have gone.
LATER = """
import importlib.util, pathlib, re, sys, warnings
import tensordict.nn, torchrl.collectors, torchrl.envs, torchrl.modules, torchrl.objectives
torchrl.__version__ = "0.99.0"
internals = pathlib.Path(importlib.util.find_spec("rlnb").origin).with_name("_internals")
source = "".join(path.read_text(encoding="utf-8") for path in internals.glob("*.py"))
for name, module in list(sys.modules.items()):
    if name.startswith(("torchrl", "tensordict")):
        for key in set(re.findall(r"\\b_[A-Za-z]\\w+", source)) & set(vars(module)):
            if callable(vars(module)[key]):
                delattr(module, key)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import rlnb
    from rlnb import *
print(*(warning.message for warning in caught if "rlnb" in str(warning.message)), sep="\\n")
"""


def test_the_import_works_and_warns_once():
    child = subprocess.run([sys.executable, "-c", LATER], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    (message,) = child.stdout.splitlines()
    assert message.startswith("torchrl 0.99.0") and 'pip install "torchrl==0.15.*"' in message


def test_the_installed_releases_are_tried():
    assert versions.untried() is None


@pytest.fixture
def reason(monkeypatch):
    monkeypatch.setattr(versions, "_UNTRIED", Reason("torchrl 9", "It is new."))
    return versions.untried()


@pytest.mark.parametrize("name", [*FAST, "IQLLoss"])
def test_losses(reason, name):
    ours, theirs = pair(name)
    for loss in (ours, rlnb.non_functional(build(objectives, name))):
        with counting(TensorDictBase, "to_module") as swaps:
            assert_agree(loss, theirs, make_batch(name))
        assert loss.functional and rlnb.explain(loss).reasons == (reason,)
        assert len(swaps) % 2 == 0 and swaps  # each library swapped as often
        assert name == "DQNLoss" or any(key.startswith("_vmap_q") for key in vars(loss))
    assert type(rlnb.non_functional(GAE(gamma=0.9, lmbda=0.9, value_network=None))) is GAE


def test_the_small_techniques(reason):
    spec, data = OneHot(3), TensorDict(x=torch.ones(2), next={"x": torch.zeros(2)}, batch_size=[2])
    layer = TensorDictModule(torch.neg, ["x"], ["y"])
    selection = rlnb.select_subsequence(TensorDictSequential(layer))
    for owner, method, call in [
        (OneHot, "rand", lambda: rlnb.rand(spec)),
        (OneHot, "to_categorical", lambda: rlnb.to_categorical(spec, spec.rand())),
        (envs, "step_mdp", lambda: rlnb.step_mdp(data)),
        (torch, "vmap", lambda: rlnb.vmap(layer)(data)),
        (TensorDictModule, "_call_module", lambda: selection(data.copy())),
    ]:
        with counting(owner, method) as calls:
            call()
        assert len(calls) == 1, method
    assert rlnb.explain(selection).reasons == (reason,)


def test_loop_map_and_a_selection_use_public_methods(reason):
    data = TensorDict(x=torch.arange(6.0).view(2, 3), batch_size=[2, 3])
    layer = TensorDictModule(torch.neg, ["x"], ["y"])
    with counting(TensorDictSequential, "select_subsequence") as calls:
        selection = rlnb.select_subsequence(TensorDictSequential(layer), out_keys=["y"])
    assert len(calls) == 1
    with counting(TensorDict, "copy") as calls:
        mapped = rlnb.loop_map(selection, 1, 1)(data)
    assert len(calls) == 3 and torch.equal(mapped["y"], -data["x"]) and "y" not in data
