import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.modules import LSTMModule, set_recurrent_mode

from rlnb.losses.recurrent import Layout, _kernels, _layout, fusable, run_rnn, weight_names
from tests.losses.recurrent.reference import HIDDEN, marks, rnn


def weights_of(module):
    return [module.get_parameter(name) for name in weight_names(module)]


def run(module, x, is_init, state=()):
    return run_rnn(module, weights_of(module), x, Layout.of(is_init, x.shape[-2]), state)


def stock(module, x, is_init, state=()):
    entries = dict(zip(module.in_keys[1:-1], state, strict=False))
    batch = TensorDict({"embedding": x, "is_init": is_init, **entries}, x.shape[:-1])
    with set_recurrent_mode(True):
        return module(batch)["memory"]


def assert_same_as_stock(module, x, is_init, state=(), function=run):
    inputs = [t for t in (x.requires_grad_(), *state, *module.parameters()) if t.requires_grad]
    expected, actual = stock(module, x, is_init, state), function(module, x, is_init, state)
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    direction = torch.randn_like(actual)
    gradients = [torch.autograd.grad(y, inputs, direction) for y in (actual, expected)]
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.fixture
def calls(monkeypatch):
    """The shape of the input of each call of the LSTM kernel."""
    shapes, kernel = [], torch.lstm
    monkeypatch.setattr(torch, "lstm", lambda x, *rest: shapes.append(x.shape) or kernel(x, *rest))
    return shapes


@given(
    kind=st.sampled_from(["lstm", "gru"]),
    shape=st.sampled_from([(13,), (1, 1), (4, 9), (2, 3, 6), (3, 20)]),
    resets=st.sampled_from([0.0, 0.1, 0.4, 1.0]),
    layers=st.integers(1, 3),
    bias=st.booleans(),
    stored=st.sampled_from(["none", "some", "all", "learnt"]),
    call_cost=st.sampled_from([1, 256]),
    seed=st.integers(0, 999),
)
def test_values_and_gradients_match_torchrl(
    kind, shape, resets, layers, bias, stored, call_cost, seed
):
    torch.manual_seed(seed)
    module = rnn(kind, num_layers=layers, bias=bias)
    kept = torch.rand(*shape, 1, 1) < {"none": 0, "some": 0.4, "all": 1, "learnt": 0.4}[stored]
    state = tuple(
        (torch.randn(*shape, layers, HIDDEN) * kept).requires_grad_(stored == "learnt")
        for _ in module.in_keys[1:-1]
        if stored != "none"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_layout, "CALL_COST", call_cost)
        _layout._layout_of.cache_clear()
        is_init = torch.rand(*shape, 1) < resets
        assert_same_as_stock(module, torch.randn(*shape, HIDDEN), is_init, state)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("options", [{"proj_size": 2, "num_layers": 2}, {"python_based": True}])
def test_other_lstms(options):
    is_init = marks("x..x....", "........", "x.x..x.x")
    assert_same_as_stock(rnn(**options), torch.randn(3, 8, HIDDEN), is_init)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_the_packing_that_cudnn_gets(kind):
    def packed(module, x, is_init, state):
        core, layout = _kernels.core_of(module), Layout.of(is_init, 6)
        first = _kernels._first_states(core, state, layout)
        y = _kernels._packed(core, weights_of(module), x.flatten(0, 1), layout, first)
        return y.view_as(x)

    module = rnn(kind, num_layers=2)
    state = tuple(torch.randn(3, 6, 2, HIDDEN) for _ in module.in_keys[1:-1])
    is_init = marks("x..x..", "......", "xx...x")
    assert_same_as_stock(module, torch.randn(3, 6, HIDDEN), is_init, state, packed)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_cudnn(kind):
    is_init = marks("x..x..", "......", "xx...x").cuda()
    x = torch.randn(3, 6, HIDDEN, device="cuda")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_same_as_stock(rnn(kind, num_layers=2).cuda(), x, is_init)


@pytest.mark.parametrize("change", [1e3, float("nan"), float("inf")])
def test_nothing_crosses_a_reset_step(change):
    module, is_init = rnn(num_layers=2), marks("x...x...", "x.......")
    x = torch.randn(2, 8, HIDDEN)
    changed = x.clone()
    changed[0, :4] = change
    assert_close(run(module, changed, is_init)[0, 4:], run(module, x, is_init)[0, 4:])


def test_no_gradient_crosses_a_reset_step():
    x = torch.randn(2, 8, HIDDEN, requires_grad=True)
    run(rnn(), x, marks("x...x...", "x......."))[0, 4:].sum().backward()
    assert x.grad[0, :4].abs().max() < 1e-30
    assert x.grad[0, 4:].abs().min() > 0


def test_resets_cost_no_further_kernel_call(calls):
    run(rnn(), torch.randn(16, 64, HIDDEN), torch.rand(16, 64, 1) < 0.02)
    (shape,) = calls
    assert shape[0] * shape[1] < 1.25 * 16 * 64


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("longest", [300, 3000])
def test_one_long_episode_among_many_short_ones_is_not_padded_for(calls, longest, stored):
    is_init = torch.zeros(3 * longest, 1, dtype=torch.bool)
    is_init[longest::2] = True
    state = (torch.randn(3 * longest, 1, HIDDEN),) * 2 if stored else ()
    run(rnn(), torch.randn(3 * longest, HIDDEN), is_init, state)
    assert sum(shape[0] * shape[1] for shape in calls) <= 2 * len(is_init)
    assert len(calls) <= 2


@given(st.lists(st.integers(1, 400), min_size=1, max_size=60), st.integers(0, 99))
def test_padding_is_in_proportion_to_the_real_steps(lengths, seed):
    ends = np.cumsum(lengths)
    layout = Layout(ends - lengths, int(ends[-1]), torch.device("cpu"))
    plan = layout.plan(np.random.default_rng(seed).random(len(lengths)) < seed / 99)
    assert len(plan.step_of_cell) <= 2 * (layout.size + len(layout) + _layout.CALL_COST)
    assert torch.equal(plan.step_of_cell[plan.cell_of_step], torch.arange(layout.size))


def test_a_layout_that_recurs_keeps_few_plans():
    layout = Layout.of(marks("x.x..x.x.xx.x.."), 15)
    for _ in range(100):
        layout.plan(torch.rand(len(layout)).numpy() < 0.5)
    assert len(layout._plans) <= _layout.MOST_PLANS


def test_only_what_the_kernel_reproduces_is_fusable():
    hooked, inner = rnn(), rnn()
    hooked.register_forward_hook(print)
    inner.lstm.register_forward_pre_hook(print)
    subclass = type("Mine", (LSTMModule,), {})(2, 2, in_key="x", out_key="y")
    others = [rnn(bidirectional=True), rnn(num_layers=2, dropout=0.5), nn.LSTM(2, 2)]
    assert not any(fusable(module) for module in [hooked, inner, subclass, *others])
    assert fusable(rnn()) and fusable(rnn("gru", python_based=True))


def test_wrong_shapes_are_named():
    is_init = marks("x..")
    with pytest.raises(ValueError, match=r"needs 5 features .* 'embedding' has shape \(1, 3, 4\)"):
        run(rnn(), torch.randn(1, 3, 4), is_init)
    with pytest.raises(ValueError, match="state keys of its own"):
        run(rnn("gru"), torch.randn(1, 3, HIDDEN), is_init, (torch.zeros(1, 3, 1, 7),))
