"""The runs of an experiment, and the ways to read them."""

import os
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rlnb.experiments._folder import Folder
from rlnb.experiments._run import Run, label_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

_CLOCKS = ("frames", "steps", "step", "timesteps", "episodes", "episode", "iteration", "epoch")


class Results:
    """What ``experiment`` returns. Displayed in a notebook, it is a widget.

    Attributes:
        runs: the finished runs, each with its ``settings``, ``seed``, ``seconds`` and ``versions``.
        failures: the runs that raised or died, each with its ``traceback`` too.
    """

    def __init__(self, runs: Iterable[Run]) -> None:
        self._all = list(runs)
        self.runs = [run for run in self._all if run.traceback is None]
        self.failures = [run for run in self._all if run.traceback is not None]

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Results":
        """All the runs in a folder. This needs none of the code that made them."""
        store = Folder(folder)
        if not store.exists:
            raise FileNotFoundError(f"There is no experiment in {store.path}.")
        return cls(store.read())

    @cached_property
    def table(self) -> "DataFrame":
        """A row for each dict of each finished run, with the settings and "seed" as columns."""
        from rlnb.experiments._tables import table

        return table(self.runs)

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(name for run in self.runs for name in run.columns))

    @property
    def groups(self) -> dict[str, list[Run]]:
        """The runs of each combination of settings, failed ones too, under a label."""
        by_key: dict[str, list[Run]] = {}
        for run in self._all:
            by_key.setdefault(run.key, []).append(run)
        settings = [runs[0].settings for runs in by_key.values()]
        names = dict.fromkeys(name for each in settings for name in each)
        varying = {name for name in names if len({repr(x.get(name, ...)) for x in settings}) > 1}
        labels = [
            label_of({k: v for k, v in each.items() if k in varying} or each) or "all runs"
            for each in settings
        ]
        return {
            label if labels.count(label) == 1 else f"{label} #{key[:4]}": runs
            for label, (key, runs) in zip(labels, by_key.items(), strict=True)
        }

    def select(self, **values: Any) -> "Results":
        """The runs with these settings or seeds, such as ``select(lr=1e-3, seed=[0, 1, 2])``."""
        runs = self._all
        for name, given in values.items():
            wanted = given if isinstance(given, list | range) else [given]
            found = [{**run.settings, "seed": run.seed}.get(name, ...) for run in runs]
            runs = [run for run, value in zip(runs, found, strict=True) if value in wanted]
            if not runs:
                known = [value for value in dict.fromkeys(found) if value is not ...]
                raise ValueError(f"No run has {name}={given!r}. Its values: {known}.")
        return Results(runs)

    def summary(
        self, metric: str | None = None, *, last: int = 1, confidence: float = 0.95
    ) -> "DataFrame":
        """For each setting, the mean and the interquartile mean of the scores, with intervals.

        A run's score is the mean of its ``last`` values of ``metric``.
        """
        from rlnb.experiments._tables import summary

        return summary(self.groups, self._metric(metric), last, _checked(confidence))

    def compare(
        self, metric: str | None = None, *, last: int = 1, confidence: float = 0.95
    ) -> "DataFrame":
        """For each pair of settings, how often a run of one outscores a run of the other.

        The verdict is "no clear difference" unless a rank test, corrected for the number of
        pairs, rules out chance.
        """
        from rlnb.experiments._tables import comparison

        return comparison(self.groups, self._metric(metric), last, _checked(confidence))

    def curves(
        self, metric: str | None = None, x: str | None = None, *, confidence: float = 0.95
    ) -> "DataFrame":
        """The numbers that ``plot`` draws: each setting's mean, interval and runs along ``x``."""
        from rlnb.experiments._tables import curves

        metric = self._metric(metric)
        return curves(self.groups, metric, self._x(x, metric), _checked(confidence))

    def plot(
        self,
        metric: str | None = None,
        x: str | None = None,
        *,
        seeds: bool = False,
        confidence: float = 0.95,
    ) -> "Figure":
        """Each setting's mean along ``x``, with its interval, and with ``seeds`` each run too.

        If each run has one value, this shows those values for each setting.
        """
        from rlnb.experiments._plots import plot

        metric = self._metric(metric)
        return plot(self.groups, metric, self._x(x, metric), seeds, _checked(confidence))

    def _metric(self, name: str | None) -> str:
        known = self.metrics
        if not known:
            first = f" The first failure: {self.failures[0]}" if self.failures else ""
            raise ValueError(f"No run has finished.{first}")
        if name is None:
            return default_metric(known)
        if name not in known:
            raise KeyError(f"No row has {name!r}. The rows have: {', '.join(known)}.")
        return name

    def _x(self, name: str | None, metric: str) -> str | None:
        def goes_with_metric(x: str) -> bool:
            return any(len(run.series(metric, x)[0]) for run in self.runs)

        if name is None:
            return next((x for x in _CLOCKS if x != metric and goes_with_metric(x)), None)
        if not goes_with_metric(self._metric(name)):
            raise ValueError(f"No row has both {name!r} and {metric!r}. Yield them in one dict.")
        return name

    def __repr__(self) -> str:
        failed = f", {len(self.failures)} failed" if self.failures else ""
        return f"Results({len(self.runs)} runs{failed}; metrics: {', '.join(self.metrics)})"

    def _ipython_display_(self) -> None:
        from IPython.display import display

        from rlnb.experiments._widget import Browser

        display(Browser(self))


def default_metric(names: list[str]) -> str:
    """A return or a reward if there is one, or else the first entry that is not a clock."""
    return min(names, key=lambda x: ("return" not in x, "reward" not in x, x in _CLOCKS))


def _checked(confidence: float) -> float:
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must lie between 0 and 1, as 0.95 does, not {confidence}.")
    return confidence
