"""Trying an answer on the cases: for its results, on a second call, then for the rules.

The worked cases come first, and the generated ones follow them in the numbering.
"""

import dis
import linecache
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from inspect import Parameter, signature
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rlnb.lab._agreement import Disagreement, require_agreement, snapshot
from rlnb.lab._display import describe_error
from rlnb.lab.exercises._arguments import (
    condition,
    describe,
    gradients_of,
    not_contiguous,
    overwrite,
    sharing,
    tensors_in,
    trainable,
    without_rounding,
)
from rlnb.lab.exercises._inputs import Draw, in_any_precision, shrink
from rlnb.lab.exercises._rules import Rule
from rlnb.lab.exercises._work import Work, counting_operations, counting_python, namespace_of

if TYPE_CHECKING:
    from rlnb.lab.exercises._exercise import Exercise

Answer = Callable[..., Any]
Case = dict[str, Any]

_STALE = (
    "The first call is right, but not a second one, after the floats below were doubled and the "
    "flags reversed in place. Does it keep something from the first?"
)
_REUSED = "A second call overwrote the result of the first. Each result needs memory of its own."


class Unsolved(Exception):
    """The answer is still the `raise NotImplementedError` that the lesson came with."""


@dataclass(frozen=True)
class Failure:
    """Two failures are equal if they are of one kind, on one case, with one result."""

    index: int
    kind: str
    reason: str = field(compare=False)
    shown: tuple[str, ...] = ()
    rule: Rule | None = None  # the one that was broken, by an answer with the right results
    choices: list[int] | None = field(default=None, compare=False)  # of a shrunk input


