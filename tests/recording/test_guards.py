"""A captured function does what the function does, whatever changes between calls or in one."""

import contextvars
import copy
import itertools
import random
import sys
import time
import types
from functools import lru_cache, partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler
from torchrl import objectives
from torchrl.data import Bounded, LazyTensorStorage
from torchrl.envs import ExplorationType, set_exploration_type

import rlnb
from rlnb.benchmarks.updates import learner, make_batch
from rlnb.recording import audit
from tests.losses import builders
from tests.recording.twins import batch_of, error_of, network, trainer, twins

OPTIMIZERS = {
    "fused Adam": partial(torch.optim.Adam, fused=True),
    "Adam": torch.optim.Adam,
    "SGD": partial(torch.optim.SGD, momentum=0.9, nesterov=True, foreach=True),
    "Adagrad": torch.optim.Adagrad,
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("where", ["inside", "outside", "by hand"])
def test_a_learning_rate_that_changes_at_every_step(kind, where):
    def script(wrap):
        net = network()
        optimizer = OPTIMIZERS[kind](net.parameters(), lr=0.1)
        scheduler = None if where == "by hand" else lr_scheduler.ExponentialLR(optimizer, 0.9)
        train, is_inside = trainer(net, optimizer), where == "inside"
        update = wrap(lambda batch: (train(batch), is_inside and scheduler.step()))
        for _ in range(12):
            yield update(batch_of()), net, optimizer
            if where == "outside":
                scheduler.step()
            elif where == "by hand":
                optimizer.param_groups[0]["lr"] *= 0.9

    outcome = twins(script)
    assert outcome.replayed >= 8 and not outcome.warnings


@pytest.mark.parametrize(
    "read", [lambda s: s.get_last_lr()[0], lambda s: s.optimizer.param_groups[0]["lr"]]
)
def test_reading_what_a_scheduler_changes_now_and_then(read):
    def script(wrap):
        net = network()
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        train, scheduler = trainer(net, optimizer), lr_scheduler.StepLR(optimizer, 7)
        update = wrap(lambda batch: (train(batch), scheduler.step(), read(scheduler)))
        for _ in range(16):
            yield update(batch_of())

    assert "which StepLR.step changes" in twins(script).explanation.reasons[0]


@pytest.mark.parametrize("library", [rlnb, objectives])
def test_a_hard_update_copies_on_time(library):
    def script(wrap):
        loss, optimizer, _ = learner("DQN", width=4)
        updater = library.HardUpdate(loss, value_network_update_interval=1000)

        @wrap
        def update(batch):
            loss(batch)["loss"].backward()
            optimizer.step(), optimizer.zero_grad(), updater.step()

        for step in range(12):
            updater.counter = 995 if step == 4 else updater.counter
            yield update(make_batch("DQN", 4)), loss, updater.counter

    assert twins(script).replayed == 10


def test_each_form_and_each_flag_gets_a_tape():
    def script(wrap):
        net = network()
        train = trainer(net, torch.optim.Adam(net.parameters()))
        update = wrap(
            lambda batch, twice: [train(batch) for _ in range(1 + twice)] + [len(batch.keys())]
        )
        for _, size, extra, twice in itertools.product(range(4), (5, 2), (0, 1), (True, False)):
            yield (
                update(batch_of(size).update({"z": torch.ones(size)} if extra else {}), twice),
                net,
            )

    outcome = twins(script)
    assert outcome.explanation.facts["tapes"] == 8 and outcome.replayed == 16


def test_tapes_are_limited_in_number():
    def script(wrap):
        double = wrap(lambda x: x * 2)
        for _, size in itertools.product(range(3), range(1, 41)):
            yield double(torch.randn(size))

    outcome = twins(script)
    assert outcome.explanation.facts["tapes"] == outcome.replayed == 16
    assert ["more signatures than the 16" in str(each.message) for each in outcome.warnings] == [
        True
    ]


READS = {
    "if": lambda x: 3 if x > 0 else 4,
    "item": lambda x: x.sign().item(),
    "float": lambda x: float(x.sign()),
    "tolist": lambda x: x.sign().tolist(),
    "numpy": lambda x: float(x.sign().numpy()),
    "asarray": lambda x: float(np.asarray(x.sign())),
    "in a list": lambda x: torch.tensor([x.sign(), 1.0]).sum(),
    "in a legacy list": lambda x: torch.FloatTensor([x.sign()]).sum(),
    "text": lambda x: len(str(x.sign())),
    "equal": lambda x: 1 + torch.equal(x, x.abs()),
    "mask": lambda x: len(torch.ones(2)[(x > 0).expand(2)]),
    "nonzero": lambda x: len(x.relu()[None].nonzero()),
    "index": lambda x: torch.arange(2.0)[(x > 0).long()],
    "index in a list": lambda x: torch.arange(2.0)[[(x > 0).long(), 0], None].sum(),
    "slice": lambda x: torch.ones(2)[: (x > 0).long()].sum(),
    "split": lambda x: torch.ones(2).tensor_split((x > 0).long()[None])[0].sum(),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("kind", ["fused Adam", "Adam"])
def test_a_value_that_python_reads_after_the_step_differs_on_call_25(read, kind):
    def script(wrap):
        net, target = (
            network(nn.Dropout(), nn.BatchNorm1d(4)),
            network(nn.Dropout(), nn.BatchNorm1d(4)),
        )
        optimizer = OPTIMIZERS[kind](net.parameters())
        train, updater = (
            trainer(net, optimizer),
            rlnb.HardUpdate(source=net, target=target, value_network_update_interval=5),
        )

        @wrap
        def update(batch, x):
            batch["y"].mul_(2)
            error = train(batch)
            updater.step()
            return error * READS[read](x)

        for call in range(1, 28):
            batch = batch_of()
            yield (
                update(batch, torch.tensor(-1.0 if call == 25 else 1.0)),
                batch,
                net,
                target,
                optimizer,
            )

    outcome = twins(script)
    assert outcome.replayed >= 22, outcome.explanation


def test_a_hook_on_the_step_never_runs_twice():
    def script(wrap):
        net, steps = network(), []
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        train = trainer(net, optimizer)
        update = wrap(lambda batch, x: (train(batch), bool(x > 0)))
        for call in range(10):
            if call == 4:
                optimizer.register_step_post_hook(lambda *_: steps.append(0))
            yield update(batch_of(), torch.tensor(call - 7.5)), len(steps)

    assert twins(script).replayed == 2


GAIN = 1.0
step = 0  # a notebook's loop variable, which is no part of `optimizer.step`


class Slotted:
    __slots__ = ("gain",)


class WithClassAttribute:
    gain = 1.0

    def read(self):
        return self.gain


class Holder:
    def __init__(self, held):
        self.held = held

    def read(self):
        return self.held.gain


def python_values():
    """Ways to read a number, each with a way to change it."""
    space, slotted, table, array = (
        types.SimpleNamespace(gain=1.0),
        Slotted(),
        {"a": [1.0]},
        np.ones(1),
    )
    module, variable = types.ModuleType("settings"), contextvars.ContextVar("gain", default=1.0)
    kind = type("Kind", (WithClassAttribute,), {})
    instance, cached = kind(), lru_cache(lambda: space)
    slotted.gain = module.gain = gain = 1.0
    name = "ga" + "in"[:]

    def set_closure(value):
        nonlocal gain
        gain = value

    def with_default(value=1.0):
        return value

    return {
        "closure": (lambda: gain, set_closure),
        "global": (lambda: GAIN, partial(globals().__setitem__, "GAIN")),
        "attribute": (lambda: space.gain, partial(setattr, space, "gain")),
        "getattr": (lambda: getattr(space, name), partial(setattr, space, "gain")),
        "vars": (lambda: sum(vars(space).values()), partial(setattr, space, "other")),
        "missing": (lambda: getattr(space, "other", 1.0), partial(setattr, space, "other")),
        "slot": (lambda: slotted.gain, partial(setattr, slotted, "gain")),
        "list": (lambda: table["a"][0], partial(table["a"].__setitem__, 0)),
        "longer list": (lambda: sum(table["a"]), table["a"].append),
        "new key": (lambda: table.get("b", 1.0), partial(table.__setitem__, "b")),
        "array": (lambda: torch.tensor(array).float(), array.fill),
        "module": (lambda: module.gain, partial(setattr, module, "gain")),
        "class": (instance.read, partial(setattr, kind, "gain")),
        "method": (lambda: instance.read(), lambda v: setattr(instance, "read", lambda: v)),
        "method of the class": (
            lambda: instance.read(),
            lambda v: setattr(kind, "read", lambda _: v),
        ),
        "class of the object": (
            lambda: instance.read(),
            lambda v: setattr(instance, "__class__", type("Other", (kind,), {"gain": v})),
        ),
        "default": (with_default, lambda v: setattr(with_default, "__defaults__", (v,))),
        "partial": (partial(lambda s: s.gain, space), partial(setattr, space, "gain")),
        "new holder": (lambda: Holder(space).read(), partial(setattr, space, "gain")),
        "cached": (lambda: cached().gain, partial(setattr, space, "gain")),
        "context": (variable.get, variable.set),
    }


@pytest.mark.parametrize("way", python_values())
def test_a_python_value_that_it_read_has_changed(way):
    def script(wrap):
        globals()["GAIN"] = 1.0
        read, change = python_values()[way]
        scale = wrap(lambda x: x * read())
        for call in range(10):
            if call == 5:
                change(3.0)
            yield scale(torch.ones(2))

    outcome = twins(script)
    assert outcome.replayed >= 6, outcome.explanation


def test_a_cache_that_counts_a_tensors_edits():
    def script(wrap):
        spec = Bounded(-1, 1, (3,))
        draw = rlnb.sampler(spec)
        function = wrap(lambda: draw())
        for call in range(12):
            if call == 5:
                spec.space.high.fill_(9)
            yield function()

    assert twins(script).replayed >= 6


def test_equal_values_of_another_type_are_not_the_same():
    def script(wrap):
        held = types.SimpleNamespace()
        scale = wrap(lambda x, y: (x * held.value, x * y))
        for held.value in (1, 1.0, True, 0.0, -0.0, torch.tensor(1), torch.tensor(1.0)):
            for y in (1, 1, 1, 1.0, True):
                yield scale(torch.tensor([2]), y)

    assert twins(script).replayed


def test_what_it_does_not_read_may_change_freely():
    class Agent:
        def __init__(self):
            self.net, self.frames, self.returns, self.gain = network(), 0, [], 0.5
            self.optimizer = torch.optim.Adam(self.net.parameters())

        @rlnb.capture
        def update(self, batch):
            (self.gain * error_of(self.net, batch)).backward()
            self.optimizer.step(), self.optimizer.zero_grad()

    agent = Agent()
    for globals()["step"] in range(8):
        agent.frames += 1
        agent.returns.append(0)
        agent.gain = float("0.5")  # another object, of the same value
        setattr(agent, f"note_{step}", 0)
        agent.update(batch_of())
    assert rlnb.explain(agent.update).facts["replayed"] == 6


def python_effects():
    log, stats, space, counter = [], {"calls": 0}, types.SimpleNamespace(calls=0), itertools.count()
    generator, array, calls = np.random.default_rng(0), np.zeros(1), 0
    numbers = (number for number in range(100))

    def count():
        nonlocal calls
        calls += 1
        return calls

    return {
        "append": (lambda: log.append(0) or len(log), "`log`"),
        "item": (
            lambda: stats.update(calls=stats["calls"] + 1) or stats["calls"],
            "`stats['calls']`",
        ),
        "attribute": (
            lambda: setattr(space, "calls", space.calls + 1) or space.calls,
            "`space.calls`",
        ),
        "closure": (count, "`calls`"),
        "iterator": (lambda: next(counter), "`counter`"),
        "generator": (lambda: next(numbers), "`numbers`"),
        "array": (lambda: np.add(array, 1, out=array)[0], "`array`"),
        "numpy": (lambda: np.random.rand(), "numpy.random"),
        "numpy generator": (lambda: generator.normal(), "`generator`"),
        "random": (lambda: random.random(), "random"),
        "seed": (lambda: torch.manual_seed(3).initial_seed(), "`torch.manual_seed`"),
        "clock": (lambda: time.time() > 0, "`time`"),
        "print": (lambda: print(end="") or 1, "`print`"),
    }


@pytest.mark.parametrize("way", python_effects())
def test_what_python_does_happens_on_every_call(way):
    def script(wrap):
        effect = python_effects()[way][0]
        function = wrap(lambda x: x * effect() + torch.rand(2))
        for _ in range(10):
            yield function(torch.ones(2))

    outcome = twins(script)
    [warning] = outcome.warnings
    assert outcome.replayed == 0 and outcome.recorded <= 3 and not outcome.explanation.fast
    assert python_effects()[way][1] in str(warning.message) and warning.filename == __file__
    assert outcome.explanation.reasons[0] in str(warning.message)


def test_the_warning_names_the_line():
    seen = []

    @rlnb.capture
    def function(x):
        y = x * 2
        seen.append(y)
        return y

    with pytest.warns(rlnb.recording.CaptureWarning, match="Move that line out") as caught:
        for _ in range(9):
            function(torch.ones(1))
    assert [each.lineno for each in caught] == [function.function.__code__.co_firstlineno + 3]
    assert len(seen) == 9


@pytest.mark.parametrize("kind", ["fused Adam", "Adam"])
def test_it_stores_tensors_that_it_computed(kind):
    def script(wrap):
        net, state = network(), types.SimpleNamespace(average=torch.zeros(()), before=None)
        optimizer = OPTIMIZERS[kind](net.parameters(), lr=torch.tensor(0.1))
        train, last = trainer(net, optimizer), None

        @wrap
        def update(batch, count):
            nonlocal last
            for group in optimizer.param_groups:
                group["lr"] = 0.1 / (count + 1)
            last = train(batch)
            state.before, state.average = state.average, 0.9 * state.average + last
            return count + 1

        count, kept = torch.tensor(0), []
        for call in range(10):
            state.average = torch.tensor(5.0) if call == 6 else state.average
            kept += [count := update(batch_of(), count), last, optimizer.param_groups[0]["lr"]]
            yield kept, vars(state), net, optimizer

    outcome = twins(script)
    assert outcome.replayed == 8, outcome.explanation


def test_it_sets_a_mode_that_the_caller_sets_back():
    def script(wrap):
        net = network(nn.Dropout())
        train = trainer(net, torch.optim.SGD(net.parameters(), 0.1))
        update = wrap(lambda batch: (net.train() and None, train(batch)))
        for call in range(12):
            net.train(call % 3 == 0)
            yield update(batch_of()), net[2].training

    assert twins(script).replayed >= 8


def test_what_the_caller_keeps_is_left_alone():
    def script(wrap):
        loss, optimizer, _ = learner("DQN", rlnb, width=4)

        @wrap
        def update(batch):
            optimizer.zero_grad()
            terms = loss(batch)
            terms["loss"].backward()
            optimizer.step()
            return terms.detach()

        kept = []
        for _ in range(6):
            batch = make_batch("DQN", 4)
            kept.append([update(batch), batch["td_error"], [p.grad for p in loss.parameters()]])
            yield kept
            kept[-1][1].zero_(), kept[-1][2][0].zero_()

    assert twins(script).replayed == 4


def _replace_weight(run):
    layer = next(m for m in run.actor.modules() if type(m) is nn.Linear)
    layer.bias.data = layer.bias.data + 1


def _toggle_hook(run, name, register):
    handle = run.hooks.pop(name, None)
    handle.remove() if handle else run.hooks.update({name: register()})


def _cast(run):
    run.dtype = torch.float64 if run.dtype == torch.float32 else torch.float32
    run.loss.to(run.dtype)
    run.optimizer.load_state_dict(run.optimizer.state_dict())


EDITS = {
    "loss function": lambda run: setattr(run.loss, "loss_function", random.choice(["l1", "l2"])),
    "gamma": lambda run: run.loss.make_value_estimator(gamma=random.random()),
    "gamma in place": lambda run: run.loss.value_estimator.gamma.mul_(0.9),
    "reduction": lambda run: setattr(run.loss, "reduction", random.choice(["sum", "mean"])),
    "mode": lambda run: run.dropout.train(not run.dropout.training),
    "dropout": lambda run: setattr(run.dropout, "p", random.random()),
    "hook": lambda run: _toggle_hook(
        run, "layer", lambda: run.dropout.register_forward_hook(lambda m, x, y: y * 2)
    ),
    "tensor hook": lambda run: _toggle_hook(
        run, "tensor", lambda: run.loss.log_alpha.register_hook(lambda g: -g)
    ),
    "step hook": lambda run: _toggle_hook(
        run,
        "step",
        lambda: run.optimizer.register_step_post_hook(
            lambda *_: run.loss.log_alpha.data.mul_(0.5) is None or None
        ),
    ),
    "freeze": lambda run: (p := next(run.actor.parameters())).requires_grad_(not p.requires_grad),
    "new memory": _replace_weight,
    "in place": lambda run: run.loss.log_alpha.data.add_(0.1),
    "load optimizer": lambda run: run.optimizer.load_state_dict(
        copy.deepcopy(run.optimizer.state_dict())
    ),
    "learning rate": lambda run: run.optimizer.param_groups[0].update(lr=random.random() / 10),
    "tau": lambda run: setattr(run.updater, "eps", random.random()),
    "cast": _cast,
    "size": lambda run: setattr(run, "size", random.randint(2, 3)),
    "left gradient": lambda run: run.loss.log_alpha.backward(),
    "exploration": lambda run: setattr(
        run, "exploration", random.choice([ExplorationType.RANDOM, ExplorationType.DETERMINISTIC])
    ),
}


def edited_run(library, fused, edits, calls):

    def script(wrap):
        run = types.SimpleNamespace(hooks={}, size=3, dtype=torch.float32)
        run.dropout, run.exploration = nn.Dropout(0.1), ExplorationType.RANDOM
        run.actor = builders.gaussian_actor(
            lambda i, o: nn.Sequential(nn.Linear(i, o), run.dropout)
        )
        loss = run.loss = library.SACLoss(run.actor, builders.q_critic())
        optimizer = run.optimizer = torch.optim.Adam(loss.parameters(), fused=fused)
        updater = run.updater = library.SoftUpdate(loss, tau=0.1)

        @wrap
        def update(batch):
            terms = loss(batch)
            builders.total(terms).backward()
            optimizer.step(), optimizer.zero_grad(), updater.step()
            return terms.detach()

        for edit in [None, *edits]:
            edit and EDITS[edit](run)
            for _ in range(3 if edit is None else calls):
                batch = builders.make_batch("SACLoss", (run.size,), seed=random.randint(0, 99))
                batch = batch.apply(lambda x: x.to(run.dtype) if x.is_floating_point() else x)
                with set_exploration_type(run.exploration):
                    yield update(batch), batch, loss, optimizer

    return twins(script)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_followed(edit):
    assert edited_run(rlnb, True, [edit], calls=3).replayed >= 2


@settings(max_examples=12)
@given(
    st.sampled_from([rlnb, objectives]),
    st.booleans(),
    st.lists(st.sampled_from(list(EDITS)), min_size=2, max_size=4),
    st.integers(1, 3),
)
def test_calls_between_any_edits(library, fused, edits, calls):
    assert edited_run(library, fused, edits, calls).replayed >= 1


def assert_nothing_is_left_on():
    assert sys.getprofile() is None and torch.is_grad_enabled()
    assert not torch.is_inference_mode_enabled()
    assert torch._C._len_torch_dispatch_stack() == torch._C._len_torch_function_stack() == 0


@pytest.mark.parametrize("failing_call", [0, 1, 4])
def test_a_kernel_that_raises(failing_call):
    def script(wrap):
        net = network(nn.Dropout())
        train = trainer(net, torch.optim.Adam(net.parameters()))
        update = wrap(lambda batch, rows: (torch.rand(2), train(batch[rows])))
        for call in range(7):
            try:
                yield update(batch_of(), torch.tensor([0, 9 if call == failing_call else 1])), net
            except IndexError:
                assert_nothing_is_left_on()
                yield "raised", net

    assert twins(script).replayed >= 3


def test_the_function_handles_an_error_that_it_had_not_met():
    def script(wrap):
        @wrap
        def pick(x, row):
            try:
                return x.gather(0, row)
            except RuntimeError:
                return -x

        for row in (0, 1, 0, 5, 1, 5, 1, 0):
            yield pick(torch.randn(2), torch.tensor([row]))

    assert twins(script).replayed >= 3


@pytest.mark.parametrize("call", [1, 3])
def test_an_interrupt(call, monkeypatch):
    net = network(nn.Dropout())
    update = rlnb.capture(trainer(net, torch.optim.Adam(net.parameters(), fused=True)))
    for _ in range(call):
        update(batch := batch_of())
    before = net[0].weight.clone()

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("rlnb.recording.runtime.executable.replay", interrupt)
        patch.setattr("rlnb.recording.program.kernel.Kernel.does_work", property(interrupt))
        update(batch)
    assert_nothing_is_left_on()
    assert torch.equal(net[0].weight, before)
    for _ in range(4):
        replayed = update.counts["replayed"]
        update(batch)
    assert update.counts["replayed"] == replayed + 1


def test_the_last_defence_finds_what_no_guard_sees(monkeypatch):
    monkeypatch.setattr(audit, "FIRST_AUDIT", 3)
    library = {"__name__": "torch.trusted", "TABLE": {"gain": 2}}  # its tables are taken as fixed
    scale = rlnb.capture(eval("lambda x: x * TABLE['gain']", library))
    scale(torch.ones(1)), scale(torch.ones(1))
    library["TABLE"]["gain"] = 3
    with pytest.warns(rlnb.recording.CaptureWarning, match="may have been stale"):
        results = [scale(torch.ones(1)).item() for _ in range(6)]
    assert results == [2] * 3 + [3] * 3 and not rlnb.explain(scale).fast


def test_the_last_defence_passes_an_honest_tape(monkeypatch):
    monkeypatch.setattr(audit, "FIRST_AUDIT", 2)

    def script(wrap):
        loss, _, update = learner("SAC", width=4)
        update = wrap(update)
        for _ in range(7):
            yield update(make_batch("SAC", 4)), loss

    outcome = twins(script)
    assert (outcome.recorded, outcome.replayed, outcome.warnings) == (2, 4, [])


class _Kept:
    def __init__(self):
        self.count, self.calls = 0, itertools.count()
        self.is_warm, self.notes, self.log = False, {"noise": 1}, []


def _counts(kept):
    kept.count += 1


def _warms_up(kept):
    kept.is_warm = next(kept.calls) > 5


def _notes(kept):
    kept.notes["noise"] = torch.rand(())


def _tallies(kept):
    def count(table):
        table["noise"] += 1

    count(kept.notes)


def _logs(kept):
    kept.log.append(len(kept.log))


@pytest.mark.parametrize(
    ("hook", "read", "is_replayed"),
    [
        (_counts, lambda kept: kept.count, False),
        (_warms_up, lambda kept: kept.is_warm, False),
        (_notes, lambda kept: kept.notes["noise"], False),
        (_tallies, lambda kept: kept.notes["noise"], False),
        (_logs, lambda kept: kept.log[-1], False),
        (_counts, lambda kept: kept.notes["noise"], True),
    ],
)
def test_what_a_hook_of_the_optimizer_changes_is_read_after_the_step(hook, read, is_replayed):
    def script(wrap):
        net, kept = network(), _Kept()
        optimizer = torch.optim.SGD(net.parameters())
        optimizer.register_step_post_hook(lambda *_: hook(kept))
        train = trainer(net, optimizer)
        update = wrap(lambda batch: train(batch) * read(kept))
        for _ in range(9):
            yield update(batch_of())

    outcome = twins(script)
    assert bool(outcome.replayed) == is_replayed
    assert is_replayed or "SGD.step may change" in str(outcome.explanation)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_that_each_call_makes_anew(name):
    def script(wrap):
        net = network()
        adapt = wrap(lambda batch: trainer(net, OPTIMIZERS[name](net.parameters()))(batch))
        for _ in range(5):
            yield adapt(batch_of()), net

    twins(script)


@pytest.mark.parametrize("mode", [torch.inference_mode, partial(torch.autocast, "cpu")])
def test_a_step_under_a_mode_that_the_function_sets(mode):
    def script(wrap):
        net, seen = network(), []
        optimizer = torch.optim.Adam(net.parameters())
        optimizer.register_step_post_hook(lambda *_: seen.append(torch.is_autocast_enabled("cpu")))

        @wrap
        def update(batch):
            error_of(net, batch).backward()
            with mode():
                optimizer.step()

        for _ in range(5):
            yield update(batch_of()), net, seen

    assert "after the `with` block" in str(twins(script).explanation)


@pytest.mark.parametrize("other", ["an array", "a tensor", "a weight"])
def test_an_argument_that_comes_to_share_memory_through_numpy(other):
    def script(wrap):
        memory = np.zeros(3, np.float32)
        weight = torch.from_numpy(memory)

        @wrap
        def update(edited, read):
            edited.add_(1)
            return 2 * (weight if read is None else torch.as_tensor(read))

        for call in range(7):
            edited = torch.from_numpy(memory if call > 4 else memory.copy())
            yield update(edited, {"an array": memory, "a tensor": weight}.get(other))

    assert twins(script).replayed


def test_an_array_that_is_read_after_a_write_which_added_zero_at_first():
    def script(wrap):
        memory = np.zeros(3, np.float32)
        total = torch.from_numpy(memory)

        @wrap
        def update(x):
            total.add_(x)
            return x * float(memory[0])

        for call in range(7):
            yield update(torch.ones(3) * (call > 3))

    twins(script)


def test_a_slice_as_an_argument():
    def script(wrap):
        take = wrap(lambda x, rows: x[rows] * 2)
        for call in range(8):
            yield take(torch.randn(4), slice(call % 2, 3))

    assert twins(script).replayed == 4


def test_the_cure_for_computing_with_numpy_on_an_argument():
    def script(wrap):
        column = wrap(lambda x: torch.tensor(x[:, 0]))
        for _ in range(9):
            yield column(np.random.rand(3, 2))

    (reason,) = twins(script).explanation.reasons
    assert "inside NumPy" in reason.cause and "before or after" in reason.cure


def test_sampling_inside_is_traced_to_the_users_line():
    buffer = rlnb.ReplayBuffer(storage=LazyTensorStorage(9), batch_size=2)
    buffer.extend(torch.zeros(9))
    update = rlnb.recording.Captured(lambda: buffer.sample() * 2, warn=False)
    for _ in range(3):
        update()
    assert {each.where.rpartition(":")[0] for each in rlnb.explain(update).reasons} == {__file__}
