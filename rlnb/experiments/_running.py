"""Making runs, in whichever process this is."""

import inspect
import json
import platform
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from rlnb.experiments._planning import copied
from rlnb.experiments._run import BadRow, Row, as_row
from rlnb.experiments._stacks import FEWEST, kind_of, stacks_of
from rlnb.lab._machine import using_threads
from rlnb.seeding import seeded
from rlnb.stacking import Agents, MembersDiffer
from rlnb.stacking.members import blamed_for

_PACKAGES = ("rlnb", "torch", "torchrl", "tensordict", "numpy", "gymnasium", "stable_baselines3")
_SECONDS_BETWEEN_REPORTS = 0.5


@dataclass(frozen=True)
class Numerics:
    """The process-wide settings of torch that change results. Each run starts with the caller's."""

    threads: int
    dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    precision: str = field(default_factory=torch.get_float32_matmul_precision)
    deterministic: bool = field(default_factory=torch.are_deterministic_algorithms_enabled)

    @contextmanager
    def applied(self) -> Iterator[None]:
        outer = Numerics(self.threads)
        self.set()
        try:
            with using_threads(self.threads), torch.enable_grad():
                yield
        finally:
            outer.set()

    def set(self) -> None:
        torch.set_default_dtype(self.dtype)
        if torch.get_float32_matmul_precision() != self.precision:
            torch.set_float32_matmul_precision(self.precision)
        if torch.are_deterministic_algorithms_enabled() != self.deterministic:
            torch.use_deterministic_algorithms(self.deterministic)  # imports Inductor: seconds


@dataclass(frozen=True)
class Work:
    """The user's side of a job: what to call, and the arguments of each run, with its seed."""

    function: Callable[..., Any]
    build: Callable[..., Any] | None
    members: list[dict[str, Any]]


@dataclass
class Outcome:
    """What comes back from one run. It holds none of the user's objects."""

    rows: list[Row] = field(default_factory=list)
    traceback: str | None = None
    bad_row: str | None = None
    seconds: float | None = None
    why_singly: str = ""
    versions: dict[str, str] = field(default_factory=dict)


Report = Callable[[int, list[Row]], None]  # called with a member's index and its new rows


def run_job(work: Work, numerics: Numerics, report: Report) -> list[Outcome]:
    """An outcome for each member of the job."""
    outcomes: dict[int, Outcome] = {}
    singly: dict[int, str] = {}  # each with the reason, if there is one to give
    waiting = [list(range(len(work.members)))]  # groups of runs to try together
    while work.build and waiting:
        settings = {n: copied(work.members[n]) for n in waiting.pop()}
        with numerics.applied():
            for members in stacks_of(work.build, settings, singly):
                numbers = list(members)
                try:
                    agents = Agents(list(members.values()))
                    outcomes |= _run_stacked(work, numbers, agents, numerics, report)
                except (Exception, SystemExit) as error:
                    waiting += _regrouped(work, numbers, error, singly)
    for number in range(len(work.members)):
        if number not in outcomes:
            outcome = outcomes[number] = _run_alone(work, number, numerics, report)
            outcome.why_singly = "" if outcome.traceback else singly.get(number, "")
    return [outcomes[number] for number in sorted(outcomes)]


def _regrouped(
    work: Work, numbers: list[int], error: BaseException, singly: dict[int, str]
) -> list[list[int]]:
    """The groups that are worth another try, after a stack has raised. The rest go to `singly`."""
    if failed := [numbers[member] for member in blamed_for(error)]:  # it costs only those members
        singly |= dict.fromkeys(failed, "")
        return [[number for number in numbers if number not in failed]]
    cause = f"in a stack, the loop raised {type(error).__name__}: {error}"
    singly |= dict.fromkeys(numbers, cause)
    by_kind: dict[str, list[int]] = {}
    for number in numbers:
        by_kind.setdefault(kind_of(work.members[number]), []).append(number)
    # The loop may have branched on a setting. Then the seeds of one setting still go together.
    is_worth_it = isinstance(error, MembersDiffer) and len(by_kind) > 1
    return [group for group in by_kind.values() if is_worth_it and len(group) >= FEWEST]


def _run_stacked(
    work: Work, numbers: list[int], agents: Agents, numerics: Numerics, report: Report
) -> dict[int, Outcome]:
    found = versions() | {"threads": str(numerics.threads)}
    outcomes = {number: Outcome(versions=found) for number in numbers}
    started = due = perf_counter()
    reported = 0
    for given in _rows_of(agents.run(work.function)):
        columns = {
            k: v.unbind() if torch.is_tensor(v) else [v] * len(agents) for k, v in given.items()
        }
        for member, number in enumerate(numbers):
            row = {key: column[member] for key, column in columns.items()}
            outcomes[number].rows.append(as_row(row, work.members[number]))
        if perf_counter() >= due:
            for number, outcome in outcomes.items():
                report(number, outcome.rows[reported:])
            reported, due = len(outcome.rows), perf_counter() + _SECONDS_BETWEEN_REPORTS
    if not any(outcomes[numbers[0]].rows):
        raise BadRow("The function gave no numbers.")
    for outcome in outcomes.values():
        outcome.seconds = (perf_counter() - started) / len(agents)
    return outcomes


def _run_alone(work: Work, index: int, numerics: Numerics, report: Report) -> Outcome:
    outcome = Outcome(versions=versions() | {"threads": str(numerics.threads)})
    rows, arguments = outcome.rows, copied(work.members[index])
    started = due = perf_counter()
    reported = 0
    try:
        with numerics.applied(), seeded(arguments["seed"]):
            for given in _rows_of(_call(work, arguments)):
                rows.append(as_row(given, arguments))
                if perf_counter() >= due:
                    report(index, rows[reported:])
                    reported, due = len(rows), perf_counter() + _SECONDS_BETWEEN_REPORTS
        if not any(rows):
            raise BadRow('The function gave no numbers. Yield or return a dict: {"return": ...}.')
    except (Exception, SystemExit) as error:
        outcome.traceback = _traceback_of(error)
        outcome.bad_row = str(error) if isinstance(error, BadRow) else None
    outcome.seconds = perf_counter() - started
    return outcome


def _call(work: Work, arguments: dict[str, Any]) -> Any:
    if work.build is None:
        return work.function(**arguments)
    parts = work.build(**arguments)
    return work.function(*parts) if isinstance(parts, tuple | list) else work.function(parts)


def _rows_of(result: Any) -> Iterable[Any]:
    if inspect.isgenerator(result):
        result = yield from result  # A generator may return a last row.
    if isinstance(result, list | Iterator) and not isinstance(result, Mapping):
        yield from result
    elif result is not None:
        yield result


def _traceback_of(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename == __file__:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


@cache
def versions() -> dict[str, str]:
    found = {
        "python": platform.python_version(),
        "platform": f"{sys.platform} {platform.machine()}",
    }
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


@dataclass(frozen=True)
class LiveFiles:
    """A `Report` that appends rows to files, from which the notebook draws runs under way."""

    paths: list[Path] | None

    def __call__(self, index: int, rows: list[Row]) -> None:
        if self.paths:
            # Another machine has no such folder. Its rows show when the run ends.
            with suppress(OSError), self.paths[index].open("a") as file:
                file.write(json.dumps(rows) + "\n")