class Judge:
    def __init__(self, exercise: "Exercise") -> None:
        self.exercise = exercise
        self._names = _parameter_names(exercise)
        self.worked = len(self._fresh_cases())
        self.count = self.worked + (exercise.trials if exercise.inputs else 0)

    def first_failure(self, answer: Answer) -> Failure | None:
        failure = next(filter(None, self._wrong_results(answer)), None)
        failure = failure or next(self._wrong_second_calls(answer), None)
        if failure is None and self.exercise.rules:
            return next(self._broken_rules(answer), None)
        return failure

    def failure_on(self, answer: Answer, index: int) -> Failure | None:
        """How the answer fares on one case, apart from the rules."""
        if index < self.worked:
            return self._try(answer, index, self._fresh_cases()[index], self._fresh_cases()[index])
        return self._try(answer, index, self._generate(index)[0], self._generate(index)[0])

    def results(self, answer: Answer) -> list[Failure | None]:
        """How the answer fares on each case, apart from the rules."""
        try:
            return list(self._wrong_results(answer))
        except Unsolved:
            return []

    def shrunk(self, answer: Answer, failure: Failure) -> Failure:
        """A failure on a smaller input, if the input was generated."""
        if failure.index < self.worked:
            return failure
        smallest = failure

        def still_fails(choices: list[int]) -> list[int] | None:
            nonlocal smallest
            (reference, used), (case, _) = (
                self._generate(failure.index, choices) for _ in range(2)
            )
            found = self._try(answer, failure.index, reference, case)
            if found is None:
                return None
            smallest = replace(found, choices=used)
            return used

        shrink(self._generate(failure.index)[1], still_fails)
        return smallest

    def explain(self, failure: Failure) -> str:
        if failure.index < self.worked:
            case = self._fresh_cases()[failure.index]
        else:
            case, _ = self._generate(failure.index, failure.choices)
        lines = [f"{name}: {describe(value)}" for name, value in case.items()]
        if shared := sharing(case):
            lines.append(f"These share memory: {shared}")
        if scattered := not_contiguous(case):
            lines.append(f"Not contiguous: {scattered}")
        return "\n\n".join([failure.reason, *lines, *failure.shown])

    def _wrong_results(self, answer: Answer) -> Iterator[Failure | None]:
        for index, cases in enumerate(zip(self._fresh_cases(), self._fresh_cases(), strict=True)):
            yield self._try(answer, index, *cases)
        for index in range(self.worked, self.count):
            yield self.failure_on(answer, index)

    def _try(self, answer: Answer, index: int, reference: Case, case: Case) -> Failure | None:
        exercise = self.exercise
        before = {name: snapshot(condition(case[name])) for name in exercise.unchanged}
        reference_inputs, inputs = trainable(reference), trainable(case)
        expected = self._call(exercise.solution, reference, index)

        def comparisons() -> Iterator[tuple[str, Any, Any, Any]]:
            actual = self._call(answer, case, index)
            yield "the result", expected, actual, exercise.agree
            for name, value in before.items():
                yield f"{name}, which must stay as it was,", value, condition(case[name]), None
            if exercise.gradients:
                right = gradients_of(expected, reference_inputs)
                for path, gradient in gradients_of(actual, inputs).items():
                    yield f"the gradient by {path}", right[path], gradient, None

        try:
            for what, wanted, got, agree in comparisons():
                try:
                    require_agreement(wanted, without_rounding(wanted, got, what), agree, what)
                except Disagreement as error:
                    shown = f"Expected: {describe(wanted)}", f"Got: {describe(got)}"
                    return Failure(index, what, _sentence(str(error)), shown)
        except Exception as error:
            return _failure_from(error, answer, index)
        return None

    def _wrong_second_calls(self, answer: Answer) -> Iterator[Failure]:
        """A cache goes stale when an argument is edited, and a reused buffer spoils a result."""
        results: list[Tensor] = []

        def keeping(*args: Any, **kwargs: Any) -> Any:
            result = answer(*args, **kwargs)
            results.extend(tensor for _, tensor in tensors_in(result, ""))
            return result

        for index, cases in enumerate(zip(*(self._fresh_cases() for _ in range(4)), strict=True)):
            results.clear()
            try:
                case = self._after_a_call(keeping, index, *cases[:2])
            except Exception as error:
                yield _failure_from(error, answer, index)
                return
            if not results and not self.exercise.unchanged:
                continue
            reference = self._after_a_call(self.exercise.solution, index, *cases[2:])
            before = snapshot(results)
            if failure := self._try(answer, index, reference, case):
                yield replace(failure, reason=f"{_STALE} {failure.reason}")
            try:
                require_agreement(before, results)
            except Disagreement:
                yield Failure(index, _REUSED, _REUSED)

    def _after_a_call(self, function: Answer, index: int, case: Case, fresh: Case) -> Case:
        """The next call's arguments: the `unchanged` ones with new values, and the rest fresh."""
        self._call(function, case, index)
        same = {name: case[name] for name in self.exercise.unchanged}
        overwrite(same)
        return fresh | same

    def _broken_rules(self, answer: Answer) -> Iterator[Failure]:
        # Counting operations runs Python of its own, so the two counts need a run each.
        for index, cases in enumerate(zip(self._fresh_cases(), self._fresh_cases(), strict=True)):
            works: list[Work] = []
            try:
                for case, counting in zip(
                    cases, (counting_operations, counting_python), strict=True
                ):
                    self._call(self._watched(answer, case, works, counting), case, index)
            except Exception as error:
                yield _failure_from(error, answer, index)
            for work in works:
                for rule in self.exercise.rules:
                    if complaint := rule(work):
                        reason = f"The result is right, but a rule is broken. {complaint}"
                        yield Failure(index, complaint, reason, rule=rule)

    def _watched(self, answer: Answer, case: Case, works: list[Work], counting: Any) -> Answer:
        """`answer`, with its nth call counted into `works[n]`."""
        slots = iter(list(works))

        def watch(function: Answer) -> Answer:
            def watched(*args: Any, **kwargs: Any) -> Any:
                if (work := next(slots, None)) is None:
                    works.append(work := Work(case))
                with counting(work, answer):
                    return function(*args, **kwargs)

            return watched

        if self.exercise.prepares:
            return lambda *args, **kwargs: watch(answer(*args, **kwargs))
        return watch(answer)

    def _fresh_cases(self) -> list[Case]:
        torch.manual_seed(0)
        return [self._named(case) for case in self.exercise.cases()]

    def _generate(self, seed: int, choices: list[int] | None = None) -> tuple[Case, list[int]]:
        assert self.exercise.inputs
        torch.default_generator.manual_seed(seed)
        draw = Draw(seed, choices)
        return self._named(in_any_precision(self.exercise.inputs, draw)), draw.choices

    def _named(self, case: tuple[Any, ...]) -> Case:
        names = self._names
        return {names[i] if i < len(names) else f"argument {i + 1}": a for i, a in enumerate(case)}

    def _call(self, function: Answer, case: Case, seed: int) -> Any:
        torch.default_generator.manual_seed(seed)
        run = self.exercise.run
        return run(function, *case.values()) if run else function(*case.values())


def _parameter_names(exercise: "Exercise") -> list[str]:
    """A case holds the arguments of `run`, if that names them all, and else the solution's."""
    parameters = list(signature(exercise.run).parameters.values())[1:] if exercise.run else []
    if not parameters or any(p.kind is Parameter.VAR_POSITIONAL for p in parameters):
        parameters = list(signature(exercise.solution).parameters.values())
    return [p.name for p in parameters if p.kind is not Parameter.VAR_POSITIONAL]


def _failure_from(error: Exception, answer: Answer, index: int) -> Failure:
    if isinstance(error, Disagreement):  # the exercise's own `run` says what is wrong
        return Failure(index, str(error), str(error))
    reason, own, entry = f"It raised {describe_error(error)}", None, error.__traceback__
    while entry is not None:
        if entry.tb_frame.f_globals is namespace_of(answer):
            own = entry
        entry = entry.tb_next
    if own is not None:
        code = own.tb_frame.f_code
        # torch raises this type too, for an operation that a dtype lacks.
        by_raise = dis.opname[code.co_code[own.tb_lasti]] == "RAISE_VARARGS"
        if isinstance(error, NotImplementedError) and by_raise:
            raise Unsolved from None
        if line := linecache.getline(code.co_filename, own.tb_lineno).strip():
            reason = f"`{line}` raised {describe_error(error)}"
    return Failure(index, describe_error(error), reason)


def _sentence(text: str) -> str:
    """With a capital, unless it starts with the name of a parameter."""
    return f"The {text[4:]}" if text.startswith("the ") else text
