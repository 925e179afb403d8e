"""Exercises that check a reader's function against a solution, on many inputs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from html import escape
from pprint import pformat
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict

from rlnb.lab._agreement import Check, Disagreement, require_agreement
from rlnb.lab._display import describe_error, source_text
from rlnb.lab._machine import rewinding_randomness

_LONGEST_VALUE = 900


@dataclass(frozen=True, repr=False)
class Verdict:
    passed: bool
    summary: str
    details: str
    solution: str

    def __repr__(self) -> str:
        return self.summary

    def _repr_html_(self) -> str:
        mark = "✔" if self.passed else "✘" if self.details else "✎"
        details = f"<pre>{escape(self.details)}</pre>" if self.details else ""
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{mark} {escape(self.summary)}</b>'
            f'{details}<details><summary style="cursor:pointer">Show a solution</summary>'
            f"<pre>{escape(self.solution)}</pre></details></div>"
        )


@dataclass(frozen=True)
class Exercise:
    """A task with a known solution.

    Args:
        solution: A right answer. Its source is shown, folded, under each verdict.
        cases: Yields tuples of arguments, small ones first. It is called anew for each function,
            under a fixed seed, so that a function may change its arguments.
        agree: `agree(expected, actual)` raises or returns False if the answer is wrong.
        run: `run(function, *arguments)` returns what to compare, if not the function's result.
    """

    solution: Callable[..., Any]
    cases: Callable[[], Iterable[tuple[Any, ...]]]
    agree: Check | None = None
    run: Callable[..., Any] | None = None

    def check(self, function: Callable[..., Any]) -> Verdict:
        """Try `function` on every case. Nothing that it raises stops the notebook."""
        if not callable(function):
            raise TypeError("Pass the function itself, as in `check(f)`, not its result.")
        with rewinding_randomness():
            passed, summary, details = self._judge(function)
        return Verdict(passed, summary, details, source_text(self.solution))

    def _judge(self, function: Callable[..., Any]) -> tuple[bool, str, str]:
        pairs = list(zip(self._fresh_cases(), self._fresh_cases(), strict=True))
        for index, (arguments, same_arguments) in enumerate(pairs):
            expected = self._call(self.solution, arguments, index)
            shown = {}
            try:
                actual = self._call(function, same_arguments, index)
                shown = {"Expected": expected, "Got": actual}
                require_agreement(expected, actual, self.agree)
            except NotImplementedError:
                return False, "Not solved yet.", ""
            except Exception as error:
                reason = str(error) if isinstance(error, Disagreement) else describe_error(error)
                untouched = self._fresh_cases()[index]
                shown = {f"Argument {i}": a for i, a in enumerate(untouched, 1)} | shown
                lines = [reason, *(f"{name}: {_describe(value)}" for name, value in shown.items())]
                return False, f"Wrong on case {index + 1} of {len(pairs)}.", "\n\n".join(lines)
        return True, f"Right on all {len(pairs)} cases.", ""

    def _fresh_cases(self) -> list[tuple[Any, ...]]:
        torch.manual_seed(0)
        return list(self.cases())

    def _call(self, function: Callable[..., Any], arguments: tuple[Any, ...], seed: int) -> Any:
        torch.manual_seed(seed)
        return self.run(function, *arguments) if self.run else function(*arguments)


def _describe(value: Any) -> str:
    text = pformat(_plain(value), width=90, sort_dicts=False)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]} …"


def _plain(value: Any) -> Any:
    """A TensorDict prints its shapes, but a failing case needs its values."""
    if isinstance(value, LazyStackedTensorDict):
        return [_plain(member) for member in value.tensordicts]
    if isinstance(value, TensorDict):
        return {key: _plain(entry) for key, entry in value.items()}
    return value
