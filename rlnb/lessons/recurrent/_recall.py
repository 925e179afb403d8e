"""Train on cue recall, and hold the critics' values against the true ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules import set_recurrent_mode
from torchrl.objectives import SoftUpdate

from rlnb import lab
from rlnb.lessons import cue_recall as task


@dataclass(repr=False)
class Run:
    """What was seen after each collection of one training run."""

    returns: list[float] = field(default_factory=list)  # of the greedy policy
    values: list[Tensor] = field(default_factory=list)  # see `values_of_the_right_action`

    def __repr__(self) -> str:
        return f"A run of {len(self.returns)} collections on cue recall"

    def _repr_png_(self) -> Any:
        return plot_runs({"this run": self})._repr_png_()

    def test(self, env: Any, actor: Any, loss: Any) -> None:
        """Plays one greedy episode in each env, and notes the return and the critics' values."""
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
            episodes = env.rollout(task.STEPS, actor)
            self.returns.append(episodes["next", "reward"].sum().item() / len(episodes))
            self.values.append(values_of_the_right_action(loss, episodes))

    def error(self) -> float:
        """How far the final Q-values are from the true ones, on average over the steps."""
        return (self.values[-1] - true_values()).abs().mean().item()


def train(convert: Callable[[Any], Any] | None = None, collections: int = 32, seed: int = 0) -> Run:
    """Discrete SAC on whole episodes. The loss is TorchRL's, passed through `convert` if given."""
    torch.manual_seed(seed)
    actor = task.make_actor()
    loss = task.make_loss(actor, task.make_critic(), deactivate_vmap=True)
    loss = convert(loss) if convert else loss
    env, run, episodes = task.make_env(actor, seed=seed), Run(), []
    optimizer = torch.optim.Adam(loss.parameters(), task.LEARNING_RATE, fused=True)
    updater = SoftUpdate(loss, tau=task.TAU)
    for _ in range(collections):
        with torch.no_grad():
            episodes.append(env.rollout(task.STEPS, actor))
        replay = torch.cat(episodes)
        for _ in range(task.UPDATES):
            terms = loss(replay[torch.randint(len(replay), (task.BATCH,))])
            (terms["loss_actor"] + terms["loss_qvalue"]).backward()
            optimizer.step()
            optimizer.zero_grad()
            updater.step()
        run.test(env, actor, loss)
    return run


def values_of_the_right_action(loss: Any, episodes: TensorDictBase) -> Tensor:
    """For each step, the lower critic's Q of the action that matches the cue, over all episodes."""
    critic, values = loss.qvalue_network, []
    for weights in loss.qvalue_network_params.unbind(0):
        with weights.to_module(critic), set_recurrent_mode(True):
            values.append(critic(episodes.select("observation", "is_init"))["action_value"])
    lowest = torch.stack(values).amin(0)
    cue = episodes["observation"][:, :1, 0]
    return torch.where(cue > 0, lowest[..., 1], lowest[..., 0]).mean(0)


def true_values() -> Tensor:
    return task.true_q_values(torch.tensor(1.0))[:, 1]


def plot_runs(runs: Mapping[str, Run]) -> Any:
    """The return and the first step's Q as training goes on, and the final Q at every step."""
    figure, (returns, first, final) = lab.figure(columns=3, width=9.5, height=3.1)
    truth = {"color": "black", "linestyle": ":", "zorder": 3}
    for name, run in runs.items():
        updates = [task.UPDATES * (number + 1) for number in range(len(run.returns))]
        returns.plot(updates, run.returns, color=lab.colour(name))
        first.plot(updates, [values[0] for values in run.values], color=lab.colour(name))
        final.plot(run.values[-1], "o-", markersize=4, color=lab.colour(name), label=name)
    first.axhline(true_values()[0], **truth)
    final.plot(true_values(), **truth, label="true value")
    returns.set(title="Return", xlabel="updates", ylabel="reward per episode", ylim=(-0.5, 1.1))
    first.set(title="Q at the first step", xlabel="updates", ylabel="Q (reward)")
    final.set(title="Q after training", xlabel="step of the episode", ylabel="Q (reward)")
    final.sharey(first)
    final.autoscale(axis="y")
    figure.legend(loc="outside upper center", ncols=len(runs) + 1, frameon=False)
    return lab.picture(figure, f"Returns and Q-values of {' and '.join(runs)}")
