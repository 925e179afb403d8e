"""An exercise: a solution, the cases to try, the rules to keep, and the likely mistakes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from rlnb.lab._agreement import Check, Disagreement
from rlnb.lab._comparison import compare
from rlnb.lab._display import describe_error, source_text
from rlnb.lab._timing import Candidates
from rlnb.lab.exercises._inputs import Draw
from rlnb.lab.exercises._judging import Answer, Failure, Judge, Unsolved
from rlnb.lab.exercises._rules import Rule
from rlnb.lab.exercises._verdict import Verdict
from rlnb.seeding import rewinding_randomness


@dataclass(frozen=True, eq=False)
class Exercise:
    """A task with a known solution.

    Args:
        solution: A right answer. Its source is shown, folded, under each verdict.
        cases: Yields tuples of arguments, small ones first. It is called anew for each trial,
            under a fixed seed, so that a function may change its arguments.
        agree: `agree(expected, actual)` raises or returns False if the answer is wrong.
        run: `run(function, *arguments)` returns what to compare, if not the function's result.
            It may raise `Disagreement` to refuse the answer in its own words.
        inputs: `inputs(draw)` builds one more tuple of arguments from a `Draw`. After the cases,
            `trials` such inputs are tried, and the first that fails is shrunk. Some are built
            with float64 as the default dtype.
        gradients: Also compare the result's gradient by every tensor in the arguments that
            requires one, a module's parameters included.
        unchanged: The names of arguments that the answer must leave as they were, which for a
            module includes its modes and which weights are frozen. On each of the `cases`, a second
            call gets the same objects, with their floats doubled and their flags reversed.
        rules: What each call must keep to on the `cases`, such as `at_most(operations=4)`.
        prepares: The answer returns a function, which `run` calls. The rules then apply to the
            calls of that function, and the preparation is free.
        mistakes: Likely wrong answers, each with the hint for a reader whose answer acts like it.
        contenders: `contenders(answer)` returns the candidates of `race`: "yours", one whose name
            starts with "rlnb", and any others.
    """

    solution: Answer
    cases: Callable[[], Iterable[tuple[Any, ...]]]
    agree: Check | None = None
    run: Callable[..., Any] | None = None
    _: KW_ONLY
    inputs: Callable[[Draw], tuple[Any, ...]] | None = None
    trials: int = 60
    gradients: bool = False
    unchanged: Sequence[str] = ()
    rules: Sequence[Rule] = ()
    prepares: bool = False
    mistakes: Mapping[Any, str] = field(default_factory=dict)  # mypy cannot type lambdas as keys
    contenders: Callable[[Answer], Candidates] | None = None

    def check(self, function: Answer) -> Verdict:
        """Try `function` on every case. Nothing that it raises stops the notebook."""
        if not callable(function):
            raise TypeError("Pass the function itself, as in `check(f)`, not its result.")
        solution = source_text(self.solution)
        with rewinding_randomness():
            judge = Judge(self)
            try:
                failure = judge.first_failure(function)
            except Unsolved:
                return Verdict(False, "Not solved yet.", "", solution)
            if failure is None:
                return Verdict(True, f"Right on all {judge.count} cases.", "", solution)
            summary = f"Wrong on case {failure.index + 1} of {judge.count}."
            hint = self._hint(judge, function, failure)
            details = judge.explain(judge.shrunk(function, failure))
            return Verdict(False, summary, details, solution, hint)

    def race(self, function: Answer, seconds: float = 1.0, naive: Answer | None = None) -> Verdict:
        """Check `function`. If it is right, time it against rlnb, and against `naive` if given."""
        if self.contenders is None:
            raise ValueError("This exercise has no race. Use `check`.")
        verdict = self.check(function)
        if not verdict.passed:
            return verdict
        with rewinding_randomness():
            candidates = self.contenders(function)
        if naive:
            with rewinding_randomness():  # so that it gets the same input
                candidates = {"naive": self.contenders(naive)["yours"], **candidates}
        rival = next((name for name in candidates if name.startswith("rlnb")), None)
        try:
            race = compare(candidates, rival, seconds=seconds, title="The race")
        except Disagreement as error:
            details = str(error).partition(" Mend it")[0]
        else:
            if "yours" not in race.errors:
                return replace(verdict, race=race)
            details = describe_error(race.errors["yours"])
        return Verdict(False, "Wrong on the race's larger input.", details, verdict.solution)

    @cached_property
    def _failure_of(self) -> Callable[[Answer], Failure | None]:
        """A known mistake is tried once. A reader's function may change between two checks."""
        return cache(Judge(self).first_failure)

    def _hint(self, judge: Judge, function: Answer, failure: Failure) -> str:
        """The hint of the first mistake that goes wrong just as `function` does."""
        for_this_rule = []
        for mistake, hint in self.mistakes.items():
            if not failure.rule and judge.failure_on(mistake, failure.index) != failure:
                continue  # a mistake that is merely slow would take long to try on every case
            known = self._failure_of(mistake)
            # Two different errors often give one result on a small case, and seldom on all.
            if known == failure and (
                failure.rule or judge.results(mistake) == judge.results(function)
            ):
                return hint
            if known and failure.rule and known.rule is failure.rule:
                for_this_rule.append(hint)
        # No two loops have the same counts. So a rule's only known mistake speaks for all.
        return for_this_rule[0] if len(for_this_rule) == 1 else ""
