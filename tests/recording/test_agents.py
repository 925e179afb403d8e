"""Whole agents: many in turn, their memory, and the pieces of real scripts."""

import gc
import warnings
import weakref

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import MultiAgentMLP, OneHotCategorical, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss

import rlnb
from rlnb.recording import audit
from tests.recording.twins import batch_of, error_of, network, trainer, twins

X = torch.ones(3)


def agent_class():
    class Agent:
        def __init__(self):
            self.net, self.steps = nn.Linear(3, 1), 0
            self.optimizer = torch.optim.SGD(self.net.parameters(), 0.1)
            self.net.owner = [self]  # a cycle, through something that a guard holds

        @rlnb.capture
        def update(self, x):
            self.optimizer.zero_grad()
            self.net(x).sum().backward()
            self.optimizer.step()

    return Agent


def test_twenty_agents_in_turn_are_replayed_from_one_program():
    kind = agent_class()
    agents = [kind() for _ in range(20)]
    for agent in agents * 4:
        agent.update(X)
        agent.steps += 1
    assert kind.update.counts["replayed"] == 40
    assert len({id(each.recording.program) for each in kind.update.cache.bindings()}) == 1


def test_a_finished_agent_is_freed_and_a_living_one_keeps_its_tape():
    kind = agent_class()
    living, finished = kind(), kind()
    for _ in range(3):
        living.update(X), finished.update(X)
    references = [weakref.ref(finished), weakref.ref(finished.net.weight)]
    del finished
    gc.collect()
    living.update(X)
    assert [each() for each in references] == [None, None]
    assert kind.update.counts["replayed"] == 3 and "_rlnb_tapes" not in vars(living)


def test_a_new_network_every_36_calls():
    def script(wrap):
        update = wrap(lambda x: net(x).detach())
        for _ in range(24):
            net = nn.Linear(3, 1)
            yield [update(X) for _ in range(36)][-1]

    assert twins(script).replayed >= 24 * 34


def test_it_keeps_no_array_that_it_was_given():
    total, references = rlnb.capture(lambda batch: torch.as_tensor(batch).sum()), []
    for _ in range(6):
        total(batch := np.random.rand(9))
        references.append(weakref.ref(batch))
    del batch
    gc.collect()
    assert total.counts["replayed"] == 4 and all(each() is None for each in references)


@pytest.mark.parametrize("share_params", [True, False])
def test_mappo(share_params):
    def script(wrap):
        def net(outputs, centralized):
            return MultiAgentMLP(
                4, outputs, 3, centralized=centralized, share_params=share_params, depth=1
            )

        actor = ProbabilisticActor(
            TensorDictModule(net(2, False), ["observation"], ["logits"]),
            in_keys=["logits"],
            distribution_class=OneHotCategorical,
            return_log_prob=True,
        )
        loss = ClipPPOLoss(actor, ValueOperator(net(1, True)))
        optimizer = torch.optim.Adam(loss.parameters())

        @wrap
        def update(batch):
            terms = loss(batch)
            (terms["loss_objective"] + terms["loss_critic"]).backward()
            optimizer.step(), optimizer.zero_grad()

        for _ in range(5):
            batch = TensorDict(observation=torch.randn(8, 3, 4), batch_size=[8, 3])
            batch["advantage"], batch["value_target"] = torch.randn(2, 8, 3, 1)
            with torch.no_grad():
                actor(batch)
            yield update(batch), loss

    assert twins(script).replayed >= 2


def test_slices_of_shuffled_numpy_indices_raise_no_false_alarm(monkeypatch):
    monkeypatch.setattr(audit, "FIRST_AUDIT", 2), monkeypatch.setattr(audit, "GROWTH", 2)

    def script(wrap):
        net, data, order = network(), batch_of(32), np.arange(32)
        train = trainer(net, torch.optim.Adam(net.parameters()))
        update = wrap(lambda rows, extra: train(data[rows]) + extra)
        for _ in range(4):
            np.random.shuffle(order)
            for start in range(0, 32, 8):
                yield update(order[start : start + 8], torch.arange(32.0)[start]), net

    outcome = twins(script)
    assert (outcome.recorded, outcome.replayed, outcome.warnings) == (4, 11, [])


def test_a_tensor_that_every_other_call_rebinds():
    def script(wrap):
        log_alpha = torch.zeros(1, requires_grad=True)
        optimizer, alpha = torch.optim.Adam([log_alpha], 0.1), torch.ones(1)

        @wrap
        def update(log_prob, is_due):
            nonlocal alpha
            term = (alpha * log_prob).mean()
            if is_due:
                optimizer.zero_grad()
                (log_alpha.exp() * log_prob).mean().backward()
                optimizer.step()
                alpha = log_alpha.exp().detach()
            return term

        for step in range(20):
            yield update(torch.randn(8), step % 2 == 0), alpha

    assert twins(script).replayed >= 14


@pytest.mark.parametrize("is_inside", [True, False])
def test_a_scheduled_rate_on_a_line_that_never_runs(is_inside):
    def script(wrap):
        net, verbose = network(), False
        optimizer = torch.optim.Adam(net.parameters(), fused=True)
        train, scheduler = trainer(net, optimizer), torch.optim.lr_scheduler.LinearLR(optimizer)

        @wrap
        def update(batch):
            train(batch)
            if is_inside:
                scheduler.step()
            if verbose:
                print(optimizer.param_groups[0]["lr"])

        for _ in range(8):
            yield update(batch_of()), net, is_inside or scheduler.step()

    assert twins(script).replayed == 6


def reasons_of(function):
    captured = rlnb.capture(function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(10):
            captured(torch.randn(3))
    assert len(caught) == 1
    return rlnb.explain(captured).reasons


def test_three_obstacles_are_listed_at_once():
    history = []

    def update(x):
        x = x * np.random.rand()
        print(end="")
        history.append(0)
        return x

    text = "\n".join(reasons_of(update))
    assert all(each in text for each in ("numpy.random", "`print`", "`history`")), text


def test_an_obstacle_inside_an_installed_package_is_named_at_the_users_line():
    package = {"__name__": "tracker"}
    source = "def log(x):\n    print(end='')"
    exec(compile(source, "lib/site-packages/tracker.py", "exec"), package)
    log = package["log"]
    (reason,) = reasons_of(lambda x: log(x))
    assert __file__ in reason and "inside `tracker`" in reason and "before or after" in reason


def test_the_cure_for_item_says_to_detach():
    net = nn.Linear(3, 1)
    (reason,) = reasons_of(lambda x: net(x).sum().item())
    assert "`item()`" in reason and "`.detach()`" in reason


@pytest.mark.parametrize("steps_inside", [True, False])
def test_a_gradient_scaler_steps_outside(steps_inside):
    def script(wrap):
        net = network()
        optimizer = torch.optim.Adam(net.parameters(), fused=True)
        scaler = torch.amp.GradScaler("cpu", growth_interval=3)

        @wrap
        def update(batch):
            optimizer.zero_grad()
            scaler.scale(error_of(net, batch)).backward()
            if steps_inside:
                scaler.step(optimizer), scaler.update()

        for step in range(10):
            update(batch_of() * (torch.inf if step == 7 else 1))
            if not steps_inside:
                scaler.step(optimizer), scaler.update()
            yield net, scaler.state_dict()

    outcome = twins(script)
    assert "`scaler`" in outcome.explanation.reasons[0] if steps_inside else outcome.replayed >= 6
