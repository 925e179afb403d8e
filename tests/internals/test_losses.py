import inspect
import re
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictParams
from torch import nn
from torchrl import objectives
from torchrl.objectives.value import GAE, ValueEstimatorBase

from rlnb._internals import losses as internals
from rlnb._internals.modules import tree_entries
from tests.losses.builders import build, make_batch


def test_every_vmapped_network_of_torchrls_losses_is_listed():
    found = set()
    for path in Path(objectives.__file__).parent.glob("*.py"):
        found |= set(re.findall(r"self\.(\w+) = _vmap_func\(", path.read_text(encoding="utf-8")))
    assert found == set(internals.VMAP_ATTRIBUTES)


def test_torchrls_vmap_maps_over_stacked_parameters():
    module = TensorDictModule(nn.Linear(1, 1, bias=False), ["x"], ["y"])
    params = TensorDict({"module": {"weight": torch.tensor([2.0, 3.0]).view(2, 1, 1)}}, [2])
    for loop in (False, True):
        mapped = internals.torchrl_vmap(module, (None, 0), pseudo_vmap=loop, randomness="error")
        assert mapped(TensorDict(x=torch.ones(1)), params)["y"].tolist() == [[2], [3]]


def test_builds_own_vmap():
    def blank(base, **methods):
        return object.__new__(type("Own", (base,), {"__module__": __name__, **methods}))

    assert not internals.builds_own_vmap(blank(objectives.SACLoss))
    assert not internals.builds_own_vmap(blank(objectives.FQLLoss))
    assert internals.builds_own_vmap(blank(objectives.SACLoss, _make_vmap=lambda self: None))
    assert internals.builds_own_vmap(blank(objectives.LossModule))


def test_select_action_value():
    q = torch.tensor([[1.0, 2.0]])
    assert internals.select_action_value("categorical", torch.tensor([1]), q).tolist() == [2]
    one_hot = torch.tensor([[1, 0]])
    assert internals.select_action_value("one_hot", one_hot, q, keepdim=True).tolist() == [[1]]


def test_parameter_trees():
    params = TensorDict.from_module(nn.Sequential(nn.Linear(1, 1)), as_module=True)
    ((name, layer),) = tree_entries(params)
    assert name == "0" and dict(tree_entries(layer))["bias"] is params["0", "bias"]
    copied = internals.copy_params(params, lambda tensor: tensor)
    assert type(copied) is TensorDictParams and copied is not params
    assert [*map(id, copied.parameters())] == [*map(id, params.parameters())]


def test_drop_caches():
    loss = build(objectives, "SACLoss")
    loss(make_batch("SACLoss"))
    assert vars(loss).keys() - internals.drop_caches(vars(loss)).keys() == {"_cache"}
    assert loss._cache


def test_reduce_loss_and_current_alpha():
    loss = build(objectives, "SACLoss", max_alpha=0.5, min_alpha=0.1)
    entries = {
        "priority_weight": torch.tensor([1.0, 3.0, 9.0]),
        "shifted_valid": [True, True, False],
    }
    batch = TensorDict(entries, [3])
    assert internals.reduce_loss(loss, torch.tensor([4.0, 8.0, 100.0]), batch) == 7
    assert set(batch.keys()) < set(internals.weighting_keys(loss))
    alpha = internals.current_alpha(loss)
    assert alpha.item() == pytest.approx(0.5) and not alpha.requires_grad


def test_casts_and_loads_are_seen():
    seen = []

    class Watched(internals.CastsAndLoads, nn.Linear):
        @contextmanager
        def casting(self):
            seen.append(self.weight.dtype)
            yield
            seen.append(self.weight.dtype)

        def before_loading(self, state, prefix):
            state[prefix + "bias"] = torch.full((1,), 7.0)

    parent = nn.Sequential(Watched(1, 1)).double()
    parent.load_state_dict(parent.state_dict())
    assert seen == [torch.float32, torch.float64] and parent[0].bias == 7


def test_the_helpers_of_an_estimator():
    estimator = GAE(gamma=0.9, lmbda=0.9, value_network=None, num_chunks=2)
    batch = TensorDict({"x": torch.ones(4), "next": {"x": torch.full((4,), torch.nan)}}, [4])
    assert [len(chunk) for chunk in internals.split_into_chunks(estimator, batch)] == [2, 2]
    assert (internals.without_nan_observations(estimator, batch, ["x"])["next", "x"] == 1).all()


def test_the_call_that_an_estimator_vmaps_has_the_expected_arguments():
    ours, theirs = (
        list(inspect.signature(owner._call_value_nets).parameters)
        for owner in (internals.ValuePair, ValueEstimatorBase)
    )
    assert ours == theirs
