"""`rlnb.GAE` against TorchRL's, and against sums worked by hand."""

import copy
import inspect
import pickle
import runpy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl.modules import MLP, GRUModule, LSTMModule, ValueOperator, set_recurrent_mode
from torchrl.objectives.value import GAE

import rlnb
from rlnb.advantages import sums_by_doubling, sums_by_steps


def steps(*shape, features=(1,), ends=0.2, dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    value, next_value, reward = torch.randn(3, *shape, *features, dtype=dtype)
    done = torch.rand(value.shape) < ends
    following = {"state_value": next_value, "reward": reward, "done": done}
    following["terminated"] = done & (torch.rand(value.shape) < 0.5)
    following["truncated"] = done & ~following["terminated"]
    following["observation"], observation = torch.randn(2, *shape, 3, dtype=dtype)
    return TensorDict(state_value=value, observation=observation, next=following, batch_size=shape)


def both(critic=None, **options):
    options = {"gamma": 0.9, "lmbda": 0.8} | options
    return [kind(value_network=copy.deepcopy(critic), **options) for kind in (rlnb.GAE, GAE)]


def assert_agree(ours, theirs, batch, **options):
    actual, expected = (gae(batch.clone(), **options).to_dict() for gae in (ours, theirs))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def mlp_critic():
    torch.manual_seed(1)
    return ValueOperator(MLP(3, 1, num_cells=[8]))


def test_termination_drops_the_next_value_and_truncation_keeps_it():
    batch = steps(4)
    batch["state_value"].fill_(0)
    batch["next", "state_value"].fill_(8)
    batch["next", "reward"].fill_(1)
    batch["next", "done"] = torch.tensor([[False], [True], [False], [True]])
    batch["next", "terminated"] = torch.tensor([[False], [True], [False], [False]])
    gae = rlnb.GAE(gamma=0.5, lmbda=0.5, value_network=None)
    assert gae(batch) is batch
    assert batch["advantage"].flatten().tolist() == [5.25, 1, 6.25, 5]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    shape=st.lists(st.integers(2, 9), min_size=1, max_size=3),
    features=st.sampled_from([(1,), (3,), (2, 1), (400,)]),
    ends=st.sampled_from([0, 0.2, 1]),
    time_dim=st.integers(0, 2),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    options=st.fixed_dictionaries(
        {
            "gamma": st.sampled_from([0.0, 0.9, 1.0]),
            "lmbda": st.sampled_from([0.0, 0.95, 1.0]),
            "average_gae": st.booleans(),
            "auto_reset_env": st.booleans(),
        }
    ),
)
def test_any_layout_gives_torchrls_results(shape, features, ends, time_dim, dtype, options):
    batch = steps(*shape, features=features, ends=ends, dtype=dtype)
    assert_agree(*both(**options), batch, time_dim=time_dim % len(shape))


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("shape", [(1,), (2, 1), (1, 2000), (500, 3)])
def test_short_long_and_wide_batches(shape, vectorized):
    ours, theirs = both(gamma=0.99, lmbda=0.95, vectorized=vectorized)
    batch = steps(*shape, ends=0.01)
    assert_agree(ours, theirs, batch)
    targets = ours.value_estimate(batch), theirs.value_estimate(batch)
    torch.testing.assert_close(*targets, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("vectorized", [False, True])
def test_a_reward_of_another_dtype(vectorized):
    batch = steps(2, 6)
    batch["next", "reward"] = batch["next", "reward"].double()
    assert_agree(*both(vectorized=vectorized), batch)


def test_values_without_a_trailing_dimension():
    assert_agree(*both(), steps(6, features=()))
    assert_agree(*both(), steps(3, 6, features=()))


def test_n_step_discounts_padding_groups_and_renamed_keys():
    batch = steps(4, 7).refine_names("time", None)
    batch["steps_to_next_obs"] = torch.randint(1, 4, (4, 7))
    batch["filled"] = torch.arange(4)[:, None] < torch.randint(1, 5, (7,))
    batch["task"] = torch.randint(2, (4, 7))
    pair = both(average_gae=True, group_key="task")
    for gae in pair:
        gae.set_keys(valid="filled", advantage=("agent", "a"))
    assert_agree(*pair, batch)


@pytest.mark.parametrize("features", [(1,), (400,)])
@pytest.mark.parametrize("learned_gamma", [False, True])
def test_gradients(features, learned_gamma):
    gradients = []
    for kind in rlnb.GAE, GAE:
        batch, gamma = steps(2, 9, features=features), torch.tensor(0.9)
        keys = ["state_value", ("next", "state_value"), ("next", "reward")]
        batch.update({key: batch[key].clone() for key in keys})
        inputs = [
            each.requires_grad_() for each in [*map(batch.get, keys), gamma][: 3 + learned_gamma]
        ]
        kind(gamma=gamma, lmbda=0.8, value_network=None, differentiable=True)(batch)
        total = (batch["advantage"] * batch["value_target"]).mean()
        gradients.append(torch.autograd.grad(total, inputs))
    torch.testing.assert_close(*gradients)
    assert not both()[0](batch)["advantage"].requires_grad


@pytest.mark.parametrize("sums", [sums_by_doubling, sums_by_steps])
@pytest.mark.parametrize("length", [1, 2, 5])
def test_the_sums_leave_their_inputs_alone_and_share_no_memory(sums, length):
    terms, discounts = torch.ones(length, 2), torch.ones(length, 2)
    result = sums(terms, discounts)
    assert result[:, 0].tolist() == list(range(length, 0, -1))
    result.zero_()
    assert terms.eq(1).all() and discounts.eq(1).all()


def test_lambda_zero_gives_td_errors_where_torchrls_vectorized_mode_raises():
    batch = steps(2, 5)
    ours, theirs = both(lmbda=0.0, vectorized=True)
    with pytest.raises(IndexError):
        theirs(batch.clone())
    assert_agree(ours, both(lmbda=0.0)[1], batch)


def test_the_value_after_a_terminal_step_is_never_used():
    batch, gae = steps(2, 20), both()[0]
    expected = gae(batch.clone())["advantage"]
    batch["next", "state_value"][batch["next", "terminated"]] = torch.nan
    assert torch.equal(gae(batch)["advantage"], expected)


class Work(TorchDispatchMode):
    calls = largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.calls += 1
        self.largest = max(self.largest, result.numel() if torch.is_tensor(result) else 0)
        return result


def test_calls_grow_with_the_logarithm_of_the_steps_and_memory_with_the_steps():
    works = []
    for length in 2**7, 2**14:
        batch, gae = steps(4, length, ends=0.01), both()[0]
        batch["steps_to_next_obs"] = torch.full((4, length), 2)  # TorchRL: a matrix of length²
        with Work() as work:
            gae(batch)
        assert work.largest == 4 * length
        works.append(work.calls)
    assert works[1] < 2 * works[0]


@pytest.mark.parametrize(
    "options", [{}, {"shifted": True}, {"num_chunks": 2}, {"skip_existing": True}], ids=str
)
def test_with_a_critic(options):
    assert_agree(*both(mlp_critic(), **options), steps(4, 6).refine_names(None, "time"))


def test_tensors_in_place_of_a_tensordict():
    batch = steps(2, 5)
    tensors = {f"next_{key}": batch["next", key] for key in ("reward", "done", "terminated")}
    tensors |= {"observation": batch["observation"], "next_observation": -batch["observation"]}
    torch.testing.assert_close(*(gae(**tensors) for gae in both(mlp_critic())))


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 1, batch_first=True)

    def forward(self, observation):
        return self.lstm(observation)[0]


