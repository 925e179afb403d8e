"""Results as DataFrames. This module imports pandas and SciPy, so import it only when needed."""

from collections.abc import Mapping, Sequence
from itertools import chain, combinations
from typing import Any

import numpy as np
import pandas as pd

from rlnb.experiments import _statistics as statistics
from rlnb.experiments._planning import as_count
from rlnb.experiments._run import Run

Groups = Mapping[str, Sequence[Run]]

NO_INTERVAL = "no interval: one seed shows no spread"


def table(runs: Sequence[Run]) -> pd.DataFrame:
    each_row = np.repeat(np.arange(len(runs)), [run.length for run in runs])
    settings = _settings(runs).assign(seed=[run.seed for run in runs])
    frame = settings.take(each_row).reset_index(drop=True)
    names = dict.fromkeys(name for run in runs for name in run.columns)
    return _beside(frame, pd.DataFrame({name: _column(runs, name) for name in names}))


def _column(runs: Sequence[Run], name: str) -> np.ndarray:
    values = [*chain.from_iterable(run.columns.get(name) or [None] * run.length for run in runs)]
    column = np.array(values)  # Whole numbers stay whole unless some are missing.
    return column.astype(float) if column.dtype == object else column


def _settings(runs: Sequence[Run]) -> pd.DataFrame:
    columns = {}
    for name in dict.fromkeys(name for run in runs for name in run.settings):
        values = [run.settings.get(name) for run in runs]
        is_mixed = len(set(map(type, values))) > 1  # pandas would turn None into NaN, and 1 to 1.0
        columns[name] = pd.Series(values, dtype=object if is_mixed else None)
    return pd.DataFrame(columns, index=range(len(runs)))


def _beside(settings: pd.DataFrame, numbers: pd.DataFrame) -> pd.DataFrame:
    """Both, with a setting that has the name of a number, such as "runs", told apart."""
    return settings.rename(columns={name: f"{name} (setting)" for name in numbers}).join(numbers)


def scores(runs: Sequence[Run], metric: str, last: int = 1) -> np.ndarray:
    """The score of each run that has a finite one."""
    last = as_count("last", last)
    tails = [run.series(metric)[1][-last:] for run in runs if run.traceback is None]
    return np.array([tail.mean() for tail in tails if len(tail) and np.isfinite(tail).all()])


def _left_out(count: int) -> list[str]:
    return [f"{count} failed or without a score"] if count else []


def _with_notes(rows: list[dict[str, Any]]) -> pd.DataFrame:
    frame = pd.DataFrame(rows)
    return frame if any(row["note"] for row in rows) else frame.drop(columns="note")


def summary(groups: Groups, metric: str, last: int, confidence: float) -> pd.DataFrame:
    rows = []
    for runs in groups.values():
        values = scores(runs, metric, last)
        estimates = (
            *statistics.mean_interval(values, confidence),
            *statistics.iqm_interval(values, confidence),
        )
        names = "mean", "mean_low", "mean_high", "iqm", "iqm_low", "iqm_high"
        notes = _left_out(len(runs) - len(values)) + ([NO_INTERVAL] if len(values) == 1 else [])
        numbers = dict(zip(names, map(float, estimates), strict=True))
        rows.append({"runs": len(values), **numbers, "note": "; ".join(notes)})
    return _beside(_settings([runs[0] for runs in groups.values()]), _with_notes(rows))


def comparison(groups: Groups, metric: str, last: int, confidence: float) -> pd.DataFrame:
    if len(groups) < 2:
        raise ValueError("compare needs two settings or more. Give the experiment a grid.")
    values = {label: scores(runs, metric, last) for label, runs in groups.items()}
    pairs = list(combinations(groups, 2))
    chances, p = np.array([statistics.improvement(values[a], values[b]) for a, b in pairs]).T
    rows = []
    for (a, b), chance, adjusted in zip(pairs, chances, statistics.holm(p), strict=True):
        sizes = len(values[a]), len(values[b])
        verdict = "no clear difference"
        notes = _left_out(len(groups[a]) + len(groups[b]) - sum(sizes))
        if adjusted <= 1 - confidence:
            verdict = f"{a if chance > 0.5 else b} is higher"
        elif statistics.least_p(*sizes) * len(pairs) > 1 - confidence:
            notes.append("too few seeds to show one")
        row = {"a": a, "b": b, "probability": chance, "p_value": adjusted, "verdict": verdict}
        rows.append({**row, "note": "; ".join(notes)})
    return _with_notes(rows)


def aligned(runs: Sequence[Run], metric: str, x: str | None) -> tuple[np.ndarray, np.ndarray]:
    return statistics.align([run.series(metric, x) for run in runs if run.traceback is None])


def curves(groups: Groups, metric: str, x: str | None, confidence: float) -> pd.DataFrame:
    frames = []
    for runs in groups.values():
        axis, values = aligned(runs, metric, x)
        mean, low, high = statistics.mean_interval(values, confidence)
        counts = np.isfinite(values).sum(0)
        columns = {x or "row": axis, "runs": counts, "mean": mean, "low": low, "high": high}
        frames.append(pd.DataFrame(columns))
    each_row = np.repeat(np.arange(len(frames)), [len(frame) for frame in frames])
    settings = _settings([runs[0] for runs in groups.values()]).take(each_row)
    return _beside(settings.reset_index(drop=True), pd.concat(frames, ignore_index=True))
