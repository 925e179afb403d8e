"""Bad input, copies, memory, and the company that a captured function keeps."""

import copy
import cProfile
import gc
import io
import pickle
import sys
import types
import weakref

import psutil
import pytest
import torch
from torch import nn

import rlnb
from rlnb.recording import CaptureWarning
from tests.recording.twins import batch_of, error_of, network, trainer, twins


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([torch.ones(1)], {}, "not capture.update.batch"),
        ([len], {"compile": "yes"}, "True or False"),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises(TypeError, match=message):
        rlnb.capture(*arguments, **options)


def test_it_is_a_decorator_with_options_or_without():
    @rlnb.capture(compile=False)
    def double(x):
        """Twice x."""
        return x * 2

    assert (double.__name__, double.__doc__, double(torch.ones(()))) == ("double", "Twice x.", 2)
    assert "not been recorded yet" in rlnb.explain(double).reasons[0]
    assert rlnb.capture(double).function is double.function


def test_a_result_that_needs_gradients_keeps_them():
    def script(wrap):
        net = network()
        forward = wrap(lambda batch: error_of(net, batch))
        for _ in range(8):
            forward(batch_of()).backward()
            yield net

    assert "still needs gradients" in str(twins(script).warnings[0].message)


def _swap_memory(x, weight):
    weight.data = weight.data + x


REFUSED = {
    "An argument needs gradients": (lambda x, w: x.sum().backward(), True),
    "sparse": (lambda x, w: x.to_sparse().to_dense(), False),
    "other memory": (_swap_memory, False),
    "new ndarray": (lambda x, w: x.sign().abs().numpy(), False),
    "NumPy array": (lambda x, w: (x.numpy().fill(3), x * 2)[1], False),
    "data_ptr": (lambda x, w: x.data_ptr() > 0, False),
    "generator": (lambda x, w: torch.rand(2, generator=torch.Generator()), False),
    "reshapes an argument": (lambda x, w: x.unsqueeze_(0) * 2, False),
    "reads a tensor's value": (lambda x, w: x.sum().item(), False),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_replayed_runs_as_it_is(cause):
    def script(wrap):
        function, needs_gradients = REFUSED[cause]
        function, weight = wrap(function), nn.Parameter(torch.ones(2))
        for _ in range(9):
            x = torch.randn(2, requires_grad=needs_gradients)
            result = function(x, weight)
            yield result.tolist() if hasattr(result, "tolist") else result, x, x.grad, weight

    outcome = twins(script)
    assert [cause in str(each.message) for each in outcome.warnings] == [True]


def test_it_tries_again_once_the_cause_is_gone():
    net, seen = network(), []
    hook = net.register_forward_hook(lambda *_: seen.append(0))
    forward = rlnb.capture(lambda x: net(x).detach())
    with pytest.warns(CaptureWarning):
        for _ in range(8):
            forward(torch.ones(3))
    hook.remove()
    for _ in range(250):
        forward(torch.ones(3))
    assert len(seen) == 8 and rlnb.explain(forward).fast and forward.counts["replayed"] > 30


def test_a_generator_of_the_users():
    def script(wrap):
        generator = torch.Generator().manual_seed(1)
        draw = wrap(lambda x: torch.rand(2, generator=generator) * bool(x))
        for x in (1, 1, 1, 1, 0, 1):
            yield draw(torch.tensor(x)), generator.get_state()

    assert twins(script).replayed == 3


def test_a_tape_that_is_too_large_is_not_kept(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=10**6))
    double = rlnb.capture(lambda x: x * 2)
    with pytest.warns(CaptureWarning, match="quarter of the free memory"):
        for _ in range(6):
            assert double(torch.ones(10**5)).sum() == 2 * 10**5
    assert rlnb.explain(double).facts["bytes held"] == 0


def test_a_tape_reuses_its_memory():
    def chain(x):
        for _ in range(50):
            x = x.sin()
        return x

    chain = rlnb.capture(chain)
    chain(torch.ones(1000)), chain(torch.ones(1000))
    assert rlnb.explain(chain).facts["bytes held"] == 3 * 4000  # the input, and two in turn


def test_it_keeps_nothing_of_a_call():
    net = network()
    update = rlnb.capture(trainer(net, torch.optim.Adam(net.parameters(), fused=True)))
    batches = [batch_of() for _ in range(4)]
    references = [weakref.ref(each) for batch in batches for each in (batch["x"], update(batch))]
    del batches
    gc.collect()
    assert [reference() for reference in references] == [None] * 8
    before = len(gc.get_objects())
    for _ in range(10_000):
        update(batch_of() if update.counts["replayed"] % 100 == 2 else SAME_BATCH)
    gc.collect()
    assert len(gc.get_objects()) - before < 2000 and update.counts["replayed"] > 9_990


SAME_BATCH = batch_of()


@pytest.mark.filterwarnings("ignore::rlnb.recording.CaptureWarning")
def test_many_shapes_take_no_more_memory():
    double = rlnb.capture(lambda x: x * 2)
    for size in range(2000):
        assert len(double(torch.ones(size))) == size
    assert len(double.cache.by_signature) <= 256


class Agent:
    def __init__(self):
        self.net = network(nn.Dropout())
        self.optimizer = torch.optim.Adam(self.net.parameters(), fused=True)
        self.update = rlnb.capture(self.step)

    def step(self, batch):
        return trainer(self.net, self.optimizer)(batch)

    def train(self):
        return [self.update(batch_of()).item() for _ in range(5)]


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file])
def test_a_copy_trains_its_own_weights_and_resumes_exactly(duplicate):
    agent = Agent()
    agent.train()
    other, state = duplicate(agent), torch.get_rng_state()
    expected = agent.train()
    torch.set_rng_state(state)
    assert other.train() == expected and other.update.counts["replayed"] >= 2
    assert torch.equal(other.net[0].weight, agent.net[0].weight)


@rlnb.capture
def decorated(x):
    return x + 1


def test_a_decorated_function_pickles_by_name():
    assert pickle.loads(pickle.dumps(decorated)) is copy.deepcopy(decorated) is decorated


def test_inside_another_captured_function_or_vmap():
    def script(wrap):
        outer = wrap(lambda x: inner(x) + inner(x * 2))
        inner = wrap(lambda x: x.sin())
        for _ in range(5):
            x = torch.randn(2)
            yield inner(x), outer(x), torch.vmap(inner)(x.expand(3, 2))

    assert twins(script).replayed == 3


def test_it_leaves_a_profiler_running():
    double = rlnb.capture(lambda x: x * 2)
    with cProfile.Profile() as profiler:
        results = [double(torch.ones(())) for _ in range(4)]
        assert sys.version_info >= (3, 12) or sys.getprofile() is profiler
    assert results == [2] * 4 and double.counts["replayed"] == 2


def test_users_text_stays_text_in_the_table():
    log = {"<b>": 0}

    @rlnb.capture
    def function():
        log["<b>"] += 1

    with pytest.warns(CaptureWarning):
        for _ in range(6):
            function()
    assert "log[&#x27;&lt;b&gt;&#x27;]" in rlnb.explain(function)._repr_html_()
