"""The material of lesson 14: how groups of seeds differ by luck, and how many seeds see past it."""

from itertools import combinations
from typing import Any

import numpy as np
from scipy import stats

from rlnb import lab
from rlnb.experiments import Results

Seeds = tuple[int, ...]


def pairs_of_groups(seeds: int, size: int) -> list[tuple[Seeds, Seeds]]:
    """Every way to take two groups of that size, with no seed in both."""
    groups = combinations(range(seeds), size)
    return [(a, b) for a, b in combinations(groups, 2) if not set(a) & set(b)]


def as_in_a_paper(results: Results, groups: dict[str, Seeds]) -> Any:
    """Each group's mean return, in a band of one standard error."""
    figure, axes = lab.figure(height=2.8)
    for (name, seeds), colour in zip(groups.items(), ("#D55E00", "#0072B2"), strict=True):
        returns = results.select(seed=list(seeds)).table.groupby("frames")["return"]
        mean, error = returns.mean(), returns.sem()
        axes.plot(mean.index, mean, color=colour, label=f"{name}: seeds {seeds}")
        axes.fill_between(mean.index, mean - error, mean + error, color=colour, alpha=0.2, lw=0)
    axes.set(xlabel="frames", ylabel="return")
    axes.legend(frameon=False, loc="upper left")
    return lab.picture(figure, "One algorithm, twice")


def chance_to_detect(gap: float, seeds: int, studies: int = 1000) -> float:
    """How often a rank test finds a gap of that many standard deviations in normal scores."""
    ours, theirs = np.random.default_rng(0).normal(size=(2, seeds, studies))
    method = "exact" if seeds <= 8 else "asymptotic"
    return float(np.mean(stats.mannwhitneyu(ours + gap, theirs, method=method).pvalue <= 0.05))
