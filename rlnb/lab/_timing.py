"""Timing candidates in interleaved rounds."""

import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from rlnb.lab._machine import synchronise

_MOST_ROUNDS = 31
_FEWEST_ROUNDS = 7


@dataclass(frozen=True)
class Candidate:
    """A contender that needs more than a plain call.

    Args:
        run: The call to time. It receives what `setup` returned, if there is a `setup`.
        setup: Runs before every call, off the clock.
        result: Turns what `run` returned into what is checked, for a call that changes state.
        check: False for a contender that is not meant to agree, such as a floor.
        units: How many times a call does the others' work, as a stack of agents does. Its times
            are divided by that.
    """

    run: Callable[..., Any]
    setup: Callable[[], Any] | None = None
    result: Callable[[Any], Any] | None = None
    check: bool = True
    units: int = 1

    def prepare(self) -> Callable[[], Any]:
        """Run the set-up, and return the call that is left to make."""
        if self.setup is None:
            return self.run
        state = self.setup()
        return lambda: self.run(state)


Candidates = Mapping[str, Callable[[], Any] | Candidate]


def as_candidates(candidates: Candidates) -> dict[str, Candidate]:
    example = "such as {'torchrl': lambda: f(x), 'rlnb': lambda: g(x)}"
    if not isinstance(candidates, Mapping):
        raise TypeError(f"Expected a dict of calls, {example}; got {type(candidates).__name__}.")
    if not candidates:
        raise ValueError(f"There is nothing to compare. Pass a dict of calls, {example}.")
    named = {}
    for name, entry in candidates.items():
        if not isinstance(name, str):
            raise TypeError(f"Name each candidate with a string; got {name!r}.")
        named[name] = entry if isinstance(entry, Candidate) else Candidate(entry)
        if not callable(named[name].run):
            raise TypeError(
                f"Candidate {name!r} is a {type(named[name].run).__name__}, which cannot be "
                "called. Pass `lambda: f(x)`, not `f(x)`."
            )
    return named


def time_block(candidate: Candidate, calls: int) -> float:
    """Seconds per call, over a block of calls."""
    if candidate.setup is None:
        return _time_calls(candidate.run, calls) / calls
    return sum(_time_calls(candidate.prepare(), 1) for _ in range(calls)) / calls


def _time_calls(run: Callable[[], Any], calls: int) -> float:
    synchronise()
    started = perf_counter()
    for _ in range(calls):
        run()
    synchronise()
    return perf_counter() - started


def _warm_up(candidate: Candidate, seconds: float) -> float:
    """Call in doubling blocks until they last `seconds`. Return a call's cost, with its set-up."""

    def lasting(calls: int) -> float:
        started = perf_counter()
        time_block(candidate, calls)
        return perf_counter() - started

    # An interruption here would give this candidate shorter blocks than its rivals in every round,
    # a bias that no interval reveals. So a long block is timed twice, and the best reading counts.
    calls, best = 1, math.inf
    while True:
        elapsed = lasting(calls)
        if elapsed >= seconds:
            elapsed = min(elapsed, lasting(calls))
        best = min(best, elapsed / calls)
        if elapsed >= seconds:
            return max(best, seconds / calls)  # `best` may miss work that only some calls do
        calls *= 2


def time_interleaved(
    candidates: dict[str, Candidate],
    seconds: float,
    rounds: int | None,
    progress: Callable[[str], Any],
) -> tuple[dict[str, list[float]], dict[str, Exception]]:
    """Return each candidate's seconds per call in each round, and the errors of those that raised.

    A round times one block of every candidate, in a shuffled order, so that a slow spell of the
    machine falls on all of them alike.
    """
    errors: dict[str, Exception] = {}
    block_seconds = seconds / len(candidates) / (rounds or _MOST_ROUNDS)
    cost = {}
    for name, candidate in candidates.items():
        progress(f"Warming up {name}…")
        try:
            cost[name] = _warm_up(candidate, block_seconds)
        except Exception as error:
            errors[name] = error
    calls = {name: max(1, round(block_seconds / cost[name])) for name in cost}
    round_seconds = sum(calls[name] * cost[name] for name in cost) or seconds
    if rounds is None:
        rounds = min(_MOST_ROUNDS, max(_FEWEST_ROUNDS, round(seconds / round_seconds)))

    times: dict[str, list[float]] = {name: [] for name in cost}
    shuffler = random.Random(0)
    for done in range(rounds):
        left = math.ceil((rounds - done) * round_seconds)
        progress(f"Round {done + 1} of {rounds}: about {left} s left")
        for name in shuffler.sample(list(times), len(times)):
            try:
                seconds_a_call = time_block(candidates[name], calls[name])
                times[name].append(seconds_a_call / candidates[name].units)
            except Exception as error:
                errors[name] = error
                del times[name]
    return times, errors
