"""Each member of a stack repeats its run alone."""

import copy
import io
import pickle

import pytest
import torch
from torchrl.data import LazyTensorStorage
from torchrl.envs import GymEnv, SerialEnv

import rlnb
from rlnb.benchmarks import stacks
from rlnb.recording import audit
from tests.stacking import agents as examples
from tests.stacking.agents import alone, assert_as_alone, dqn, off_policy, weights_in

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_stacked(agents, *names):
    explanation = rlnb.explain(agents)
    assert [explanation.facts[name] for name in names] == ["once for all"] * len(names), explanation


@pytest.mark.parametrize("name", ["dqn", "sac", "td3"])
def test_off_policy_agents(name):
    agents = assert_as_alone(getattr(examples, name), off_policy)
    buffer = type(agents[0][1]).__name__
    assert_stacked(agents, "Collector", buffer, "update")


def test_ppo():
    agents = assert_as_alone(examples.ppo, examples.on_policy)
    assert_stacked(agents, "Collector", "ReplayBuffer", "GAE", "update")


def test_a_recurrent_agent():
    assert_stacked(assert_as_alone(examples.recurrent, off_policy, seeds=2), "Collector")


def test_an_env_written_in_torch():
    def build(seed):
        env = stacks.TorchCartPole()
        return rlnb.Collector(env, frames_per_batch=40, total_frames=80)

    agents = rlnb.stack(build, seeds=2)
    batches = agents.run(lambda collector: torch.cat(list(collector)))
    for member in range(2):
        _, expected = alone(lambda seed: [build(seed)], list, {"seed": member})
        examples.assert_close(batches, torch.cat(expected), member)
    assert batches["next", "done"].any()
    assert_stacked(agents, "Collector")


def test_members_differ_in_numbers():
    grid = {"lr": [1e-3, 1e-2], "gamma": [0.9, 0.5], "tau": [0.5]}
    agents = assert_as_alone(dqn, off_policy, seeds=[3], grid=grid)
    assert agents.settings[1] == {"seed": 3, "lr": 1e-3, "gamma": 0.5, "tau": 0.5}
    assert_stacked(agents, "update")


def test_a_member_does_not_depend_on_how_many_others_there_are():
    one, many = rlnb.stack(dqn, seeds=[2]), rlnb.stack(dqn, seeds=4)
    (steps, _, draw), (all_steps, _, draws) = one.run(off_policy), many.run(off_policy)
    assert torch.equal(draw[0], draws[2]) and torch.equal(
        steps["action"][0], all_steps["action"][2]
    )
    torch.testing.assert_close(weights_in(one[0]), weights_in(many[2]))
    assert not torch.equal(draws[0], draws[1])


def test_audits_pass(monkeypatch):
    monkeypatch.setattr(audit, "FIRST_AUDIT", 4)
    assert_stacked(assert_as_alone(dqn, off_policy, seeds=2), "Collector", "update", "step")


def in_parts(collector, buffer, update, exploration, loss):
    for turn, steps in enumerate(collector):
        buffer.extend(steps)
        error = update(buffer.sample())
        if turn % 8 == 7:
            yield {"turn": turn, "error": error, "rows": len(buffer)}


def test_members_are_up_to_date_and_can_be_edited_between_yields():
    def edit(parts):
        with torch.no_grad():
            for weight in parts[-1].parameters():
                weight.data = weight.data * 0.5  # other memory
        parts[-1].loss_function = "l1"

    agents = rlnb.stack(dqn, seeds=2)
    for row in agents.run(in_parts):
        collector, buffer, *_ = agents[1]
        assert collector._frames == 4 * (row["turn"] + 1) and len(buffer) == row["rows"]
        assert row["error"].shape == (2,)
        if row["turn"] == 7:
            edit(agents[0]), edit(agents[1])

    def by_hand(*parts):
        return [row["turn"] == 7 and edit(parts) for row in in_parts(*parts)]

    for member in range(2):
        parts, _ = alone(dqn, by_hand, {"seed": member})
        torch.testing.assert_close(weights_in(agents[member]), weights_in(parts))
    assert_stacked(agents, "update")