def test_a_fused_critic_needs_no_option():
    critic = ValueOperator(Fused())
    ours, theirs = both(critic)
    with pytest.raises(RuntimeError, match="Batching rule"):
        theirs(steps(2, 5))
    assert_agree(ours, both(critic, deactivate_vmap=True)[1], steps(2, 5))


@pytest.mark.parametrize(("kind", "states"), [(GRUModule, ["h"]), (LSTMModule, ["h", "c"])])
def test_a_recurrent_critic(kind, states):
    written = [("next", state) for state in states]
    core = kind(3, 4, in_keys=["observation", *states], out_keys=["memory", *written])
    head = TensorDictModule(nn.Linear(4, 1), ["memory"], ["state_value"])
    options = {"gamma": 0.9, "lmbda": 0.8, "value_network": TensorDictSequential(core, head)}
    batch = steps(2, 8)
    batch["is_init"] = batch["next", "done"].roll(1, 1).index_fill(1, torch.tensor(0), True)
    batch["next", "observation"] = batch["observation"].roll(-1, 1)
    batch["next", "is_init"] = torch.zeros_like(batch["is_init"])
    batch.update({key: torch.randn(2, 8, 1, 4) for key in states + written})
    with set_recurrent_mode(True):
        assert_agree(rlnb.GAE(**options), GAE(**options, deactivate_vmap=True), batch)
        assert_agree(rlnb.GAE.for_recurrent(**options), GAE.for_recurrent(**options), batch)


@pytest.mark.parametrize("critic", [None, mlp_critic()])
def test_copies_state_dicts_and_the_signature(critic):
    ours, theirs = both(critic, gamma=0.5)
    for duplicate in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert isinstance(duplicate, rlnb.GAE)
        assert_agree(duplicate, theirs, steps(2, 5))
    other, their_other = both(critic)
    other.load_state_dict(theirs.state_dict())
    their_other.load_state_dict(ours.state_dict())
    assert other.gamma == their_other.gamma == 0.5
    assert inspect.signature(rlnb.GAE) == inspect.signature(GAE)


def test_torch_compile_traces_the_scan():
    graphs = []
    ours, theirs = both()
    compiled = torch.compile(ours, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    assert_agree(compiled, theirs, steps(2, 256))
    assert 0 < sum(len(graph.graph.nodes) for graph in graphs) < 256


def test_explain_tells_the_two_classes_apart():
    ours, theirs = map(rlnb.explain, both(mlp_critic()))
    assert ours.fast and not theirs.fast and "rlnb.GAE" in theirs.reasons[0].cure


def test_an_untried_torchrl_runs_its_own_code(monkeypatch):
    reason = rlnb.explaining.Reason("torchrl 9", "It is new.")
    monkeypatch.setattr("rlnb.versions._UNTRIED", reason)
    monkeypatch.setattr(rlnb.explain, "register", lambda _: lambda function: function)
    untried = runpy.run_path(rlnb.advantages.__file__)["GAE"]
    assert untried.forward is GAE.forward and untried.value_estimate is GAE.value_estimate
    assert rlnb.explain(both()[0]).reasons == (reason,)


def test_bad_input_is_named_and_nothing_is_written():
    gae, batch = both()[0], steps(2, 5)
    with pytest.raises(RuntimeError, match=r"unique shape.*reward \(2, 5\),"):
        gae(wrong := batch.clone().set(("next", "reward"), torch.zeros(2, 5)))
    assert "advantage" not in wrong
    with pytest.raises(TypeError, match=r"torch.float32.*\.bool\(\)"):
        gae(batch.set(("next", "done"), torch.zeros(2, 5, 1)))
