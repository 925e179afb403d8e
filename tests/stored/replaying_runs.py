"""Runs with captured updates, collectors that have replayed, rlnb's buffers and GAE.

A pickle names this module. So to add a release, put that release and the project's root on the
path, in that order, and call `store(FOLDER)`.
"""

import shutil
from functools import partial

import numpy as np
import torch
from tensordict.nn import TensorDictSequential
from torchrl import objectives
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement
from torchrl.modules import EGreedyModule, ValueOperator

import rlnb
from tests.stored import runs

IDS = ("collector", "traj_ids")
ROWS = 32
BUFFERS = {
    "uniform": rlnb.ReplayBuffer,
    "epochs": lambda **rest: rlnb.TensorDictReplayBuffer(
        sampler=SamplerWithoutReplacement(), **rest
    ),
    "priorities": partial(rlnb.TensorDictPrioritizedReplayBuffer, alpha=0.6, beta=0.4),
    "slices": lambda **rest: rlnb.TensorDictReplayBuffer(
        sampler=rlnb.SliceSampler(slice_len=2, traj_key=IDS), **rest
    ),
    "prioritized_slices": lambda **rest: rlnb.TensorDictReplayBuffer(
        sampler=rlnb.PrioritizedSliceSampler(ROWS, 0.6, 0.4, slice_len=2, traj_key=IDS), **rest
    ),
}


def update(loss, optimizer, updater, batch):
    terms = loss(batch)
    sum(value for key, value in terms.items() if key.startswith("loss")).backward()
    optimizer.step()
    optimizer.zero_grad()
    if updater is not None:
        updater.step()


@rlnb.capture
def decorated_update(loss, optimizer, updater, batch):
    update(loss, optimizer, updater, batch)


class Learner:
    def __init__(self, *parts):
        self.parts = parts

    def learn(self, batch):
        update(*self.parts, batch)

    @rlnb.capture
    def decorated(self, batch):
        update(*self.parts, batch)


def exploring_dqn():
    env, actor, loss, updater = runs.dqn()
    return env, TensorDictSequential(actor, EGreedyModule(env.action_spec)), loss, updater


def ppo():
    env, actor, _, _ = runs.ppo()
    return env, actor, objectives.ClipPPOLoss(actor, ValueOperator(runs.mlp(3, 1))), None


# For each buffer: the agent, and the way in which its update is captured.
RUNS = {
    "uniform": (runs.sac, lambda *parts: rlnb.capture(partial(update, *parts))),
    "epochs": (ppo, lambda *parts: partial(rlnb.capture(update), *parts)),
    "priorities": (exploring_dqn, lambda *parts: rlnb.capture(Learner(*parts).learn)),
    "slices": (runs.td3, lambda *parts: partial(Learner.decorated, Learner(*parts))),
    "prioritized_slices": (runs.dqn, lambda *parts: partial(decorated_update, *parts)),
}


def start(name, collect=rlnb.collect):
    torch.manual_seed(0)
    np.random.seed(0)
    agent, captured = RUNS[name]
    env, policy, loss, updater = agent()
    env.set_seed(0)
    gae = None
    if updater is None:
        gae = rlnb.GAE(gamma=0.9, lmbda=0.8, value_network=loss.critic_network)
    else:
        soft = updater is rlnb.SoftUpdate
        updater = updater(loss, **{"tau": 0.1} if soft else {"value_network_update_interval": 4})
    optimizer = torch.optim.SGD(loss.parameters(), 0.001, momentum=0.9)
    return {
        "batches": collect(env, policy, frames_per_batch=6),
        "gae": gae,
        "buffer": BUFFERS[name](storage=LazyTensorStorage(ROWS), batch_size=4),
        "loss": loss,
        "updater": updater,
        "update": captured(loss, optimizer, updater),
    }


def train(run, turns=7):
    """Returns the weights, the targets, and the last batch and sample."""
    for _, batch in zip(range(turns), run["batches"], strict=False):
        if run["gae"] is not None:
            with torch.no_grad():
                run["gae"](batch)
        run["buffer"].extend(batch)
        sample = run["buffer"].sample()
        run["update"](sample)
        if "priority_weight" in sample:
            run["buffer"].update_tensordict_priority(sample)
    state = {key: x.clone() for key, x in run["loss"].state_dict().items() if torch.is_tensor(x)}
    return state | {"seen": batch["observation"], "ids": batch[IDS], "drawn": sample["observation"]}


def draw(buffer):
    torch.manual_seed(1)
    np.random.seed(1)
    return buffer.sample()["observation"]


def store(folder):
    for name in RUNS:
        run = start(name)
        train(run)
        assert rlnb.explain(run["batches"]).facts["steps replayed whole"]
        torch.save((run, torch.get_rng_state(), np.random.get_state()), folder / f"{name}.pt")
        expected = train(run)

        run = start(name, rlnb.Collector)
        train(run)
        states = {key: run[key].state_dict() for key in run if hasattr(run[key], "state_dict")}
        torch.save(states, folder / f"{name}.states.pt")
        run["buffer"].dumps(dump := folder / name)
        shutil.make_archive(dump, "xztar", dump)
        shutil.rmtree(dump)
        torch.save((expected, draw(run["buffer"])), folder / f"{name}.expected.pt")
