"""`sweep`: one comparison for each point of a grid of settings."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from inspect import signature
from itertools import product
from typing import Any

from rlnb.lab._agreement import Check, Disagreement
from rlnb.lab._comparison import Baseline, Comparison, compare, findings
from rlnb.lab._display import Shown, html_table, with_progress
from rlnb.lab._plots import plot_sweep
from rlnb.lab._style import picture
from rlnb.lab._timing import Candidates

MakeCandidates = Callable[..., Candidates]


@dataclass(frozen=True, repr=False)
class Sweep:
    """What `sweep` measured: `comparisons[i]` was made with `settings[i]`."""

    title: str
    settings: list[dict[str, Any]]
    comparisons: list[Comparison]

    def rows(self) -> list[dict[str, Any]]:
        """The rows of every comparison, each with its setting."""
        pairs = zip(self.settings, self.comparisons, strict=True)
        return [setting | row for setting, comparison in pairs for row in comparison.rows()]

    def plot(self) -> Any:
        """A matplotlib figure on log axes. The bands are 95% intervals."""
        return plot_sweep(self)

    def __repr__(self) -> str:
        found = " ".join(dict.fromkeys(map(findings, self.comparisons)))
        return f"Sweep over {', '.join(self.settings[0])}. {found}"

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(picture(self.plot(), repr(self)))
        failures = [
            setting | {"candidate": name, "error": comparison.verdict(name)}
            for setting, comparison in zip(self.settings, self.comparisons, strict=True)
            for name in comparison.errors
        ]
        if failures:
            display(Shown("Gaps in the curves", html=html_table(failures, "Gaps in the curves")))


def sweep(
    make_candidates: MakeCandidates,
    /,
    *,
    baseline: Baseline = None,
    check: bool | Check = True,
    seconds: float = 0.4,
    rounds: int | None = None,
    threads: int | None = None,
    title: str = "",
    **parameters: Iterable[Any],
) -> Sweep:
    """Run `compare(make_candidates(**setting))` for every combination of the parameters.

    The named options are those of `compare`; `seconds` is spent on each setting.
    """
    grid = as_grid(make_candidates, parameters)
    settings = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
    comparisons = []
    for setting in with_progress(settings):
        candidates = make_candidates(**setting)
        try:
            comparisons.append(
                compare(
                    candidates,
                    baseline,
                    check,
                    seconds=seconds,
                    rounds=rounds,
                    threads=threads,
                    title=describe_setting(setting),
                )
            )
        except Disagreement as error:
            raise Disagreement(f"At {describe_setting(setting)}, {error}") from None
        del candidates  # or two workloads would be in memory while the next is built
    return Sweep(title, settings, comparisons)


def describe_setting(setting: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in setting.items())


def as_grid(make_candidates: MakeCandidates, parameters: Mapping[str, Any]) -> dict[str, list[Any]]:
    if not callable(make_candidates):
        raise TypeError(
            "Expected a function that takes a setting and returns a dict of calls; got "
            f"{type(make_candidates).__name__}. To time one dict of calls, use `compare`."
        )
    if not parameters:
        raise ValueError("Name a parameter and its values, such as width=[64, 256, 1024].")
    grid = {}
    for name, values in parameters.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"Give {name} a list of values, such as {name}=[{values!r}].")
        # An array or tensor yields scalars of its own type; workloads expect Python's.
        grid[name] = values.tolist() if hasattr(values, "tolist") else list(values)
        if not grid[name]:
            raise ValueError(f"{name} has no values. Give it at least one.")
    accepted = signature(make_candidates)
    try:
        accepted.bind(**grid)
    except TypeError as error:
        raise TypeError(f"The parameters {list(grid)} do not fit {accepted}: {error}.") from None
    return grid
