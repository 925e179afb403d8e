"""Check that each agent learns its task, with stock TorchRL and with rlnb."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from rlnb import lab
from rlnb.lessons.whole_loop._figures import gain, save_headline
from rlnb.lessons.whole_loop._learning import learning_check
from rlnb.lessons.whole_loop._tasks import TASKS

_ROW = "{agent:<30}{library:<9}{seed:>4}{frames:>8}{seconds:>9.1f}{return:>9.2f}{bar:>7}"
_HEADER = f"{'agent':<30}{'library':<9}seed  frames  seconds   return    bar"


def main(arguments: Sequence[str] | None = None) -> int:
    """Print the final return of each run. The exit status is 1 if any is not above its bar."""
    parser = argparse.ArgumentParser("python -m rlnb.lessons.whole_loop", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3, help="runs of each (default: 3)")
    parser.add_argument("--figure", type=Path, help="a PNG to write: return against seconds")
    options = parser.parse_args(arguments)
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")
    if options.figure and (options.figure.is_dir() or not options.figure.parent.is_dir()):
        parser.error(f"--figure must name a file in a folder that exists; got {options.figure}")

    lab.start()
    tasks, curves = [TASKS[name] for name in dict.fromkeys(options.tasks)], []
    print(_HEADER)
    for curve in learning_check(tasks, options.seeds):
        curves.append(curve)
        print(_ROW.format_map(curve.row()) + ("" if curve.learned else "  missed"), flush=True)
    for task in tasks:
        print(f"{task.title}: the same steps, {gain(curves, task):.2f} times as fast with rlnb")
    if options.figure:
        save_headline(curves, options.figure)
    return 0 if all(curve.learned for curve in curves) else 1


if __name__ == "__main__":
    raise SystemExit(main())