def test_a_member_is_saved_evaluated_and_trained_alone_and_then_in_the_stack_again():
    def some(collector, buffer, update, *_):
        for _, steps in zip(range(6), collector, strict=False):
            buffer.extend(steps)
            update(buffer.sample())

    agents = rlnb.stack(dqn, seeds=3)
    agents.run(some)
    state = agents[1][-1].state_dict()
    (
        torch.save(state, stacked := io.BytesIO()),
        torch.save(copy.deepcopy(state), own := io.BytesIO()),
    )
    assert stacked.tell() < 1.1 * own.tell()
    assert rlnb.evaluate(
        GymEnv("CartPole-v1", categorical_action_encoding=True), agents[1][0].policy, 2
    ).shape == (2,)
    with agents.alone(1) as parts:
        some(*parts)
    agents.run(some)
    for member, turns in enumerate([2, 3, 2]):
        parts, _ = alone(dqn, lambda *p, n=turns: [some(*p) for _ in range(n)], {"seed": member})
        torch.testing.assert_close(weights_in(agents[member]), weights_in(parts))


def test_evaluate_and_episode_returns_in_the_loop():
    def build(seed):
        env = GymEnv("CartPole-v1", categorical_action_encoding=True)
        collector = dqn(seed, frames=64)[0]
        return collector, env, collector.policy

    def loop(collector, env, policy):
        returns = rlnb.EpisodeReturns(2)
        means = [returns.update(steps) for steps in collector]
        return means[-1], rlnb.evaluate(env, policy, episodes=2)

    assert_as_alone(build, loop)
    shared = GymEnv("CartPole-v1", categorical_action_encoding=True)
    with pytest.raises(RuntimeError, match="Make it in build"):
        rlnb.stack(build, 2).run(lambda _, __, policy: rlnb.evaluate(shared, policy))


def test_a_member_that_diverges_leaves_the_others_untouched():
    agents = assert_as_alone(dqn, off_policy, seeds=[0], grid={"lr": [1e-3, float("inf"), 1e-2]})
    finite = [all(w.isfinite().all() for w in weights_in(parts)) for parts in agents]
    assert finite == [True, False, True]


def test_an_env_that_raises_is_named():
    def build(seed):
        collector, *rest = dqn(seed)
        simulator = collector.env._env.unwrapped
        step, calls = simulator.step, iter(range(99))
        simulator.step = lambda a: 1 / 0 if seed == 1 and next(calls) == 40 else step(a)
        return collector, *rest

    with pytest.raises(ZeroDivisionError, match=r"member 1 \(seed=1\)"):
        rlnb.stack(build, seeds=3).run(off_policy)


def test_it_combines_with_inductor(monkeypatch):
    graphs = []
    compile = lambda graph, *_: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr("rlnb.recording.passes.inductor.inductor_compile", compile)
    agents = assert_as_alone(dqn, off_policy, seeds=2, grid={"compile": [True]})
    assert graphs
    assert_stacked(agents, "Collector", "update")


def test_population_based_training_stays_stacked():
    def build(seed):
        net = examples.mlp(3, 1)
        optimizer = torch.optim.Adam(net.parameters(), fused=True)

        @rlnb.capture
        def update(x):
            net(x).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()

        return net, optimizer, update

    def turn(net, optimizer, update):
        for _ in range(8):
            update(torch.randn(4, 3))

    def exploit(loser, winner):
        for ours, theirs in zip(loser[:2], winner[:2], strict=True):
            ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
        loser[1].param_groups[0]["lr"] *= 2

    agents, by_hand = rlnb.stack(build, seeds=3), rlnb.stack(build, seeds=3)
    for _ in range(2):
        agents.run(turn)
        for member in range(3):
            with by_hand.alone(member) as parts, rlnb.eager():
                turn(*parts)
        exploit(agents[2], agents[0]), exploit(by_hand[2], by_hand[0])
    torch.testing.assert_close(*([weights_in(each) for each in x] for x in (agents, by_hand)))
    (update,) = agents._members.parts.values()
    assert update.cache.counts["replayed"] >= 11 and rlnb.explain(agents).fast


def test_priorities_and_a_batched_env():
    def build(seed):
        *_, update, exploration, loss = dqn(seed)
        env = SerialEnv(2, lambda: GymEnv("CartPole-v1", categorical_action_encoding=True))
        collector = rlnb.Collector(env, frames_per_batch=16, total_frames=128)
        buffer = rlnb.TensorDictPrioritizedReplayBuffer(
            alpha=0.7, beta=0.5, storage=LazyTensorStorage(200), batch_size=8
        )
        return collector, buffer, update, exploration, loss

    def loop(collector, buffer, update, *_):
        for steps in collector:
            buffer.extend(steps.reshape(-1))
            update(batch := buffer.sample())
            buffer.update_tensordict_priority(batch)
        return steps, batch["index"], batch["td_error"]

    agents = assert_as_alone(build, loop, seeds=2)
    assert_stacked(agents, "Collector", "update")
    twin = pickle.loads(pickle.dumps(copy.deepcopy(agents[1][-1])))
    torch.testing.assert_close(weights_in([twin]), weights_in([agents[1][-1]]))
