"""Cue recall: a task that needs memory, trains in seconds, and has known Q-values.

A cue of −1 or +1 shows at the first step only. The last action earns +1 if it matches the cue
(action 0 for −1, action 1 for +1), and −1 if it does not. No other action matters.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torchrl.objectives
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import Compose, EnvBase, InitTracker, TransformedEnv
from torchrl.modules import LSTMModule, ProbabilisticActor, get_primers_from_module

from rlnb.benchmarks.networks import mlp

ENVS, STEPS, HIDDEN = 32, 10, 32
BATCH, UPDATES = 32, 16  # whole episodes in a batch; updates after each collection
LEARNING_RATE, TAU, GAMMA, ALPHA = 3e-3, 0.05, 0.99, 0.05


class CueRecall(EnvBase):
    """A batch of episodes. The observation is (cue, last-step flag, clock)."""

    def __init__(self, envs: int = ENVS, steps: int = STEPS, seed: int = 0) -> None:
        if steps < 2:
            raise ValueError(f"There is nothing to recall in {steps} steps. Use at least 2.")
        super().__init__(batch_size=[envs])
        self.steps = steps
        self.observation_spec = Composite(observation=Unbounded((envs, 3)), shape=[envs])
        self.action_spec = Categorical(2, shape=(envs,))
        self.reward_spec = Unbounded((envs, 1))
        self.generator = torch.Generator().manual_seed(seed)
        self.cue = torch.ones(envs, 1)
        self.time = torch.zeros(envs, 1)

    def _set_seed(self, seed: int | None) -> None:
        self.generator.manual_seed(seed or 0)

    def _observe(self) -> Tensor:
        first, last = self.time == 0, self.time == self.steps - 1
        return torch.cat([self.cue * first, last, self.time / self.steps], -1)

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        never = torch.zeros_like(self.time, dtype=torch.bool)
        restart = ~never if tensordict is None else tensordict.get("_reset", ~never)
        drawn = 2.0 * torch.randint(2, self.cue.shape, generator=self.generator) - 1
        self.cue = torch.where(restart, drawn, self.cue)
        self.time = torch.where(restart, 0, self.time)
        entries = {"observation": self._observe(), "done": never, "terminated": never.clone()}
        return TensorDict(entries, self.batch_size)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.time = self.time + 1
        done = self.time == self.steps
        answer = 2 * tensordict["action"].unsqueeze(-1) - 1
        entries = {
            "observation": self._observe(),
            "reward": answer * self.cue * done,
            "done": done,
            "terminated": done.clone(),
        }
        return TensorDict(entries, self.batch_size)


def make_env(actor: nn.Module, envs: int = ENVS, steps: int = STEPS, seed: int = 0) -> EnvBase:
    """The task, with the "is_init" marks and the state entries that `actor` needs."""
    primers = get_primers_from_module(actor)
    return TransformedEnv(CueRecall(envs, steps, seed), Compose(InitTracker(), primers))


def _remembering(name: str, out_key: str, hidden: int) -> TensorDictSequential:
    states = [f"{name}_h", f"{name}_c"]
    lstm = LSTMModule(
        input_size=3,
        hidden_size=hidden,
        in_keys=["observation", *states],
        out_keys=[f"{name}_memory", *[("next", key) for key in states]],
    )
    head = mlp(hidden, 2, hidden, depth=1)
    return TensorDictSequential(lstm, TensorDictModule(head, [f"{name}_memory"], [out_key]))


def make_actor(hidden: int = HIDDEN) -> ProbabilisticActor:
    """An LSTM and an MLP. Its state is stored with each step, since it runs during collection."""
    return ProbabilisticActor(
        _remembering("actor", "logits", hidden),
        in_keys=["logits"],
        distribution_class=torch.distributions.Categorical,
        default_interaction_type=InteractionType.RANDOM,
    )


def make_critic(hidden: int = HIDDEN) -> TensorDictSequential:
    """An LSTM and an MLP. It does not run during collection, so no batch holds its state."""
    return _remembering("critic", "action_value", hidden)


def make_loss(
    actor: nn.Module,
    critic: nn.Module,
    loss_class: type = torchrl.objectives.DiscreteSACLoss,
    **options: Any,
) -> Any:
    """Discrete SAC with two critics. TorchRL's class needs `deactivate_vmap=True` for these."""
    settings = {"alpha_init": ALPHA, "fixed_alpha": True, "loss_function": "l2"} | options
    loss = loss_class(actor, critic, action_space="categorical", num_actions=2, **settings)
    loss.make_value_estimator(gamma=GAMMA)
    return loss


def true_q_values(cue: Tensor, steps: int = STEPS) -> Tensor:
    """The optimal soft Q-values, [*cue.shape, steps, 2], which discrete SAC is to learn.

    At the last step Q is the reward. Before it, Q(t) = γ·V(t + 1) for either action, where
    V = α·log Σ exp(Q / α) counts the entropy of a free choice as reward.
    """
    values = torch.empty(*cue.shape, steps, 2, device=cue.device)
    values[..., -1, :] = torch.stack([-cue, cue], -1)
    value = ALPHA * math.log(math.exp(1 / ALPHA) + math.exp(-1 / ALPHA))
    for step in reversed(range(steps - 1)):
        values[..., step, :] = GAMMA * value
        value = GAMMA * value + ALPHA * math.log(2)
    return values
