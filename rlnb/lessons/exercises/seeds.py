"""The exercises of lesson 14."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from scipy import stats
from torch import Tensor

from rlnb import lab
from rlnb.experiments._statistics import mean_interval


def iqm(scores: Tensor) -> Tensor:
    cut = len(scores) // 4
    return scores.sort().values[cut : len(scores) - cut].mean()


def _scores() -> Iterator[tuple[Tensor]]:
    for scores in ([9, 1, 2, 4], [500, 20, 470, 490, 500], [3, 1, 8], [7], [5, 0, 9, 2, 2, 1, 30]):
        yield (torch.tensor(scores, dtype=torch.float32),)


def _from_the_end(scores: Tensor) -> Tensor:
    cut = len(scores) // 4
    return scores.sort().values[cut:-cut].mean()


middle_half = lab.Exercise(
    iqm,
    _scores,
    inputs=lambda draw: (draw.tensor(draw.length(200)),),
    unchanged=["scores"],
    mistakes={
        lambda scores: scores[len(scores) // 4 : len(scores) - len(scores) // 4].mean(): (
            "The scores come in the order of their seeds. Sort them first."
        ),
        lambda scores: scores.quantile(0.5): "That is the median. Average the whole middle half.",
        _from_the_end: "With under four scores nothing is cut, and [0:-0] is empty.",
    },
)


def chance_of_beating(ours: Tensor, theirs: Tensor) -> Tensor:
    # A win, a tie and a loss have the signs 1, 0 and -1.
    return ((ours[:, None] - theirs).sign().mean() + 1) / 2


def _two_groups() -> Iterator[tuple[Tensor, Tensor]]:
    for ours, theirs in [([1, 3], [0, 2]), ([500, 500], [500, 90]), ([1, 2, 900], [3, 4])]:
        yield torch.tensor(ours, dtype=torch.float32), torch.tensor(theirs, dtype=torch.float32)


def _any_groups(draw: lab.Draw) -> tuple[Tensor, Tensor]:
    unit = draw.choice(1.0, 2.0**-30)  # a narrow win is no tie
    return unit * draw.tensor(draw.length(100)), unit * draw.tensor(draw.length(100))


improvement = lab.Exercise(
    chance_of_beating,
    _two_groups,
    inputs=_any_groups,
    unchanged=["ours", "theirs"],
    mistakes={
        lambda ours, theirs: (ours > theirs).float().mean(): (
            "This pairs the runs by seed. Each of ours meets each of theirs."
        ),
        lambda ours, theirs: (ours[:, None] > theirs).float().mean(): (
            "Returns often have a ceiling, so ties are common. Count each as half a win."
        ),
    },
)


def covered(studies: Tensor, truth: float, factor: float) -> Tensor:
    error = studies.std(1) / studies.shape[1] ** 0.5
    return (studies.mean(1) - truth).abs() <= factor * error


def _studies() -> Iterator[tuple[Tensor, float, float]]:
    yield torch.tensor([[100.0, 140.0, 180.0]]), 185.0, 2.0
    yield torch.tensor([[1.0, 2.0], [7.0, 8.0], [-8.0, -7.0], [2.0, 2.0]]), 2.0, 3.0
    yield torch.randn(200, 20, dtype=torch.float64), 0.0, 1.96


def _any_studies(draw: lab.Draw) -> tuple[Tensor, float, float]:
    studies = torch.randn(draw.length(), 1 + draw.length(40), dtype=torch.float64)
    level = draw.choice(0.0, 0.0, 2.0**26)  # at which a difference of squares loses the spread
    studies += level + draw.integer(0, 2)
    return studies, level + draw.integer(0, 2), draw.choice(1.0, 1.96, 4.3)


def _study_by_study(studies: Tensor, truth: float, factor: float) -> Tensor:
    return torch.cat([covered(study[None], truth, factor) for study in studies])


def _many_studies(answer: Callable[..., Tensor]) -> dict[str, Callable[[], Tensor]]:
    studies = torch.randn(2000, 5, dtype=torch.float64)

    def by_rlnb() -> Tensor:
        _, low, high = mean_interval(studies.T.numpy(), 0.95)
        return torch.from_numpy((low <= 0) & (high >= 0))

    return {"yours": partial(answer, studies, 0.0, float(stats.t.ppf(0.975, 4))), "rlnb": by_rlnb}


coverage = lab.Exercise(
    covered,
    _studies,
    inputs=_any_studies,
    unchanged=["studies"],
    rules=[lab.no_loop, lab.at_most(operations=20)],
    mistakes={
        _study_by_study: "`mean` and `std` take a dimension, and then serve all studies at once.",
        lambda studies, truth, factor: (studies.mean(1) - truth).abs() <= factor * studies.std(1): (
            "That is the spread of one run. The mean's is smaller, by the root of their number."
        ),
    },
    contenders=_many_studies,
)
