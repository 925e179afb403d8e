"""`compare`: check that candidates agree, then time them against each other."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from rlnb.lab._agreement import Check, Disagreement, require_agreement, snapshot
from rlnb.lab._display import (
    Shown,
    describe_error,
    format_ratio,
    format_seconds,
    html_table,
    text_table,
)
from rlnb.lab._machine import (
    describe_machine,
    summarise_machine,
    using_threads,
)
from rlnb.lab._plots import plot_comparison
from rlnb.lab._statistics import median_interval
from rlnb.lab._style import picture
from rlnb.lab._timing import Candidate, Candidates, as_candidates, time_interleaved
from rlnb.seeding import rewinding_randomness

Baseline = str | Sequence[str] | None

_VISIBLE_GAP = 0.15


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` measured. In a notebook it shows as a table and a plot."""

    title: str
    names: list[str]
    baseline: str
    times: dict[str, list[float]]  # seconds per call, in each round
    errors: dict[str, Exception]
    agreed: list[str]  # the candidates whose results were found equal
    machine: dict[str, Any]

    def seconds(self, name: str) -> float:
        """The median time of one call."""
        return median(self._rounds(name))

    def speedup(self, name: str) -> float:
        """How many times faster than the baseline: the median of the ratios within each round."""
        return median(self._ratios(name))

    def interval(self, name: str) -> tuple[float, float]:
        """A 95% confidence interval for `speedup`."""
        return median_interval(self._ratios(name))

    def verdict(self, name: str) -> str:
        """Whether the candidate is "faster", "slower", or shows "no clear difference"."""
        if name in self.errors:
            return f"raised {describe_error(self.errors[name])}"
        if name == self.baseline:
            return "baseline"
        if self.baseline in self.errors:
            return "no baseline to compare with"
        low, high = self.interval(name)
        return "faster" if low > 1 else "slower" if high < 1 else "no clear difference"

    def rows(self) -> list[dict[str, Any]]:
        """One plain dict for each candidate, for JSON or a data frame. None marks an unknown."""
        rows = []
        for name in self.names:
            timed = name in self.times
            paired = timed and self.baseline in self.times
            low, high = self.interval(name) if paired else (0.0, math.inf)
            rows.append(
                {
                    "candidate": name,
                    "seconds": self.seconds(name) if timed else None,
                    "speedup": self.speedup(name) if paired else None,
                    "low": low if high < math.inf else None,
                    "high": high if high < math.inf else None,
                    "rounds": len(self.times.get(name, ())),
                    "checked": name in self.agreed,
                    "verdict": self.verdict(name),
                }
            )
        return rows

    def plot(self) -> Any:
        """A matplotlib figure of the time of each round, with the speed-ups."""
        return plot_comparison(self)

    def _rounds(self, name: str) -> list[float]:
        if name in self.errors:
            error = self.errors[name]
            raise RuntimeError(f"{name!r} has no time: it {self.verdict(name)}") from error
        if name not in self.times:
            raise KeyError(f"No candidate is named {name!r}. The candidates are {self.names}.")
        return self.times[name]

    def _ratios(self, name: str) -> list[float]:
        pairs = zip(self._rounds(self.baseline), self._rounds(name), strict=True)
        return [baseline / own for baseline, own in pairs]

    def __repr__(self) -> str:
        return f"{self.title}\n{text_table(_cells(self))}\n{findings(self)}{_caveat(self)}".lstrip()

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(Shown(findings(self), html=comparison_html(self)))
        display(picture(self.plot(), "Plot of the time per call"))


def findings(comparison: Comparison) -> str:
    """What the comparison found apart from times: the same words on every machine."""
    agreed = ", ".join(comparison.agreed)
    sentences = [f"Results agree: {agreed}." if agreed else "Results were not checked."]
    sentences += [f"{name} raised {type(e).__name__}." for name, e in comparison.errors.items()]
    return " ".join(sentences)


def _caveat(comparison: Comparison) -> str:
    """Says why, if dividing two times in the table would contradict a speed-up."""
    for name in comparison.times if comparison.baseline in comparison.times else ():
        by_times = comparison.seconds(comparison.baseline) / comparison.seconds(name)
        verdict = comparison.verdict(name)
        opposite = by_times < 1 if verdict == "faster" else verdict == "slower" and by_times > 1
        if opposite or abs(math.log(by_times / comparison.speedup(name))) > _VISIBLE_GAP:
            return (
                " The times and the speed-ups disagree, because the machine's speed changed from "
                "round to round. Trust the speed-ups, which compare within a round, or measure "
                "again when it is quiet."
            )
    return ""


def comparison_html(comparison: Comparison) -> str:
    rounds = max(map(len, comparison.times.values()))
    note = f"{findings(comparison)} {rounds} rounds; {summarise_machine(comparison.machine)}."
    note += _caveat(comparison)
    return html_table(_cells(comparison), comparison.title, note)


