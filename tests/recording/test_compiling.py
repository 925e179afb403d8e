import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch._inductor import config as inductor_config

import rlnb
from rlnb.benchmarks.updates import captured_learner, make_batch
from rlnb.recording import CaptureWarning
from rlnb.recording.passes import graphs
from rlnb.recording.tracing.kernels import KernelLog
from tests.recording.twins import batch_of, network, trainer


def test_inductor_compiles_a_small_update(capsys):
    def run(wrap):
        torch.manual_seed(0)
        net = network(nn.Dropout(0.2))
        train = trainer(net, torch.optim.Adam(net.parameters(), 0.01, fused=True))
        update = wrap(lambda batch, x: train(batch) * (2 if x.exp() > 1 else 3))
        errors = [
            update(batch_of(), torch.tensor(-1.0 if call == 7 else 1.0)) for call in range(10)
        ]
        return update, (errors, list(net.parameters()), torch.rand(3))

    update, actual = run(rlnb.capture(compile=True))
    torch.testing.assert_close(actual, run(lambda function: function)[1])
    assert rlnb.explain(update).fast and update.counts["replayed"] >= 6
    assert "is compiling <lambda>" in capsys.readouterr().err


@pytest.mark.parametrize("agent", ["DQN", "SAC", "PPO", "TD3", "CQL"])
def test_the_graphs_that_inductor_is_given(agent, monkeypatch):
    graphs = []
    monkeypatch.setattr(
        "rlnb.recording.passes.inductor.inductor_compile",
        lambda graph, *_: graphs.append(graph) or graph,
    )

    def run(compile):
        torch.manual_seed(0)
        loss, _, update = captured_learner(agent, compile, width=8)
        return [update(make_batch(agent, 6)) for _ in range(6)], list(loss.parameters())

    torch.testing.assert_close(run(True), run(False))
    assert 1 <= len(graphs) <= 4


@given(st.permutations(range(3)), st.data())
def test_a_view_is_made_again_without_as_strided(order, data):
    base, memory = torch.arange(60.0).view(3, 4, 5), KernelLog()
    index = [
        data.draw(
            st.integers(0, 2)
            | st.builds(slice, st.integers(0, 1), st.integers(2, 5), st.integers(1, 2))
        )
        for _ in range(3)
    ]
    tensor = base.permute(order)[tuple(index)]
    tensor = tensor.expand(2, *tensor.shape)
    view = memory.view_of(tensor)
    if graphs.nesting(view, 60) is not None:
        assert torch.equal(graphs.view_of_flat(base.flatten(), view), tensor)
    else:
        assert any(isinstance(each, slice) and each.step == 2 for each in index)


def test_without_a_compiler():
    with (
        inductor_config.patch({"cpp.cxx": ("no-such-compiler",)}),
        pytest.raises(RuntimeError, match=r"needs a C\+\+ compiler.*leave compile out"),
    ):
        rlnb.capture(abs, compile=True)


def test_if_inductor_fails_the_tape_replays_uncompiled(monkeypatch):
    monkeypatch.setattr("rlnb.recording.passes.inductor.inductor_compile", lambda *_: 1 / 0)
    function = rlnb.capture(lambda x: x.sin().cos().exp() + 1, compile=True)
    with pytest.warns(CaptureWarning, match="Inductor failed"):
        results = [function(torch.zeros(())) for _ in range(6)]
    assert len(set(map(float, results))) == 1 and function.counts["replayed"] == 4


def test_a_compiled_step_that_is_wrong_is_caught(monkeypatch):
    def one_too_many(graph, *_):
        def run(*tensors):
            graph(*tensors)
            tensors[-1].add_(1), tensors[0].add_(1)

        return run

    monkeypatch.setattr("rlnb.recording.passes.inductor.inductor_compile", one_too_many)
    plain, x = lambda x: x.sin().cos().tanh() + 1, torch.ones(2)
    function = rlnb.capture(plain, compile=True)
    with pytest.warns(CaptureWarning, match="its results differ"):
        results = [function(x) for _ in range(6)]
    assert all(torch.equal(each, plain(x)) for each in results)


def test_a_compiled_snapshot_holds_the_old_value():
    mean = torch.zeros(4, 6)

    @rlnb.capture(compile=True)
    def update(x):
        old = mean.clone()
        mean.mul_(0.9).add_(x)
        return old, (mean - old).abs().mean()

    for _ in range(6):
        before = mean.clone()
        assert torch.equal(update(torch.randn(4, 6))[0], before)
    assert rlnb.explain(update).fast
