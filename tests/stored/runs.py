"""Small training runs, saved by the manual's recipe with each release that has a folder here.

To add a release, run this file with that release installed: `python runs.py FOLDER`.
"""

import sys
from pathlib import Path

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import objectives
from torchrl.data import Bounded, LazyTensorStorage, ReplayBuffer
from torchrl.envs import Compose, GymEnv, InitTracker, StepCounter, TransformedEnv
from torchrl.modules import (
    MLP,
    LSTMModule,
    OneHotCategorical,
    ProbabilisticActor,
    QValueActor,
    QValueModule,
    TanhNormal,
    ValueOperator,
)

import rlnb


def mlp(inputs, outputs):
    return MLP(inputs, outputs, num_cells=[4])


def gaussian_actor(env):
    body = nn.Sequential(mlp(3, 2), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(body, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=env.action_spec,
        distribution_class=TanhNormal,
        return_log_prob=True,
    )


def critic():
    return ValueOperator(mlp(4, 1), ["observation", "action"])


def dqn():
    env = GymEnv("CartPole-v1")
    actor = QValueActor(mlp(4, 2), in_keys=["observation"], spec=env.action_spec)
    return env, actor, rlnb.DQNLoss(actor, action_space="one_hot"), rlnb.SoftUpdate


def sac():
    env = TransformedEnv(GymEnv("Pendulum-v1"), StepCounter(7))
    actor = gaussian_actor(env)
    policy = rlnb.select_subsequence(actor, out_keys=["action"])
    return env, policy, rlnb.SACLoss(actor, critic()), rlnb.SoftUpdate


def discrete_sac():
    env = GymEnv("CartPole-v1")
    logits = TensorDictModule(mlp(4, 2), ["observation"], ["logits"])
    actor = ProbabilisticActor(logits, ["logits"], distribution_class=OneHotCategorical)
    q = TensorDictModule(mlp(4, 2), ["observation"], ["action_value"])
    loss = rlnb.DiscreteSACLoss(actor, q, action_space="one_hot", num_actions=2)
    return env, actor, loss, rlnb.SoftUpdate


def td3():
    env = GymEnv("Pendulum-v1")
    whole = TensorDictSequential(
        TensorDictModule(nn.Sequential(mlp(3, 1), nn.Tanh()), ["observation"], ["action"]),
        TensorDictModule(mlp(3, 1), ["observation"], ["unused"]),
    )
    actor = rlnb.select_subsequence(whole, out_keys=["action"])
    loss = rlnb.non_functional(objectives.TD3Loss(actor, critic(), bounds=(-1, 1)))
    return env, actor, loss, rlnb.HardUpdate


def cql():
    env = GymEnv("Pendulum-v1")
    actor = gaussian_actor(env)
    return env, actor, rlnb.CQLLoss(actor, critic(), num_random=2), rlnb.SoftUpdate


def ppo():
    env = GymEnv("Pendulum-v1")
    actor = gaussian_actor(env)
    loss = objectives.ClipPPOLoss(actor, ValueOperator(mlp(3, 1)), entropy_bonus=False)
    return env, actor, rlnb.non_functional(loss), None


def recurrent_dqn():
    lstm = LSTMModule(input_size=4, hidden_size=3, in_key="observation", out_key="memory")
    transforms = Compose(InitTracker(), lstm.make_tensordict_primer())
    env = TransformedEnv(GymEnv("CartPole-v1"), transforms)
    head = TensorDictModule(mlp(3, 2), ["memory"], ["action_value"])
    actor = TensorDictSequential(lstm, head, QValueModule(spec=env.action_spec))
    return env, actor, rlnb.DQNLoss(actor, action_space="one_hot"), rlnb.SoftUpdate


RUNS = {make.__name__: make for make in (dqn, sac, discrete_sac, td3, cql, ppo, recurrent_dqn)}


def start(name):
    torch.manual_seed(0)
    env, policy, loss, updater = RUNS[name]()
    env.set_seed(0)
    if updater is not None:
        soft = updater is rlnb.SoftUpdate
        updater = updater(loss, **{"tau": 0.1} if soft else {"value_network_update_interval": 4})
    # The last two learn from each batch as it comes, in the order of time.
    replays = name not in ("ppo", "recurrent_dqn")
    buffer = ReplayBuffer(storage=LazyTensorStorage(32), batch_size=8) if replays else None
    batches = rlnb.collect(env, policy, frames_per_batch=4)
    return batches, buffer, loss, torch.optim.SGD(loss.parameters(), 0.01, momentum=0.9), updater


def train(batches, buffer, loss, optimizer, updater):
    """Three more updates. Returns the weights, the targets and the last batch's observations."""
    for _ in range(3):
        sample = batch = next(batches)
        if buffer is not None:
            buffer.extend(batch)
            sample = buffer.sample()
        terms = loss(sample.copy())
        sum(value for key, value in terms.items() if key.startswith("loss")).backward()
        optimizer.step()
        optimizer.zero_grad()
        if updater is not None:
            updater.step()
    state = {key: x.clone() for key, x in loss.state_dict().items() if torch.is_tensor(x)}
    return state | {"seen": batch["observation"], "ids": batch["collector", "traj_ids"]}


def use_tools(sampler, mapped):
    drawn = sampler(3, generator=torch.Generator().manual_seed(0))
    return mapped(TensorDict(x=drawn, batch_size=[3]))["y"].detach()


def store(folder):
    for name in RUNS:
        run = start(name)
        train(*run)
        torch.save((run, torch.get_rng_state()), folder / f"{name}.pt")
        batches, _, loss, _, updater = run
        states = [part and part.state_dict() for part in (batches, loss, updater)]
        torch.save(states, folder / f"{name}.states.pt")
        torch.save(train(*run), folder / f"{name}.expected.pt")
    layer = TensorDictModule(nn.Linear(2, 1), ["x"], ["y"])
    tools = rlnb.sampler(Bounded(-1, 2, (2,))), rlnb.vmap(layer)
    torch.save((tools, use_tools(*tools)), folder / "tools.pt")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
