"""A confidence interval that assumes nothing about the shape of timing noise."""

import math
from collections.abc import Sequence


def median_interval(samples: Sequence[float], confidence: float = 0.95) -> tuple[float, float]:
    """An interval that holds the true median of positive samples with the given confidence.

    Each sample falls below the true median like a fair coin, so the number that do is binomial.
    Drop samples from both ends for as long as the chance of cutting off the median stays small.
    """
    ordered, n = sorted(samples), len(samples)
    interval = (0.0, math.inf)  # all that five samples or fewer can promise
    chance_of_missing = 0.0
    for dropped in range(n // 2):
        chance_of_missing += 2 * math.comb(n, dropped) / 2**n
        if chance_of_missing > 1 - confidence:
            break
        interval = (ordered[dropped], ordered[-1 - dropped])
    return interval
