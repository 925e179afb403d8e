"""Measure the agents of lessons 9 and 12, with stock TorchRL and with rlnb."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlnb import lab
from rlnb.benchmarks.headline import plot_headline
from rlnb.benchmarks.learning import CONTENDERS, gain, learning_check
from rlnb.benchmarks.profiles import profile_of, profiler_overhead
from rlnb.benchmarks.rows import ROWS
from rlnb.benchmarks.tasks import ALL_TASKS
from rlnb.lab._display import text_table
from rlnb.lab._machine import describe_machine, summarise_machine
from rlnb.lab._reports import load_report, report_table, run_benchmarks
from rlnb.lab.profiler import PHASES

_ROW = "{agent:<30}{library:<9}{seed:>4}{frames:>8}{seconds:>9.1f}{return:>9.2f}{bar:>7}"
_HEADER = f"{'agent':<30}{'library':<9}seed  frames  seconds   return    bar"


def _learn(options: argparse.Namespace) -> int:
    """Print the final return of each run. The exit status is 1 if any is not above its bar."""
    tasks, curves = [ALL_TASKS[name] for name in dict.fromkeys(options.tasks)], []
    print(_HEADER)
    for curve in learning_check(tasks, options.seeds):
        curves.append(curve)
        print(_ROW.format_map(curve.row()) + ("" if curve.learned else "  missed"), flush=True)
    for task in tasks:
        print(f"{task.title}: the same steps, {gain(curves, task):.2f} times as fast with rlnb")
    return 0 if all(curve.learned for curve in curves) else 1


def _profile(options: argparse.Namespace) -> int:
    shares = {
        f"{task.name} {name}": profile_of(task, use, options.seconds).shares
        for task in ALL_TASKS.values()
        for name, use in CONTENDERS.items()
    }
    rows = [{"phase": p} | {loop: f"{own[p]:.0%}" for loop, own in shares.items()} for p in PHASES]
    print(text_table(rows), end="\n\n")
    for name, use in CONTENDERS.items():
        comparison = profiler_overhead(use, 2 * options.seconds)
        ratios = comparison.speedup("profiled"), *comparison.interval("profiled")
        slowdown, high, low = (1 / ratio - 1 for ratio in ratios)
        print(f"The profiler slows dqn {name} by {slowdown:.1%} ({low:.1%} to {high:.1%}).")
    print(summarise_machine(describe_machine()))
    return 0


def _headline(options: argparse.Namespace) -> int:
    names = ("loop/", "compiled/loop") if options.compiled else "loop/"
    chosen = [row for row in ROWS if row.name.startswith(names)]
    report = load_report(options.load) if options.load else run_benchmarks(chosen)
    if not options.load:
        print(report_table(report))
    _save(plot_headline(report), options.figure)
    return 0


def _save(figure: Any, path: Path) -> None:
    path.write_bytes(lab.picture(figure).png or b"")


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

    headline = commands.add_parser("headline", help="run the loop benchmarks and draw them")
    headline.add_argument("figure", type=_new_file, help="the PNG to write")
    headline.add_argument("--load", type=Path, metavar="FILE", help="draw a `bench --json` report")
    headline.add_argument("--compiled", action="store_true", help="add those that compile: minutes")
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
