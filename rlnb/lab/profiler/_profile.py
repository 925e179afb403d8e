"""`profile`: sample a training loop's stack, and charge the time between samples to a phase."""

import gc
import inspect
import math
import multiprocessing
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from types import FrameType
from typing import Any

import torch

from rlnb._devices import accelerator_in_use
from rlnb.lab._display import Shown
from rlnb.lab._machine import synchronise
from rlnb.lab._style import picture
from rlnb.lab.profiler import _report
from rlnb.lab.profiler._advice import Advice, advise
from rlnb.lab.profiler._edits import Sources
from rlnb.lab.profiler._general_paths import GeneralPath, general_paths
from rlnb.lab.profiler._phases import PHASES, Sample, StackReader
from rlnb.lab.profiler._samplers import best_sampler, sample_by_timer

_OLDEST_GENERATION = 2


class Profile:
    """Where the time of a `with` block went. In a notebook it shows as tables and a chart."""

    def __init__(self, interval: float) -> None:
        if not isinstance(interval, int | float) or not 1e-4 <= interval < math.inf:
            raise ValueError(
                f"interval is the seconds between samples, 0.0001 or more; got {interval!r}. "
                "Write `with rlnb.profile() as p:` around the loop."
            )
        self.interval = interval
        self.samples = 0
        self.method = ""  # "timer" or "thread", once started
        self.gpu_wait = 0.0  # the seconds for which the profiler waited for queued GPU work
        self.gc_pause = 0.0  # the seconds spent in full garbage collections
        self.other_processes = False
        self._seconds: dict[Sample, float] = defaultdict(float)
        self._names = dict.fromkeys(PHASES)
        self._advice: dict[str, Advice] = {}
        self._general_paths: list[GeneralPath] = []
        self._span: str | None = None
        self._reader: StackReader | None = None
        self._cleanup = ExitStack()
        self._last = self._own_seconds = 0.0
        self._paused_since: float | None = None

    def __enter__(self) -> "Profile":
        if self.method:
            raise RuntimeError("A profile runs once. Make another with `rlnb.profile()`.")
        sampler = best_sampler()
        self.method = "timer" if sampler is sample_by_timer else "thread"
        self.other_processes = bool(multiprocessing.active_children())
        self._wait_for_gpu()  # Work queued before the block is not the block's.
        self.gpu_wait = 0.0
        here = inspect.currentframe()
        self._reader = StackReader(here and here.f_back)
        del here  # A frame that refers to itself outlives the call.
        self._last = perf_counter()
        with ExitStack() as cleanup:  # It undoes a start that is interrupted.
            cleanup.callback(gc.callbacks.remove, self._note_collection)
            gc.callbacks.append(self._note_collection)
            cleanup.enter_context(sampler(self._observe, self.interval))
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        reader = self._reader
        try:
            self._cleanup.close()
        finally:
            self._reader = None
        self._wait_for_gpu()
        self._charge(Sample("other"))
        self.other_processes |= any(sample.remote for sample in self._seconds)
        self.other_processes |= bool(multiprocessing.active_children())
        if reader is not None:
            # Now, so that the profile need not keep the loop's objects alive.
            total = self.total
            shares = {sample: seconds / total for sample, seconds in self._seconds.items()}
            self._advice = advise(shares, reader.calls, Sources(reader.namespaces))
            self._general_paths = general_paths(shares, reader.calls)

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        """Charge a block to `name`, which may be a phase. The innermost span takes the time."""
        if not isinstance(name, str) or not name:
            raise TypeError(f"Name a span with a string, as in p.span('logging'); got {name!r}.")
        if self._reader is None:
            raise RuntimeError("A span belongs inside `with rlnb.profile() as p:`.")
        self._names[name] = None
        self._wait_for_gpu()
        outer, self._span = self._span, name
        try:
            yield
            self._wait_for_gpu()
        finally:
            self._span = outer

    @property
    def total(self) -> float:
        """The wall time of the block, in seconds."""
        return sum(self._finished().values())

    @property
    def seconds(self) -> dict[str, float]:
        """The wall time of each phase and span. They sum to `total`."""
        seconds = dict.fromkeys(self._names, 0.0)
        for sample, elapsed in self._finished().items():
            seconds[sample.span or sample.phase] += elapsed
        return seconds

    @property
    def shares(self) -> dict[str, float]:
        """The fraction of the wall time in each phase and span. They sum to 1."""
        total = self.total
        return {name: seconds / total for name, seconds in self.seconds.items()}

    @property
    def advice(self) -> dict[str, Advice]:
        """By technique: the gain to expect, the ceiling and the lines to change, best first."""
        self._finished()
        return dict(self._advice)

    @property
    def general_paths(self) -> list[GeneralPath]:
        """rlnb's objects that were not on their fast path, each with its share and reasons."""
        self._finished()
        return list(self._general_paths)

    @property
    def overhead(self) -> float:
        """The fraction of `total` that the profiler spent on reading stacks."""
        return self._own_seconds / self.total

    @property
    def notes(self) -> list[str]:
        """What a reader must know to trust the shares."""
        return _report.notes(self)

    def plot(self) -> Any:
        """A matplotlib figure with a bar for each phase."""
        return _report.plot(self)

    def _observe(self, frame: FrameType | None) -> None:
        # An alarm can interrupt the garbage collector's callback.
        if self._paused_since or self._reader is None:
            return
        if self.method == "timer":  # A watcher's wait would not hold the loop back.
            self._wait_for_gpu()
        started = perf_counter()
        self._charge(self._reader.read(frame, self._span))
        self.samples += 1
        self._own_seconds += perf_counter() - started

    def _charge(self, sample: Sample) -> None:
        # Samples are weighed, not counted: none can be taken during a long call into C.
        now = perf_counter() - self.gc_pause
        self._seconds[sample] += now - self._last
        self._last = now

    @torch.compiler.disable
    def _note_collection(self, event: str, details: dict[str, int]) -> None:
        """With torch loaded a full collection is a long pause, and not the fault of any line."""
        if details["generation"] < _OLDEST_GENERATION:
            return
        if event == "start":
            self._paused_since = perf_counter()
        elif self._paused_since:
            pause = perf_counter() - self._paused_since
            self._seconds[Sample("other", span=self._span)] += pause
            self.gc_pause += pause
            self._paused_since = None

    def _wait_for_gpu(self) -> None:
        # Waiting while a CUDA graph is being captured would spoil the capture.
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if accelerator_in_use() and not capturing:
            started = perf_counter()
            synchronise()
            self.gpu_wait += perf_counter() - started

    def _finished(self) -> dict[Sample, float]:
        if self._reader is not None or not self.method:
            raise RuntimeError("Read a profile after its `with rlnb.profile() as p:` block ends.")
        return self._seconds

    def __repr__(self) -> str:
        if self._reader is not None or not self.method:
            return "Profile, not finished"
        return _report.text(self)

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(Shown("Profile by phase", html=_report.html(self)))
        display(picture(self.plot(), "Chart of the time in each phase"))


def profile(interval: float = 0.005) -> Profile:
    """Split the wall time of a `with` block into the phases of a training loop.

        with rlnb.profile() as p:
            train()
        p.shares  # {"env": ..., "policy": ..., "backward": ..., ...}

    The loop needs no change, and no function is wrapped or replaced. Every `interval` seconds the
    profiler looks at the stack of the thread that entered the block.
    """
    return Profile(interval)
