"""The command line: `python -m rlnb bench`, `copy` and `refresh`."""

import argparse
import io
import json
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path

from rlnb.benchmarks.rows import ROWS
from rlnb.lab import Benchmark, start
from rlnb.lab._reports import load_report, report_table, run_benchmarks
from rlnb.lessons._notebooks import copy_notebooks, refresh_notebook

__all__: list[str] = []

_COMPILED = "compiled/"  # each of these benchmarks needs a C++ compiler, and about a minute


def _bench(options: argparse.Namespace) -> int:
    if options.load:
        report = load_report(options.load)
    else:
        if options.seconds is not None and not 0 < options.seconds < math.inf:
            raise ValueError(f"--seconds must be a positive number; got {options.seconds}.")
        # TorchRL logs to standard output, which must hold the report alone.
        with redirect_stdout(sys.stderr):
            chosen = _choose(options.names, has_gpu=start().type == "cuda")
        if options.list:
            print("\n".join(f"{benchmark.name:<36}{benchmark.title}" for benchmark in chosen))
            return 0
        if not options.names:
            chosen = _without_compiled(chosen)
        with redirect_stdout(sys.stderr):
            report = run_benchmarks(_announced(chosen), options.seconds)
    print(json.dumps(report, indent=1) if options.json else report_table(report))
    return 1 if any(entry["error"] for entry in report["benchmarks"]) else 0


def _choose(prefixes: Sequence[str], has_gpu: bool) -> list[Benchmark]:
    runnable = [benchmark for benchmark in ROWS if has_gpu or benchmark.device == "cpu"]
    for prefix in prefixes:
        if not any(benchmark.name.startswith(prefix) for benchmark in ROWS):
            groups = ", ".join(dict.fromkeys(b.name.split("/")[0] for b in ROWS))
            raise ValueError(f"No benchmark starts with {prefix!r}. Try {groups}, or --list.")
        if not any(benchmark.name.startswith(prefix) for benchmark in runnable):
            raise ValueError(f"{prefix!r} needs a CUDA device, and torch finds none.")
    return [b for b in runnable if not prefixes or b.name.startswith(tuple(prefixes))]


def _without_compiled(benchmarks: list[Benchmark]) -> list[Benchmark]:
    kept = [benchmark for benchmark in benchmarks if not benchmark.name.startswith(_COMPILED)]
    if skipped := len(benchmarks) - len(kept):
        print(
            f"Skipping the benchmarks that need a C++ compiler and about a minute each ({skipped}"
            f" of them). Run them with `python -m rlnb bench {_COMPILED}`.",
            file=sys.stderr,
        )
    return kept


def _announced(benchmarks: list[Benchmark]) -> Iterator[Benchmark]:
    for number, benchmark in enumerate(benchmarks, 1):
        print(f"[{number}/{len(benchmarks)}] {benchmark.name}", file=sys.stderr)
        yield benchmark


def _copy(options: argparse.Namespace) -> int:
    for line in copy_notebooks(options.folder):
        print(line)
    return 0


def _refresh(options: argparse.Namespace) -> int:
    if find_spec("nbclient") is None:
        raise ValueError("refresh needs nbclient. Install it with `pip install nbclient`.")
    notebooks = []
    for path in options.paths:
        found = sorted(path.glob("*.ipynb")) if path.is_dir() else [path]
        if not path.exists() or not found or found[0].suffix != ".ipynb":
            raise ValueError(f"{path} is neither a notebook nor a folder that holds one.")
        notebooks += found
    for notebook in notebooks:
        print(notebook, flush=True)
        refresh_notebook(notebook)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m rlnb")
    commands = parser.add_subparsers(required=True, metavar="command")

    bench = commands.add_parser("bench", help="measure rlnb beside TorchRL")
    bench.add_argument("names", nargs="*", metavar="name", help="a name, or the start of some")
    bench.add_argument("--list", action="store_true", help="list the benchmarks and stop")
    bench.add_argument("--json", action="store_true", help="print JSON instead of a table")
    bench.add_argument("--seconds", type=float, help="time to spend on each benchmark")
    bench.add_argument("--load", type=Path, metavar="FILE", help="show a stored --json report")
    bench.set_defaults(run=_bench)

    copy = commands.add_parser("copy", help="write the lessons to a folder, overwriting nothing")
    copy.add_argument("folder", type=Path)
    copy.set_defaults(run=_copy)

    refresh = commands.add_parser("refresh", help="run notebooks and store their outputs")
    refresh.add_argument("paths", nargs="+", type=Path, metavar="path", help="notebook or folder")
    refresh.set_defaults(run=_refresh)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    # Redirected output on Windows is cp1252, which lacks some signs, such as Greek letters.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
