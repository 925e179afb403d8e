"""Estimates from a few runs.

The intervals are Student's and not the bootstrap's, which is far too narrow on five values.
"""

from collections.abc import Sequence
from itertools import combinations
from math import comb

import numpy as np
from scipy import stats

Interval = tuple[np.ndarray, np.ndarray, np.ndarray]  # the estimate, and its low and high ends

_MOST_POINTS = 400
_PERMUTATIONS = 20_000


def mean_interval(values: np.ndarray, confidence: float) -> Interval:
    """Over the first axis, of the finite values. With fewer than two, the ends are NaN."""
    known = np.isfinite(values)
    runs = known.sum(0)
    with np.errstate(all="ignore"):
        mean = np.where(known, values, 0).sum(0) / runs
        variance = (np.where(known, values - mean, 0) ** 2).sum(0) / (runs - 1)
        margin = stats.t.ppf((1 + confidence) / 2, runs - 1) * np.sqrt(variance / runs)
    return mean, mean - margin, mean + margin


def iqm_interval(values: np.ndarray, confidence: float) -> Interval:
    """The mean of the middle half, over the first axis, with Yuen's interval."""
    cut = len(values) // 4
    if cut == 0:
        return mean_interval(values, confidence)
    ordered, kept = np.sort(values, axis=0), len(values) - 2 * cut
    clipped = ordered.clip(ordered[cut], ordered[-cut - 1])
    error = np.sqrt(clipped.var(0) * len(values) / (kept * (kept - 1)))
    margin = stats.t.ppf((1 + confidence) / 2, kept - 1) * error
    iqm = stats.trim_mean(values, 0.25, axis=0)
    return iqm, iqm - margin, iqm + margin


def improvement(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """How often a value of ``first`` is the higher, ties counting half, and the test's p-value."""
    sizes = len(first), len(second)
    if not min(sizes):
        return np.nan, np.nan
    has_ties = len(np.unique([*first, *second])) < sum(sizes)
    method = "exact" if max(sizes) <= 25 and not has_ties else "asymptotic"
    test = stats.mannwhitneyu(first, second, method=method)
    p = 1.0 if np.isnan(test.pvalue) else test.pvalue
    if has_ties and comb(sum(sizes), sizes[0]) <= _PERMUTATIONS:
        # The normal approximation would call three ties against three others a clear difference.
        ranks = stats.rankdata([*first, *second])
        p = _exact_p(ranks[: sizes[0]], ranks[sizes[0] :])
    return test.statistic / (sizes[0] * sizes[1]), p


def _exact_p(first: np.ndarray, second: np.ndarray) -> float:
    ranks = np.concatenate([first, second])
    sums = np.array([sum(chosen) for chosen in combinations(ranks.tolist(), len(first))])
    return float(np.mean(abs(sums - sums.mean()) >= abs(first.sum() - sums.mean()) - 1e-9))


def least_p(first: int, second: int) -> float:
    """The p-value when all of ``first`` runs beat all of ``second``: chance does that so often."""
    return 2 / comb(first + second, first)


def holm(p: np.ndarray) -> np.ndarray:
    """P-values that allow for there being several: among many pairs, some differ by luck."""
    order, adjusted = np.argsort(p), np.empty_like(p)
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1)).clip(max=1)
    return adjusted


def align(series: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """A common axis, and each run's values on it: linear between its rows, NaN beyond them."""
    series = [_in_order(x, y) for x, y in series]
    axis = np.unique(np.concatenate([[], *(x for x, _ in series)]))
    if len(axis) > _MOST_POINTS:
        axis = axis[np.linspace(0, len(axis) - 1, _MOST_POINTS).round().astype(int)]
    values = np.full((len(series), len(axis)), np.nan)
    for row, (x, y) in zip(values, series, strict=True):
        if len(x):
            row[:] = np.interp(axis, x, y, left=np.nan, right=np.nan)
    return axis, values


def _in_order(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sorted by x, with the mean of the rows that share one."""
    known = np.isfinite(x)
    places, index = np.unique(x[known], return_inverse=True)
    return places, np.bincount(index, y[known]) / np.bincount(index)
