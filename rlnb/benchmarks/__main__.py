"""The figures of docs/benchmarks.md that are not rows of `bench`, and writing that page."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlnb import lab
from rlnb.benchmarks.headline import plot_headline
from rlnb.benchmarks.learning import CONTENDERS, learning_check
from rlnb.benchmarks.pages import Row, fill_in, replace_table
from rlnb.benchmarks.profiles import profile_of, profiler_overhead
from rlnb.benchmarks.stacks import whole_runs
from rlnb.benchmarks.tasks import ALL_TASKS
from rlnb.benchmarks.updates import recording_cost
from rlnb.lab._display import text_table
from rlnb.lab._machine import describe_machine, summarise_machine
from rlnb.lab._reports import Report, load_report
from rlnb.lab.profiler import PHASES


def _show(rows: list[Row], page: Path | None) -> None:
    print(text_table(rows), end="\n\n")
    if page:
        replace_table(page, rows)


def _learn(options: argparse.Namespace) -> int:
    """Print the final return of each run. The exit status is 1 if any is not above its bar."""
    names = list(dict.fromkeys(options.tasks))
    results = learning_check(names, options.seeds)
    rows, learned = [], not results.failures
    for name in names:
        task = ALL_TASKS[name]
        rows.append({"Agent": task.title, "Env steps": f"{task.frames:,}"})
        rows[-1]["Pass mark"] = f"{task.bar:g}"
        for library in CONTENDERS:
            returns: list[Any] = [
                run.columns.get("return", [math.nan])[-1]
                for run in results.select(agent=name, library=library).runs
            ]
            rows[-1][library] = ", ".join(f"{final:.3g}" for final in returns)
            learned &= all(final > task.bar for final in returns)
    _show(rows, options.into)
    return 0 if learned else 1


def _profile(options: argparse.Namespace) -> int:
    rows = [{"Phase": phase} for phase in PHASES]
    for task in ALL_TASKS.values():
        shares = [profile_of(task, use, options.seconds).shares for use in CONTENDERS.values()]
        for row in rows:
            row[task.name] = " / ".join(f"{100 * own[row['Phase']]:.0f}" for own in shares)
    _show(rows, options.into)
    for name, use in CONTENDERS.items():
        comparison = profiler_overhead(use, 2 * options.seconds)
        ratios = comparison.speedup("profiled"), *comparison.interval("profiled")
        slowdown, high, low = (1 / ratio - 1 for ratio in ratios)
        print(f"The profiler slows dqn {name} by {slowdown:.1%} ({low:.1%} to {high:.1%}).")
    print(summarise_machine(describe_machine()))
    return 0


def _tapes(options: argparse.Namespace) -> int:
    recording_cost("DQN", 8, 8)  # the first recording in a process also imports and fills caches
    rows = []
    for agent, width, batch in [
        ("DQN", 64, 64),
        ("PPO", 64, 64),
        ("SAC", 64, 256),
        ("SAC", 1024, 256),
    ]:
        seconds, held = recording_cost(agent, width, batch)
        costs = {
            "Time lost to recording": f"{seconds:.1f} s",
            "Memory held": f"{held / 1e6:.2f} MB",
        }
        rows.append({"Update": f"{agent}, {width}×2, batch {batch}", **costs})
    _show(rows, options.into)
    return 0


def _whole_runs(options: argparse.Namespace) -> int:
    _show(whole_runs(ALL_TASKS["dqn"], options.seeds), options.into)
    return 0


def _merged(paths: list[Path]) -> Report:
    reports = [*map(load_report, paths)]
    return reports[-1] | {"benchmarks": [entry for r in reports for entry in r["benchmarks"]]}


def _tables(options: argparse.Namespace) -> int:
    for page in options.into:
        fill_in(page, _merged(options.reports))
    return 0


def _headline(options: argparse.Namespace) -> int:
    options.figure.write_bytes(lab.picture(plot_headline(_merged(options.load))).png or b"")
    return 0


def _new_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"must name a file in a folder that exists; got {text}")
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m rlnb.benchmarks", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="command")

    learn = commands.add_parser("learn", help="check that each agent learns its task")
    learn.add_argument("--tasks", nargs="+", choices=list(ALL_TASKS), default=list(ALL_TASKS))
    learn.add_argument("--seeds", type=int, default=3, help="runs of each (default: 3)")
    learn.set_defaults(run=_learn)

    profile = commands.add_parser("profile", help="profile each loop, and time the profiler")
    profile.add_argument("--seconds", type=float, default=5, help="for each loop (default: 5)")
    profile.set_defaults(run=_profile)

    tapes = commands.add_parser("tapes", help="measure what recording an update costs")
    tapes.set_defaults(run=_tapes)

    runs = commands.add_parser("runs", help="time 32 stacked DQN runs, and some of TorchRL's")
    runs.add_argument("--seeds", type=int, default=5, help="of TorchRL's runs (default: 5)")
    runs.set_defaults(run=_whole_runs)
    for command in (learn, profile, tapes, runs):
        command.add_argument("--into", type=Path, metavar="PAGE", help="write the table there too")

    tables = commands.add_parser("tables", help="write `bench --json` reports into pages")
    tables.add_argument("reports", type=Path, nargs="+")
    tables.add_argument("--into", type=Path, nargs="+", metavar="PAGE", required=True)
    tables.set_defaults(run=_tables)

    headline = commands.add_parser("headline", help="draw the loops of `bench --json` reports")
    headline.add_argument("figure", type=_new_file, help="the PNG to write")
    headline.add_argument("--load", type=Path, nargs="+", metavar="REPORT", required=True)
    headline.set_defaults(run=_headline)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    for name in ("seeds", "seconds"):
        if not 0 < getattr(options, name, 1) < math.inf:
            parser.error(f"--{name} must be a positive number")
    lab.start()
    try:
        return options.run(options)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    raise SystemExit(main())
