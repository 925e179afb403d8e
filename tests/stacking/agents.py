"""Small agents, each as a `build` and a `loop`, and the comparison of a stack with runs alone."""

import warnings

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules, objectives
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement
from torchrl.envs import GymEnv, InitTracker, StepCounter, TransformedEnv

import rlnb
from rlnb.seeding import seeded


def mlp(inputs, outputs, width=8):
    return modules.MLP(inputs, outputs, num_cells=[width, width])


def updating(loss, optimizer, updater=None, compile=False, clip=None):
    @rlnb.capture(compile=compile)
    def update(batch):
        terms = [term for name, term in loss(batch).items() if name.startswith("loss")]
        total = sum(terms[1:], terms[0])
        total.backward()
        if clip:
            nn.utils.clip_grad_norm_(loss.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        if updater:
            updater.step()
        return total.detach()

    return update


def dqn(seed, lr=1e-3, gamma=0.99, tau=0.05, width=8, fused=True, frames=96, compile=False):
    env = GymEnv("CartPole-v1", categorical_action_encoding=True)
    actor = modules.QValueActor(mlp(4, 2, width), spec=env.action_spec)
    exploration = modules.EGreedyModule(env.action_spec, 0.9, 0.1, 80)
    policy = TensorDictSequential(actor, exploration)
    collector = rlnb.Collector(
        env, policy, frames_per_batch=4, total_frames=frames, init_random_frames=16
    )
    buffer = rlnb.TensorDictReplayBuffer(storage=LazyTensorStorage(50), batch_size=8)
    loss = rlnb.DQNLoss(actor, action_space="categorical")
    loss.make_value_estimator(gamma=gamma)
    optimizer = torch.optim.Adam(loss.parameters(), lr, fused=fused)
    update = updating(loss, optimizer, rlnb.SoftUpdate(loss, tau=tau), compile)
    return collector, buffer, update, exploration, loss


def sac(seed):
    env = GymEnv("Pendulum-v1", max_episode_steps=9)
    body = TensorDictModule(
        nn.Sequential(mlp(3, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"]
    )
    actor = modules.ProbabilisticActor(
        body, ["loc", "scale"], spec=env.action_spec, distribution_class=modules.TanhNormal
    )
    loss = objectives.SACLoss(actor, modules.ValueOperator(mlp(4, 1), ["observation", "action"]))
    optimizer = torch.optim.Adam(loss.parameters(), fused=True)
    collector = rlnb.Collector(env, actor, frames_per_batch=1, total_frames=24)
    buffer = rlnb.ReplayBuffer(storage=LazyTensorStorage(50), batch_size=8)
    update = updating(loss, optimizer, objectives.SoftUpdate(loss, tau=0.05))
    return collector, buffer, update, None, loss


def td3(seed):
    env = TransformedEnv(GymEnv("Pendulum-v1"), StepCounter(9))
    actor = modules.Actor(nn.Sequential(mlp(3, 1), nn.Tanh()), spec=env.action_spec)
    noise = modules.AdditiveGaussianModule(env.action_spec, 0.3, 0.1, 40, safe=False)
    critic = modules.ValueOperator(mlp(4, 1), ["observation", "action"])
    loss = rlnb.TD3Loss(actor, critic, action_spec=env.action_spec)
    policy = TensorDictSequential(actor, noise)
    collector = rlnb.Collector(env, policy, frames_per_batch=2, total_frames=32)
    buffer = rlnb.TensorDictReplayBuffer(storage=LazyTensorStorage(50), batch_size=8)
    update = updating(loss, torch.optim.Adam(loss.parameters()), rlnb.SoftUpdate(loss, tau=0.05))
    return collector, buffer, update, noise, loss


def off_policy(collector, buffer, update, exploration, loss):
    seen, errors = [], []
    for steps in collector:
        buffer.extend(steps)
        if exploration is not None:
            exploration.step(steps.numel())
        seen.append(steps)
        errors.append(update(buffer.sample()))
    return torch.cat(seen), torch.stack(errors), torch.rand(2)


def ppo(seed):
    env = GymEnv("CartPole-v1", categorical_action_encoding=True)
    actor = modules.ProbabilisticActor(
        TensorDictModule(mlp(4, 2), ["observation"], ["logits"]),
        ["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    critic = modules.ValueOperator(mlp(4, 1))
    loss = objectives.ClipPPOLoss(actor, critic, normalize_advantage=True)
    collector = rlnb.Collector(env, actor, frames_per_batch=24, total_frames=96)
    sampler = SamplerWithoutReplacement()
    buffer = rlnb.ReplayBuffer(storage=LazyTensorStorage(24), sampler=sampler, batch_size=8)
    update = updating(loss, torch.optim.Adam(loss.parameters(), fused=True), clip=0.5)
    return collector, buffer, update, rlnb.GAE(gamma=0.99, lmbda=0.9, value_network=critic), loss


def on_policy(collector, buffer, update, advantage, loss):
    returns = rlnb.EpisodeReturns(window=3)
    for steps in collector:
        mean = returns.update(steps)
        with torch.no_grad():
            advantage(steps)
        buffer.extend(steps.reshape(-1))
        errors = [update(batch) for _ in range(2) for batch in buffer]
    return steps, torch.stack(errors), mean


def recurrent(seed):
    env = TransformedEnv(GymEnv("CartPole-v1", categorical_action_encoding=True), InitTracker())
    memory = modules.GRUModule(4, 6, in_key="observation", out_key="features")
    env.append_transform(memory.make_tensordict_primer())
    head = modules.QValueActor(nn.Linear(6, 2), in_keys=["features"], spec=env.action_spec)
    actor = TensorDictSequential(memory, head)
    exploration = modules.EGreedyModule(env.action_spec, 0.9, 0.1, 80)
    policy = TensorDictSequential(actor, exploration)
    collector = rlnb.Collector(env, policy, frames_per_batch=4, total_frames=64)
    buffer = rlnb.TensorDictReplayBuffer(storage=LazyTensorStorage(50), batch_size=8)
    loss = objectives.DQNLoss(actor, action_space="categorical")
    optimizer = torch.optim.Adam(loss.parameters(), fused=True)
    update = updating(loss, optimizer, rlnb.SoftUpdate(loss, tau=0.05))
    return collector, buffer, update, exploration, loss


def alone(build, loop, settings):
    """A member's run by hand: its parts, and what its loop returned."""
    with seeded(settings["seed"]), warnings.catch_warnings(), rlnb.eager():
        warnings.simplefilter("ignore")
        parts = build(**settings)
        return parts, loop(*parts)


def weights_in(parts):
    found = [part for part in parts if isinstance(part, nn.Module)]
    return [tensor for module in found for tensor in (*module.parameters(), *module.buffers())]


def assert_close(stacked, expected, member):
    if isinstance(expected, tuple | list):
        for pair in zip(stacked, expected, strict=True):
            assert_close(*pair, member)
    elif isinstance(expected, dict) or hasattr(expected, "batch_size"):
        assert set(stacked.keys()) == set(expected.keys())
        for key in expected.keys():  # noqa: SIM118
            assert_close(stacked[key], expected[key], member)
    else:
        own = stacked[member] if isinstance(stacked, torch.Tensor) else stacked
        own = own.item() if isinstance(own, torch.Tensor) and not torch.is_tensor(expected) else own
        torch.testing.assert_close(own, expected, atol=1e-4, rtol=1e-3, equal_nan=True)


def assert_as_alone(build, loop, seeds=3, grid=None):
    """Each member's results and weights are those of its run alone. Returns the stack."""
    agents = rlnb.stack(build, seeds=seeds, grid=grid)
    results = agents.run(loop)
    for member, settings in enumerate(agents.settings):
        parts, expected = alone(build, loop, settings)
        if expected is not None:
            assert_close(results, expected, member)
        ours, theirs = weights_in(agents[member]), weights_in(parts)
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3, equal_nan=True)
    return agents
