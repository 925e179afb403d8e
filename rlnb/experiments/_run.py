"""The record of one run, and the rows that it is made of."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np
from torch import Tensor

Row = dict[str, float]
Columns = dict[str, list[float | None]]  # None where a row lacks the entry; NaN is a value


@dataclass(frozen=True)
class Run:
    """One call of the function. It failed if it has a ``traceback``."""

    settings: dict[str, Any]  # numbers, text, booleans and None; anything else by its name
    seed: int
    key: str = field(repr=False)  # tells settings apart even where their names are the same
    traceback: str | None = None
    seconds: float | None = field(default=None, repr=False)
    versions: dict[str, str] = field(default_factory=dict, repr=False)
    code: dict[str, str] = field(default_factory=dict, repr=False)
    columns: Columns = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        return f"{self.key}-{self.seed}"

    @property
    def length(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def __str__(self) -> str:
        title = label_of({**self.settings, "seed": self.seed})
        return f"{title}\n{self.traceback}" if self.traceback else title

    def series(self, metric: str, x: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """``x``, or a count from 1, and ``metric``, from the rows that have both."""
        values = self.columns.get(metric, [])
        if x is None:
            found = np.array([value for value in values if value is not None], float)
            return np.arange(1.0, len(found) + 1), found
        places = self.columns.get(x, [])
        if len(places) != len(values) or None in places or None in values:
            pairs = [pair for pair in zip(places, values, strict=False) if None not in pair]
            places, values = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        return np.array(places, float), np.array(values, float)


def label_of(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())


class BadRow(TypeError):
    """The function gave something other than a dict of numbers."""


def as_row(given: Any, settings: Mapping[str, Any]) -> Row:
    """A copy of ``given`` in Python's numbers, which keeps no tensor or graph alive."""
    if not isinstance(given, Mapping):
        raise BadRow(
            f"A row must be a dict of numbers, not {type(given).__name__}. "
            'Yield or return one such as {"frames": frames, "return": value}.'
        )
    row = {}
    for name, value in given.items():
        if not isinstance(name, str):
            raise BadRow(f"A row's names must be strings, not {name!r}.")
        if name not in settings:
            row[str(name)] = value if type(value) in (float, int) else _as_number(name, value)
        elif value is not settings[name] and _as_number(name, value) != settings[name]:
            raise BadRow(f"The column {name!r} holds the run's {name}. Rename the row's entry.")
    return row


def _as_number(name: str, value: Any) -> float:
    found = type(value).__name__
    if isinstance(value, Tensor | np.ndarray | np.generic):
        if all(size == 1 for size in value.shape):
            value = value.item()
        else:
            found += f" of shape {tuple(value.shape)}. Take its mean, or give each element a name"
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    raise BadRow(f"A row must be a dict of numbers, but {name!r} is a {found}.")


def as_columns(rows: list[Row]) -> Columns:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}
