"""From seeds and a grid to a list of runs, with every check that needs no run."""

import inspect
import math
import operator
import random
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import product
from numbers import Integral
from typing import Any

import numpy as np
import torch

from rlnb.experiments._fingerprint import Fingerprint, digest
from rlnb.experiments._run import Run


@dataclass(frozen=True)
class Planned:
    run: Run  # as it will be stored, without its rows
    settings: dict[str, Any]  # as the function gets them


@dataclass(frozen=True)
class _Value:
    given: Any
    shown: Any
    identity: str
    code: dict[str, str]


def plan(seeds: Any, grid: Any, code: dict[str, str]) -> list[Planned]:
    """A run for each combination of settings and each seed, the seeds changing fastest."""
    seeds, choices = _as_seeds(seeds), _as_choices(grid)
    planned = []
    for combination in product(*choices.values()):
        values = dict(zip(choices, combination, strict=True))
        key = digest(repr(sorted((name, value.identity) for name, value in values.items())))
        shown = {name: value.shown for name, value in values.items()}
        given = {name: value.given for name, value in values.items()}
        parts = code | {name: part for value in combination for name, part in value.code.items()}
        planned += [Planned(Run(shown, seed, key, code=parts), given) for seed in seeds]
    return planned


def check_takes(function: Callable[..., Any], settings: Iterable[str]) -> None:
    names = ["seed", *settings]
    signature = inspect.signature(function)
    try:
        signature.bind_partial(**dict.fromkeys(names))  # A misspelling is the likelier cause.
        signature.bind(**dict.fromkeys(names))
    except TypeError as error:
        raise TypeError(
            f"{_name_of(function)}{signature} cannot be called with {', '.join(names)}: {error}. "
            "It must take `seed` and each name in the grid, and have defaults for the rest."
        ) from None


def as_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if int(value) < 1:
        raise ValueError(f"{name} must be at least 1, not {value}.")
    return int(value)


def _as_seeds(seeds: Any) -> list[int]:
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):
        return list(range(as_count("seeds", seeds)))
    try:
        seeds = [operator.index(seed) for seed in seeds]
    except TypeError as error:
        raise TypeError(f"seeds must be a count or a list of whole numbers: {error}.") from None
    if not seeds or len(set(seeds)) < len(seeds) or not 0 <= min(seeds) <= max(seeds) < 2**32:
        raise ValueError(f"seeds must be distinct numbers from 0 to 2**32 - 1, not {seeds}.")
    return seeds


def _as_choices(grid: Any) -> dict[str, list[_Value]]:
    example = 'such as {"lr": [1e-4, 1e-3]}'
    if grid is None:
        return {}
    if not isinstance(grid, Mapping) or not all(isinstance(name, str) for name in grid):
        raise TypeError(f"grid must be a dict from names to lists, {example}.")
    if not grid:
        raise ValueError(f"grid is empty. Give one {example}, or leave it out.")
    if "seed" in grid:
        raise ValueError("grid may not hold 'seed'. Pass seeds=[...].")
    return {name: _as_values(name, values) for name, values in grid.items()}


def _as_values(name: str, given: Any) -> list[_Value]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        raise TypeError(f"grid[{name!r}] must be a list. For one value, write [{given!r}].")
    values = [_as_value(name, value) for value in given]
    if not values:
        raise ValueError(f"grid[{name!r}] is empty. Give it at least one value.")
    if len({value.identity for value in values}) < len(values):
        raise ValueError(f"grid[{name!r}] has a value twice: {[x.shown for x in values]}.")
    shown = [repr(value.shown) for value in values]
    return [
        value
        if shown.count(repr(value.shown)) == 1
        else _Value(value.given, f"{value.shown} #{value.identity[:4]}", value.identity, value.code)
        for value in values
    ]


def _as_value(name: str, given: Any) -> _Value:
    value = given.item() if isinstance(given, np.generic) else given
    if type(value) in (type(None), bool, int, float, str):
        shown = repr(value) if type(value) is float and not math.isfinite(value) else value
        return _Value(given, shown, digest(repr(value)), {})
    found = Fingerprint(value=value)
    # A value is known by its name where it has one, so that an edit shows as an edit.
    is_nameless = "<lambda>" in found.text or "<locals>" in found.text
    home = value.__module__ if isinstance(value, type) or inspect.isfunction(value) else None
    identity = digest(repr((found.text, home, found.parts if is_nameless else None)))
    code = {f"{part} (in {name} #{identity[:8]})": text for part, text in found.parts.items()}
    return _Value(given, _name_of(value), identity, code)


def _name_of(value: Any) -> str:
    if isinstance(value, partial):
        given = [*map(_name_of, value.args)]
        given += [f"{name}={_name_of(each)}" for name, each in value.keywords.items()]
        return f"{_name_of(value.func)}({', '.join(given)})"
    if isinstance(value, type) or inspect.isroutine(value):
        return value.__name__
    text = repr(value)
    return type(value).__name__ if " at 0x" in text or "\n" in text or len(text) > 200 else text


def global_generators() -> list[Any]:
    """`from random import choice` holds one of these. A copy of it would escape the run's seed."""
    return [random.seed.__self__, np.random.rand.__self__, torch.default_generator]  # type: ignore[attr-defined]


def copied(settings: dict[str, Any]) -> dict[str, Any]:
    """So that a run which changes a list or a network leaves it as it was for the others."""
    return {name: _copy(value) for name, value in settings.items()}


def _copy(setting: Any) -> Any:
    shared = {id(generator): generator for generator in global_generators()}
    try:
        return setting if type(setting) is object else deepcopy(setting, shared)
    except Exception:  # such as a module
        return setting
