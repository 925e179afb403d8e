"""The same agents in plain PyTorch and Gymnasium: the floor for any library built on them."""

import copy
import math
from collections.abc import Iterable
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rlnb.benchmarks import cue_recall
from rlnb.benchmarks.agents import CAPACITY
from rlnb.benchmarks.tasks import (
    CLIP,
    CRITIC_WEIGHT,
    ENTROPY_WEIGHT,
    FIRST_ALPHA,
    LAMBDA,
    MAX_GRADIENT_NORM,
    Task,
    epsilon,
)


def _mlp(inputs: int, outputs: int, width: int) -> nn.Module:
    hidden = [nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class PlainAgent:
    """A critic with its target, one optimizer, and a ring buffer of flat rows."""

    def __init__(
        self, task: Task, critic: nn.Module, others: Iterable[Tensor], row: tuple[int, ...]
    ) -> None:
        self.task, self.frames, self.stored = task, 0, 0
        self.critic, self.target = critic, copy.deepcopy(critic).requires_grad_(False)
        self.sources, self.targets = list(critic.parameters()), list(self.target.parameters())
        self.average = torch.optim.swa_utils.get_ema_multi_avg_fn(1 - task.tau)
        self.others = list(others)
        self.optimizer = torch.optim.Adam(
            self.sources + self.others, task.learning_rate, fused=True
        )
        self.rows = torch.zeros(CAPACITY // math.prod(row[:-1]), *row)

    def collect(self) -> Tensor:
        """The rows of one batch."""
        raise NotImplementedError

    def backward(self, rows: Tensor) -> None:
        """Compute the losses on a sample of rows, and their gradients."""
        raise NotImplementedError

    def train(self, frames: int) -> None:
        task, end = self.task, self.frames + frames
        while self.frames < end:
            with torch.no_grad():
                rows = self.collect()
            self.rows[torch.arange(self.stored, self.stored + len(rows)) % len(self.rows)] = rows
            self.stored += len(rows)
            self.frames += task.frames_per_batch
            for _ in range(task.updates_per_batch if self.frames > task.random_frames else 0):
                filled = min(self.stored, len(self.rows))
                self.backward(self.rows[torch.randint(filled, (task.batch_size,))])
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.average(self.targets, self.sources, 0)


class _GymnasiumAgent(PlainAgent):
    """Each row is an observation, the next one, the action, the reward and a termination flag."""

    def start(self, name: str, seed: int) -> None:
        self.env = gymnasium.make(name)
        self.env.action_space.seed(seed)
        self.observation, _ = self.env.reset(seed=seed)

    def act(self, observation: Tensor) -> np.ndarray:
        raise NotImplementedError

    def collect(self) -> Tensor:
        rows = []
        for _ in range(self.task.frames_per_batch):
            if self.frames < self.task.random_frames:
                action = self.env.action_space.sample()
            else:
                action = self.act(torch.from_numpy(self.observation))
            following, reward, terminated, truncated, _ = self.env.step(action)
            rows.append([*self.observation, *following, action.item(), reward, terminated])
            self.observation = self.env.reset()[0] if terminated or truncated else following
        return torch.from_numpy(np.array(rows, dtype=np.float32))


class PlainDQN(_GymnasiumAgent):
    def __init__(self, task: Task, seed: int = 0) -> None:
        super().__init__(task, _mlp(4, 2, task.width), [], (11,))
        self.start("CartPole-v1", seed)

    def act(self, observation: Tensor) -> np.ndarray:
        if torch.rand(()).item() < epsilon(self.frames):
            return self.env.action_space.sample()
        return self.critic(observation).argmax().numpy()

    def backward(self, rows: Tensor) -> None:
        observation, following, action, reward, terminated = rows.split([4, 4, 1, 1, 1], 1)
        future = (1 - terminated) * self.target(following).amax(1, keepdim=True)
        value = self.critic(observation).gather(1, action.long())
        functional.mse_loss(value, reward + self.task.gamma * future).backward()


class PlainSAC(_GymnasiumAgent):
    def __init__(self, task: Task, seed: int = 0) -> None:
        self.actor = _mlp(3, 2, task.width)
        self.log_alpha = torch.tensor(math.log(FIRST_ALPHA), requires_grad=True)
        critics = nn.ModuleList([_mlp(4, 1, task.width), _mlp(4, 1, task.width)])
        super().__init__(task, critics, [*self.actor.parameters(), self.log_alpha], (9,))
        self.start("Pendulum-v1", seed)

    def draw(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """An action from a normal squashed into (-2, 2), and its log-probability."""
        mean, raw_scale = self.actor(observation).chunk(2, -1)
        scale, noise = functional.softplus(raw_scale + 0.5254) + 0.01, torch.randn_like(mean)
        free = mean + scale * noise
        log_slope = math.log(8) - 2 * free - 2 * functional.softplus(-2 * free)
        log_normal = -noise.square() / 2 - scale.log() - math.log(2 * math.pi) / 2
        return 2 * free.tanh(), log_normal - log_slope

    def act(self, observation: Tensor) -> np.ndarray:
        return self.draw(observation)[0].numpy()

    def backward(self, rows: Tensor) -> None:
        observation, following, action, reward, terminated = rows.split([3, 3, 1, 1, 1], 1)
        alpha = self.log_alpha.detach().exp()
        with torch.no_grad():
            next_action, log_probability = self.draw(following)
            future = torch.min(*_values(self.target, torch.cat([following, next_action], 1)))
            goal = reward + self.task.gamma * (1 - terminated) * (future - alpha * log_probability)
        both = _values(self.critic, torch.cat([observation, action], 1))
        (functional.mse_loss(both[0], goal) + functional.mse_loss(both[1], goal)).backward()

        action, log_probability = self.draw(observation)
        value = torch.min(*_values(self.critic, torch.cat([observation, action], 1)))
        tuning = -self.log_alpha * (log_probability.detach() - 1)  # the target entropy is -1
        (alpha * log_probability - value + tuning).mean().backward(inputs=self.others)


class _Remembering(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(3, width, batch_first=True)
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2))

    def forward(self, observations: Tensor) -> Tensor:
        return self.head(self.lstm(observations)[0])


class PlainRecurrent(PlainAgent):
    """Each row is an episode: the observation, the action and the reward of every step."""

    def __init__(self, task: Task, seed: int = 0) -> None:
        self.actor = _Remembering(task.width)
        self.generator = torch.Generator().manual_seed(seed)
        critics = nn.ModuleList([_Remembering(task.width), _Remembering(task.width)])
        super().__init__(task, critics, self.actor.parameters(), (cue_recall.STEPS, 5))

    def collect(self) -> Tensor:
        envs, steps = cue_recall.ENVS, cue_recall.STEPS
        cue = 2.0 * torch.randint(2, (envs,), generator=self.generator) - 1
        rows, state = torch.zeros(envs, steps, 5), None
        rows[:, 0, 0], rows[:, -1, 1], rows[:, :, 2] = cue, 1, torch.arange(steps) / steps
        for step in range(steps):
            memory, state = self.actor.lstm(rows[:, step : step + 1, :3], state)
            rows[:, step, 3:4] = self.actor.head(memory[:, 0]).softmax(-1).multinomial(1)
        rows[:, -1, 4] = (2 * rows[:, -1, 3] - 1) * cue
        return rows

    def backward(self, rows: Tensor) -> None:
        observations, action, reward = rows[..., :3], rows[..., 3:4].long(), rows[..., 4:]
        log_policy = self.actor(observations).log_softmax(-1)

        def soft_value(both: list[Tensor]) -> Tensor:
            worth = torch.min(*both).detach() - cue_recall.ALPHA * log_policy
            return (log_policy.exp() * worth).sum(-1, keepdim=True)

        with torch.no_grad():
            later = soft_value(_values(self.target, observations))[:, 1:]
            goal = reward + self.task.gamma * functional.pad(later, (0, 0, 0, 1))
        both = _values(self.critic, observations)
        errors = sum(functional.mse_loss(value.gather(-1, action), goal) for value in both)
        (errors - soft_value(both).mean()).backward()


class PlainPPO:
    """It has no target and no ring buffer, so it shares nothing with the others."""

    def __init__(self, task: Task, seed: int = 0) -> None:
        self.task, self.frames = task, 0
        self.actor, self.critic = _mlp(4, 2, task.width), _mlp(4, 1, task.width)
        self.parameters = [*self.actor.parameters(), *self.critic.parameters()]
        self.optimizer = torch.optim.Adam(self.parameters, task.learning_rate, fused=True)
        self.env = gymnasium.make("CartPole-v1")
        self.observation, _ = self.env.reset(seed=seed)

    @torch.no_grad()
    def collect(self) -> Tensor:
        """Rows of an observation, the action, its log-probability, its advantage and a target."""
        rows = []
        # The largest logit after Gumbel noise is a draw from the policy.
        for noise in -torch.empty(self.task.frames_per_batch, 2).exponential_().log():
            action = (self.actor(torch.from_numpy(self.observation)) + noise).argmax().item()
            following, reward, terminated, truncated, _ = self.env.step(action)
            done = terminated or truncated
            rows.append([*self.observation, *following, action, reward, terminated, done])
            self.observation = self.env.reset()[0] if done else following
        columns = torch.from_numpy(np.array(rows, dtype=np.float32)).split([4, 4, 1, 1, 1, 1], 1)
        observation, later, actions, rewards, terminations, ends = columns
        value, gamma = self.critic(observation), self.task.gamma
        errors = rewards + gamma * (1 - terminations) * self.critic(later) - value
        sums = [0.0]
        for error, ended in torch.cat([errors, ends], 1).flip(0).tolist():
            sums.append(error + (1 - ended) * gamma * LAMBDA * sums[-1])
        advantage = torch.tensor(sums[:0:-1])[:, None]
        log_probability = self.actor(observation).log_softmax(1).gather(1, actions.long())
        return torch.cat([observation, actions, log_probability, advantage, advantage + value], 1)

    def loss(self, rows: Tensor) -> Tensor:
        observation, action, old_log_probability, advantage, target = rows.split([4, 1, 1, 1, 1], 1)
        advantage = (advantage - advantage.mean()) / advantage.std().clamp_min(1e-6)
        log_policy = self.actor(observation).log_softmax(1)
        ratio = (log_policy.gather(1, action.long()) - old_log_probability).exp()
        gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()
        entropy = -(log_policy.exp() * log_policy).sum(1).mean()
        error = functional.mse_loss(self.critic(observation), target)
        return CRITIC_WEIGHT * error - gain - ENTROPY_WEIGHT * entropy

    def train(self, frames: int) -> None:
        task, end = self.task, self.frames + frames
        while self.frames < end:
            rows = self.collect()
            self.frames += task.frames_per_batch
            for _ in range(task.epochs):
                for minibatch in rows[torch.randperm(len(rows))].split(task.batch_size):
                    self.loss(minibatch).backward()
                    nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM, foreach=True)
                    self.optimizer.step()
                    self.optimizer.zero_grad()


PLAIN: dict[str, Any] = {
    "dqn": PlainDQN,
    "ppo": PlainPPO,
    "sac": PlainSAC,
    "recurrent": PlainRecurrent,
}


def _values(critics: nn.Module, inputs: Tensor) -> list[Tensor]:
    return [critic(inputs) for critic in critics.children()]
