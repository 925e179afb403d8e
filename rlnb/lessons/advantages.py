"""Lesson 12: the pictures of a scan and of PPO."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rlnb import lab


def draw_passes(weights: Sequence[Tensor], done: Tensor) -> Any:
    """For each pass of a scan, a square of how much the error of each step adds to each sum."""
    figure, panels = lab.figure(len(weights), width=9, height=2.7, sharey=True)
    for count, (panel, square) in enumerate(zip(panels, weights, strict=True)):
        image = panel.imshow(square.numpy(), cmap="Greens", vmin=0, vmax=1)
        for (end,) in done[:-1].nonzero().tolist():
            panel.axvline(end + 0.5, color="#555", lw=0.8, ls=":")
            panel.axhline(end + 0.5, color="#555", lw=0.8, ls=":")
        panel.set_title(f"after pass {count}" if count else "at the start", fontsize=10)
        panel.set(xlabel="error of step", xticks=range(0, len(done), 4))
        panel.grid(visible=False)
    panels[0].set(ylabel="sum of step", yticks=range(0, len(done), 4))
    figure.colorbar(image, ax=panels, shrink=0.6, label="weight")
    return lab.picture(figure, "What each sum covers after each pass")


def plot_values(histories: Mapping[str, Sequence[float]], truth: float) -> Any:
    figure, axes = lab.figure()
    axes.axhline(truth, color="#555", ls=":", lw=1, label="the true value")
    for (name, values), contender in zip(histories.items(), ["rlnb", "naive"], strict=True):
        axes.plot(values, label=name, color=lab.colour(contender), lw=2)
    axes.set(xlabel="rounds of fitting the critic", ylabel="learned value", ylim=(0, None))
    axes.legend(frameon=False, loc="lower right", ncols=3)
    return lab.picture(figure, "The value that the critic learns")


def plot_clipping(clip: float) -> Any:
    figure, panels = lab.figure(2, height=2.6)
    ratio = torch.linspace(0.5, 1.5, 101)
    for panel, advantage, title in zip(panels, (1, -1), ("better", "worse"), strict=True):
        clipped = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
        panel.plot(ratio, ratio * advantage, color="#555", ls=":", label="unclipped")
        panel.plot(ratio, clipped, color=lab.colour("rlnb"), lw=2, label="PPO")
        panel.set_title(f"A = {advantage:+}: {title} than expected", fontsize=10)
        panel.set_xlabel("ratio r")
    panels[0].set_ylabel("gain")
    panels[0].legend(frameon=False)
    return lab.picture(figure, "PPO's gain against the ratio")


class GrowingCurve:
    """The return of each training episode, in a picture that is redrawn as they come in."""

    def __init__(self, frames: int, every: int = 4) -> None:
        from IPython.display import display

        self.frames, self.every, self.batches = frames, every, 0
        self.ends: list[int] = []
        self.returns: list[float] = []
        self._handle = display(self._picture(), display_id=True)

    def add(self, batch: Any) -> None:
        """Note the episodes that ended in a batch of one env with a `RewardSum` transform."""
        (ends,) = batch["next", "done"].flatten().nonzero(as_tuple=True)
        self.ends += (ends + self.batches * len(batch)).tolist()
        self.returns += batch["next", "episode_reward"].flatten()[ends].tolist()
        self.batches += 1
        last = self.batches * len(batch) >= self.frames
        if self._handle and (last or self.batches % self.every == 0):
            self._handle.update(self._picture())

    def _picture(self) -> Any:
        figure, axes = lab.figure()
        axes.plot(self.ends, self.returns, ".", color=lab.colour("rlnb"))
        axes.set(xlabel="env steps", ylabel="return of each episode", xlim=(0, self.frames))
        axes.set_ylim(bottom=0)
        return lab.picture(figure, "The returns during training")


def memory(envs: int, steps: int, episode: float = 100, width: int = 0) -> float:
    """Bytes at the peak. TorchRL's vectorized mode pads every episode to the longest, and its
    convolution may then copy that once for each of its 270 weights."""
    padded = envs * (1 + steps / episode) * min(steps, 12 * episode)
    return 4 * (padded * min(steps, 12 * episode, 270) + envs * steps * (32 + 8 * width))