def _cells(comparison: Comparison) -> list[dict[str, str]]:
    return [
        {
            "candidate": row["candidate"],
            "time per call": format_seconds(row["seconds"]) if row["seconds"] else "",
            "speed-up": format_ratio(row["speedup"]) if row["speedup"] else "",
            "95% interval": f"{format_ratio(row['low'])} to {format_ratio(row['high'])}"
            if row["high"] and row["candidate"] != comparison.baseline
            else "",
            "verdict": row["verdict"],
        }
        for row in comparison.rows()
    ]


def compare(
    candidates: Candidates,
    baseline: Baseline = None,
    check: bool | Check = True,
    *,
    seconds: float = 1.0,
    rounds: int | None = None,
    threads: int | None = None,
    title: str = "",
    progress: Callable[[str], Any] = lambda news: None,
) -> Comparison:
    """Check that the candidates give the same result, then time them in interleaved rounds.

    Args:
        candidates: Calls without arguments, or `Candidate`s, by name.
        baseline: The name to measure against, or several, of which the fastest is used. The
            default is the names that start with "torchrl", or else the first.
        check: True compares tensors, TensorDicts, arrays and containers of them. A function
            `check(expected, actual)` gets copies of those, and may raise `AssertionError` or return
            False. Each candidate's first call is checked, and all start from one random state.
        seconds: About how long to spend on timing. Slow calls take longer: seven rounds at least.
        rounds: A fixed number of rounds. Fewer than six give no interval.
        threads: The number of torch threads for this comparison alone.
        title: A caption for the table.
        progress: Is told what comes next, and how long is left, between the timed calls.

    Raises:
        Disagreement: Before any timing, if two results differ. A candidate that raises is
            reported in the result instead, unless all do.
    """
    named = as_candidates(candidates)
    baselines = _baselines(baseline, list(named))
    _validate(check, seconds, rounds, threads)
    with using_threads(threads), rewinding_randomness():
        progress("Checking the results…")
        results, errors = _first_results(named, check)
        agreed = _check_results(results, baselines, check)
        working = {name: named[name] for name in named if name not in errors}
        times, late_errors = (
            time_interleaved(working, seconds, rounds, progress) if working else ({}, {})
        )
        machine = describe_machine()
    errors |= late_errors
    if not times:
        name, error = next(iter(errors.items()))
        message = f"Every candidate raised; {name!r} raised {describe_error(error)}"
        raise RuntimeError(message) from error
    timed = [name for name in baselines if name in times]
    fallback = next(iter(times)) if baseline is None else baselines[0]
    fastest = min(timed, key=lambda name: median(times[name]), default=fallback)
    return Comparison(title, list(named), fastest, times, errors, agreed, machine)


def _baselines(baseline: Baseline, names: list[str]) -> list[str]:
    if baseline is None:
        return [name for name in names if name.lower().startswith("torchrl")] or names[:1]
    chosen = list(baseline) if isinstance(baseline, list | tuple) else [baseline]
    if not chosen or any(name not in names for name in chosen):
        raise ValueError(f"The baseline {baseline!r} is not among the candidates {names}.")
    return [str(name) for name in chosen]


def _validate(check: Any, seconds: Any, rounds: Any, threads: Any) -> None:
    if not isinstance(check, bool) and not callable(check):
        raise TypeError(f"check must be True, False or check(expected, actual); got {check!r}.")
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise ValueError(f"seconds must be a positive number; got {seconds!r}.")
    for name, value in {"rounds": rounds, "threads": threads}.items():
        if value is not None and (not isinstance(value, int) or value < 1):
            raise ValueError(f"{name} must be a positive integer or None; got {value!r}.")


def _first_results(
    candidates: dict[str, Candidate], check: bool | Check
) -> tuple[dict[str, Any], dict[str, Exception]]:
    results, errors = {}, {}
    for name, candidate in candidates.items():
        try:
            with rewinding_randomness():
                result = candidate.prepare()()
                if check and candidate.check:
                    result = candidate.result(result) if candidate.result else result
                    results[name] = snapshot(result)
        except Exception as error:
            errors[name] = error
    return results, errors


def _check_results(results: dict[str, Any], baselines: list[str], check: bool | Check) -> list[str]:
    """Return the names whose results were compared."""
    nothing_returned = check is True and all(result is None for result in results.values())
    if len(results) < 2 or nothing_returned:
        return []
    reference = next(name for name in [*baselines, *results] if name in results)
    for name, result in results.items():
        if name == reference:
            continue
        try:
            require_agreement(results[reference], result, check if callable(check) else None)
        except Disagreement as error:
            raise Disagreement(
                f"{name!r} disagrees with {reference!r}: {str(error).rstrip('.')}. Mend it, or "
                "pass check=f(expected, actual) to say what must agree."
            ) from None
    return list(results)
