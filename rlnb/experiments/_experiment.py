"""`experiment`: plan the runs, take those that are stored, and make the rest."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Literal

from rlnb.experiments._fingerprint import Fingerprint
from rlnb.experiments._folder import CodeChanged, Folder
from rlnb.experiments._planning import Planned, as_count, check_takes, plan
from rlnb.experiments._results import Results
from rlnb.experiments._run import BadRow, Row, Run, as_columns
from rlnb.experiments._running import Numerics, Outcome, Work, run_job, versions
from rlnb.experiments._watching import Watch, watching
from rlnb.seeding import seeded

Group = list[Planned]  # the runs that one job makes together
_MOST_IN_A_STACK = 32  # more gain little, and an interrupt loses all of a stack's runs


class Interrupted(KeyboardInterrupt):
    """An interrupt of an experiment. ``results`` has the runs that had finished."""

    def __init__(self, message: str, results: Results | None = None) -> None:
        super().__init__(message)
        self.results = results


def experiment(
    function: Callable[..., Any],
    seeds: int | Iterable[int] = 5,
    grid: Mapping[str, Iterable[Any]] | None = None,
    folder: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    build: Callable[..., Any] | None = None,
    *,
    threads: int = 1,
    on_change: Literal["raise", "keep", "redo"] = "raise",
    progress: bool = True,
) -> Results:
    """Call ``function(seed=seed, **settings)`` for each seed and each combination in ``grid``.

    Args:
        function: yields dicts of numbers, or returns one. Before each call, its seed goes to
            ``torch.manual_seed``, ``numpy.random.seed`` and ``random.seed``.
        seeds: a count, or a list.
        grid: for each setting, the values to try.
        folder: where to keep each run as it ends. A repeated call makes only the missing runs.
        workers: how many runs go at once, each in a process of its own; by default, enough for
            every core. With 1 they run in this process, where a debugger reaches them.
        build: if given, a run is ``function(*build(seed=seed, **settings))``. Runs that can go
            together are then made as one, by `rlnb.stack`.
        threads: torch's threads in each run. Rounding depends on it, so it does not follow
            ``workers``.
        on_change: what to do with stored runs if the code has been edited since. "keep" uses
            them all the same, and "redo" moves them into a subfolder.
        progress: whether to show a progress bar, and in a notebook the curves.
    """
    if not callable(function) or not (build is None or callable(build)):
        raise TypeError("Pass the function itself, as in experiment(train), without calling it.")
    if on_change not in ("raise", "keep", "redo"):
        raise ValueError(f"on_change must be 'raise', 'keep' or 'redo', not {on_change!r}.")
    workers = None if workers in (None, -1) else as_count("workers", workers)
    numerics = Numerics(as_count("threads", threads))

    with seeded(0):  # Imports and pickling may draw, and the caller's state must stay as it is.
        code = _code_of(function, build) if folder is not None else {}
        planned = plan(seeds, grid, code)
        check_takes(build or function, planned[0].settings)
        wanted = [each.run for each in planned]
        store = None if folder is None else Folder(folder)
        done = {} if store is None else _reusable(store, wanted, on_change)
        try:
            with watching(wanted, done, progress) as watch:
                runner = _Runner(function, build, workers, numerics, store, done, watch)
                runner.make([each for each in planned if each.run.name not in done])
        except KeyboardInterrupt:
            raise _interrupted(_results(wanted, done), len(wanted), store) from None
        finally:
            if workers == 1 and store is not None:
                _note_own_changes(code, function, build)
    for why, count in runner.why_singly.items():
        if why:
            warnings.warn(f"{count} runs were not stacked: {why}.", stacklevel=2)
    results = _results(wanted, done)
    if results.failures:
        count, first = len(results.failures), results.failures[0]
        message = f"{count} of {len(wanted)} runs failed; see results.failures. The first: {first}"
        warnings.warn(message, stacklevel=2)
    return results


class _Runner:
    """Makes runs, and puts each into ``done`` and the folder as it ends."""

    def __init__(
        self,
        function: Callable[..., Any],
        build: Callable[..., Any] | None,
        workers: int | None,
        numerics: Numerics,
        store: Folder | None,
        done: dict[str, Run],
        watch: Watch,
    ) -> None:
        self.function, self.build, self.workers, self.numerics = function, build, workers, numerics
        self.store, self.done, self.watch = store, done, watch
        self.bad_row: str | None = None
        self.stacks = build is not None
        self.why_singly: Counter[str] = Counter()

    def make(self, missing: list[Planned]) -> None:
        # Seed by seed, so that an unfinished experiment has as many runs of each setting.
        places = {seed: at for at, seed in enumerate(dict.fromkeys(x.run.seed for x in missing))}
        missing = sorted(missing, key=lambda each: places[each.run.seed])
        while groups := self._grouped([x for x in missing if x.run.name not in self.done]):
            make = self._here if self.workers == 1 else self._in_workers
            with closing(make(groups)) as finished:
                for number, outcomes in finished:
                    if len(outcomes) > 1 and outcomes[0].seconds is None:
                        self.stacks = False  # its worker died, and only single runs can say whose
                        continue
                    for each, outcome in zip(groups[number], outcomes, strict=True):
                        self._keep(each.run, outcome)
            if self._is_hopeless():
                raise BadRow(self.bad_row)

    def _grouped(self, missing: list[Planned]) -> list[Group]:
        """With a `build`, each worker gets as many runs as it may be able to stack."""
        if not (self.stacks and missing):
            return [[each] for each in missing]
        from joblib import cpu_count

        workers = self.workers or max(1, cpu_count() // self.numerics.threads)
        count = workers * -(-len(missing) // (workers * _MOST_IN_A_STACK))
        size = -(-len(missing) // count)
        groups = (missing[start : start + size] for start in range(0, len(missing), size))
        return [sorted(group, key=lambda each: each.run.key) for group in groups]

    def _is_hopeless(self) -> bool:
        """A bad row, and no good run: the next runs would only end in the same way."""
        return bool(self.bad_row) and all(run.traceback for run in list(self.done.values()))

    def _worth_starting(self, groups: list[Group]) -> Iterator[tuple[int, Group]]:
        return (pair for pair in enumerate(groups) if not self._is_hopeless())

    def _here(self, groups: list[Group]) -> Generator[tuple[int, list[Outcome]], None, None]:
        for number, group in self._worth_starting(groups):
            members = [{"seed": each.run.seed, **each.settings} for each in group]
            files = self.watch.files_for([each.run for each in group])

            def report(index: int, rows: list[Row], files: Any = files) -> None:
                files(index, rows)
                self.watch.refresh()

            yield number, run_job(Work(self.function, self.build, members), self.numerics, report)

    def _in_workers(self, groups: list[Group]) -> Generator[tuple[int, list[Outcome]], None, None]:
        from rlnb.experiments._shipping import Parcel
        from rlnb.experiments._workers import Job, run_jobs

        settings = {each.run.key: each.settings for group in groups for each in group}
        places = {key: place for place, key in enumerate(settings)}
        parcel = Parcel.of(self.function, self.build, list(settings.values()))

        def job(number: int, group: Group) -> Job:
            members = [(places[each.run.key], each.run.seed) for each in group]
            files = self.watch.files_for([each.run for each in group])
            return Job(number, parcel, members, self.numerics, files)

        jobs = (job(*pair) for pair in self._worth_starting(groups))
        with self.watch.refreshing():
            yield from run_jobs(jobs, self.workers, self.numerics.threads)

    def _keep(self, planned: Run, outcome: Outcome) -> None:
        run = self.done[planned.name] = replace(
            planned,
            columns=as_columns(outcome.rows),
            traceback=outcome.traceback,
            seconds=outcome.seconds,
            versions=outcome.versions,
        )
        self.bad_row = self.bad_row or outcome.bad_row
        self.why_singly[outcome.why_singly] += 1
        if self.store is not None:
            try:
                self.store.write(run)
            except OSError as error:  # A full disk must not cost the runs that are in memory.
                warnings.warn(f"The run {planned} could not be stored: {error}", stacklevel=4)
        self.watch.ended(run)


def _results(wanted: Sequence[Run], done: Mapping[str, Run]) -> Results:
    return Results(done[run.name] for run in wanted if run.name in done)


def _interrupted(results: Results, wanted: int, store: Folder | None) -> Interrupted:
    where = "this exception's `results`: in a notebook, sys.last_value.results"
    if store is not None:
        where = "the folder. Repeat the call to make the rest"
    return Interrupted(f"{len(results.runs)} of {wanted} runs are kept in {where}.", results)


def _reusable(store: Folder, wanted: Sequence[Run], on_change: str) -> dict[str, Run]:
    """The wanted runs that the folder has. It is written to only once it has passed the checks."""
    stored = [run for run in store.read() if run.traceback is None]
    code = {name: part for run in wanted for name, part in run.code.items()}
    changed = {
        run.name: names
        for run in stored
        if (names := [name for name, part in run.code.items() if code.get(name, part) != part])
    }
    if changed and on_change == "raise":
        names = sorted({name for names in changed.values() for name in names})
        raise CodeChanged(
            f"{len(changed)} runs in {store.path} were made by other code. "
            f"Changed since: {', '.join(names + _upgrades(stored))}. Choose one:\n"
            "  - give another folder;\n"
            '  - pass on_change="redo" to move those runs into a subfolder and make them again;\n'
            '  - pass on_change="keep" if the edit cannot change their results;\n'
            "  - read them as they are with rlnb.Results.load(folder)."
        )
    if changed and on_change == "redo":
        store.set_aside(run for run in stored if run.name in changed)
        stored = [run for run in stored if run.name not in changed]
    store.prepare(wanted)
    found = {run.name: run for run in stored}
    done = {x.name: replace(found[x.name], settings=x.settings) for x in wanted if x.name in found}
    if len(done) < len(wanted) and (upgrades := _upgrades(done.values())):
        warnings.warn(f"Stored runs had other versions: {', '.join(upgrades)}.", stacklevel=3)
    return done


def _upgrades(runs: Iterable[Run]) -> list[str]:
    now = versions()
    pairs = {pair for run in runs for pair in run.versions.items()}
    return sorted(
        f"{name} {old} to {now[name]}" for name, old in pairs if now.get(name, old) != old
    )


# Runs in this process may fill a cache or a list that the function reads. That is no edit, so
# this maps the digest that they left behind to the one that they found.
_own_changes: dict[tuple[str, str], str] = {}


def _code_of(function: Any, build: Any) -> dict[str, str]:
    parts = Fingerprint(**{"the function": function, "the build": build}).parts
    return {name: _own_changes.get((name, part), part) for name, part in parts.items()}


def _note_own_changes(before: dict[str, str], function: Any, build: Any) -> None:
    for name, part in _code_of(function, build).items():
        if before.get(name, part) != part:
            _own_changes[name, part] = before[name]
