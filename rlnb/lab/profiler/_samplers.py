"""Two ways to look at a thread's stack every so often, neither of which touches the code in it."""

import faulthandler
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from time import perf_counter
from types import FrameType

import torch

Observer = Callable[[FrameType | None], None]


def timer_is_free() -> bool:
    """Whether this thread can use the alarm signal without taking it from someone else."""
    return (
        hasattr(signal, "setitimer")
        and threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGALRM) == signal.SIG_DFL
    )


def best_sampler() -> Callable[[Observer, float], AbstractContextManager[None]]:
    return sample_by_timer if timer_is_free() else sample_by_thread


def _give_signals_their_own_stack() -> None:
    """Have this thread take signals on a separate stack, which Python's handlers use if it exists.

    In torch 2.11 the CPU's LSTM kernel points the stack at a block on the heap while it works. A
    signal delivered on that stack overwrites whatever lies below the block, and the process later
    aborts. `faulthandler` is the standard library's only way to set up another stack.
    """
    faulthandler.register(signal.SIGALRM, file=2)  # nothing is written: no alarm is set yet
    faulthandler.unregister(signal.SIGALRM)


def _set_next_alarm(interval: float) -> None:
    """One at a time: an alarm that finds this thread taking the last would go to another thread.

    Alarms keep to the clock. Counted from the last sample, they could fall in step with the loop.
    """
    signal.setitimer(signal.ITIMER_REAL, interval - perf_counter() % interval)


@torch.compiler.disable  # A handler that fires inside a compiled function would be compiled too.
def _on_alarm(observe: Observer, interval: float, _: int, frame: FrameType | None) -> None:
    try:
        observe(frame)
    finally:
        _set_next_alarm(interval)


@contextmanager
def sample_by_timer(observe: Observer, interval: float) -> Iterator[None]:
    """Interrupt the main thread wherever it is, so that no line is favoured."""
    _give_signals_their_own_stack()
    previous = signal.signal(signal.SIGALRM, partial(_on_alarm, observe, interval))
    try:
        signal.siginterrupt(signal.SIGALRM, False)  # C code's system calls resume, not fail.
        _set_next_alarm(interval)
        yield
    finally:
        # This discards an alarm that is still on its way: by default it would end the process.
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@contextmanager
def sample_by_thread(observe: Observer, interval: float) -> Iterator[None]:
    """Watch the calling thread from another one: for Windows, and wherever the timer is taken.

    The watcher needs the interpreter lock, which torch gives up during each operation. So a
    sample tends to slide from Python code to the next tensor operation. A short switch interval
    bounds the slide.
    """
    watched, finished = threading.get_ident(), threading.Event()

    def watch() -> None:
        while not finished.wait(interval):
            observe(sys._current_frames().get(watched))  # noqa: SLF001 (documented by Python)

    watcher = threading.Thread(target=watch, name="rlnb.profile", daemon=True)
    previous = sys.getswitchinterval()
    try:
        sys.setswitchinterval(1e-5)
        watcher.start()
        yield
    finally:
        finished.set()
        sys.setswitchinterval(previous)
        if watcher.is_alive():
            watcher.join()
