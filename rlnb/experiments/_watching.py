"""Progress: a bar in a terminal, and in a notebook a bar above curves that grow."""

import json
import sys
import threading
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic, thread_time

from rlnb.experiments._results import Results
from rlnb.experiments._run import Row, Run, as_columns
from rlnb.experiments._running import LiveFiles
from rlnb.lab._display import Shown
from rlnb.lab._style import picture


class Watch:
    """Shows nothing."""

    def files_for(self, runs: Sequence[Run]) -> LiveFiles:
        return LiveFiles(None)

    def ended(self, run: Run) -> None:
        pass

    def refresh(self) -> None:
        pass

    @contextmanager
    def refreshing(self) -> Iterator[None]:
        """Keep refreshing while the caller waits for workers."""
        over = threading.Event()

        def tick() -> None:
            while not over.wait(0.25):
                self.refresh()

        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield
        finally:
            over.set()
            ticker.join()


@contextmanager
def watching(wanted: Sequence[Run], done: Mapping[str, Run], progress: bool) -> Iterator[Watch]:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    with ExitStack() as stack:
        if not progress:
            yield Watch()
        elif hasattr(shell, "kernel"):
            live = stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
            watch = _Notebook(wanted, done, Path(live))
            stack.callback(watch.draw, is_last=True)
            yield watch
        else:
            terminal = _Terminal(len(wanted), len(done))
            stack.callback(terminal.bar.close)
            yield terminal


def _last_line(run: Run) -> str:
    error = (run.traceback or "").strip().splitlines()
    cause = next((line for line in error[1:] if not line.startswith(" ")), "")
    return (
        f"{replace(run, traceback=None)} failed: {cause if 'Traceback' in error[0] else error[0]}"
    )


class _Terminal(Watch):
    def __init__(self, total: int, stored: int) -> None:
        from tqdm import tqdm

        self.bar = tqdm(total=total, initial=stored, unit="run")

    def ended(self, run: Run) -> None:
        if run.traceback:
            self.bar.write(_last_line(run), file=sys.stderr)
        self.bar.update()


class _Notebook(Watch):
    """One ordinary output, which is replaced. Unlike a widget, it stays in the saved notebook."""

    def __init__(self, wanted: Sequence[Run], done: Mapping[str, Run], live: Path) -> None:
        from IPython.display import display

        self._wanted, self._done, self._live = wanted, done, live
        self._stored, self._started = len(done), monotonic()
        self._due = self._picture_due = 0.0
        self._image, self._drawn = "", (0, 0)
        self._lock = threading.Lock()
        self._output = display(self._shown(is_last=False), display_id=True)

    def files_for(self, runs: Sequence[Run]) -> LiveFiles:
        return LiveFiles([self._live / run.name for run in runs])

    def ended(self, run: Run) -> None:
        self.refresh()

    def refresh(self) -> None:
        if monotonic() >= self._due and not self._lock.locked():
            self.draw(is_last=False)

    def draw(self, is_last: bool) -> None:
        with self._lock:
            if is_last or monotonic() >= self._picture_due:
                started, is_first = thread_time(), not self._image  # The first loads libraries.
                self._draw_runs()
                # Drawing takes a core from the runs, so it gets a tenth of the time at most.
                self._picture_due = monotonic() + (0 if is_first else 9 * (thread_time() - started))
            self._output.update(self._shown(is_last))
            self._due = monotonic() + 1

    def _draw_runs(self) -> None:
        runs = [self._done.get(run.name) or self._so_far(run) for run in self._wanted]
        state = len(self._done), sum(run.length for run in runs)
        if state != self._drawn:
            self._drawn = state
            with suppress(ValueError):  # There is nothing to draw yet.
                drawn = picture(Results(runs).plot())
                source = f"data:image/png;base64,{b64encode(drawn.png or b'').decode()}"
                self._image = f'<img src="{source}" width="{drawn.width}" alt="The runs">'

    def _so_far(self, run: Run) -> Run:
        rows: list[Row] = []
        with suppress(OSError):
            *lines, _unfinished = (self._live / run.name).read_text().split("\n")
            rows = [row for line in lines for row in json.loads(line)]
        return replace(run, columns=as_columns(rows))

    def _shown(self, is_last: bool) -> Shown:
        done, total = list(self._done.values()), len(self._wanted)
        failed = [run for run in done if run.traceback]
        words = [f"{len(done) - len(failed)} of {total} runs finished"]
        words += [f"{self._stored} from the folder"] if self._stored else []
        words += [f"{len(failed)} failed"] if failed else []
        words += [f"{monotonic() - self._started:.0f} s"]
        words += ["stopped"] if is_last and len(done) < total else []
        lines = [f'<progress value="{len(done)}" max="{total}"></progress> {", ".join(words)}']
        lines += [escape(_last_line(run)) for run in failed[:3]]
        body = "".join(f"<div>{line}</div>" for line in [*lines, self._image])
        return Shown("Progress", html=f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>')
