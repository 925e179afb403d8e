"""Sharing jobs out with joblib.

A joblib task here only hands its job to a process and waits. That is because a pool is shared
fate: when one of loky's workers dies, it kills the rest, and Dask runs tasks on threads that share
one random state. With an executor of one process each, a crash costs one job on any backend.
"""

import gc
import logging
import math
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from time import monotonic, sleep
from uuid import uuid4

import joblib
import psutil
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor
from joblib.parallel import ThreadingBackend, get_active_backend

from rlnb.experiments._running import LiveFiles, Numerics, Outcome, run_job
from rlnb.experiments._shipping import Parcel

_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_IDLE_SECONDS = 10  # after which a process on a cluster, where nobody stops it, ends by itself


@dataclass(frozen=True)
class Job:
    number: int
    parcel: Parcel
    members: list[tuple[int, int]]
    numerics: Numerics
    report: LiveFiles


def run_jobs(
    jobs: Iterable[Job], workers: int | None, threads: int
) -> Generator[tuple[int, list[Outcome]], None, None]:
    """Yield each job's number and outcomes as it ends. Closing this stops the local processes."""
    backend, _ = get_active_backend(prefer="threads")
    every_core = (
        max(joblib.cpu_count() // threads, 1) if isinstance(backend, ThreadingBackend) else -1
    )
    workers = workers or get_active_backend()[1] or every_core
    call = uuid4().hex
    tasks = (joblib.delayed(_supervise)(call, job) for job in jobs)
    options = {"prefer": "threads", "batch_size": 1, "pre_dispatch": "n_jobs"}
    try:
        if backend.supports_return_generator:
            parallel = joblib.Parallel(workers, return_as="generator_unordered", **options)
            with closing(parallel(tasks)) as outputs:
                yield from outputs
        else:  # Ray's gives all its results at once, so it gets one round of jobs at a time.
            with joblib.Parallel(workers, **options) as parallel:
                while some := list(islice(tasks, joblib.effective_n_jobs(workers))):
                    yield from parallel(some)
    except BaseException:
        _stop(call, kill=True)
        raise
    _stop(call, kill=False)  # so that the workers close their files and loggers


# The executors of each call, by the thread that waits on them; None once it has ended. A later
# call starts new processes, since these have imported files that may be edited in between.
_executors: dict[str, dict[int, ProcessPoolExecutor] | None] = {}
_lock = threading.Lock()


def _supervise(call: str, job: Job) -> tuple[int, list[Outcome]]:
    thread, log_level = threading.get_ident(), logging.getLogger("torchrl").level
    caller = os.getpid(), multiprocessing.get_start_method(allow_none=True), log_level
    try:
        with _lock:
            own = _executors.setdefault(call, {})
            if own is None:
                return job.number, []
            if thread not in own:
                own[thread] = _start(job.numerics.threads)
            future = own[thread].submit(_run, job, caller)
        return job.number, future.result()
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        if own and isinstance(error, BrokenProcessPool):
            own.pop(thread, None)
            text = f"The worker died. {text}"
        return job.number, [Outcome(traceback=text) for _ in job.members]


def _start(threads: int) -> ProcessPoolExecutor:
    if multiprocessing.current_process().daemon:  # as Dask's workers are, which forbids children
        multiprocessing.current_process().daemon = False
    return ProcessPoolExecutor(
        max_workers=1,
        timeout=_IDLE_SECONDS,
        env=dict.fromkeys(_THREAD_LIMITS, str(threads)),
        initializer=gc.disable,  # until torch is imported, which is then much quicker
    )


def _stop(call: str, kill: bool) -> None:
    with _lock:
        own, _executors[call] = _executors.get(call) or {}, None
    for executor in list(own.values()):
        executor.shutdown(wait=kill, kill_workers=kill)


@cache
def _prepare(parent: int, start_method: str | None, log_level: int) -> None:
    gc.freeze()
    gc.enable()
    logging.getLogger("torchrl").setLevel(log_level)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The caller gets it too, and decides.
    # loky makes itself the default, which the workers of a ParallelEnv would not know.
    multiprocessing.set_start_method(None if start_method == "loky" else start_method, force=True)
    threading.Thread(target=_end_when_unwanted, args=(parent,), daemon=True).start()


_deadline = math.inf  # in a worker without a job, the time by which it should have ended


def _end_when_unwanted(parent: int) -> None:
    """End a worker whose caller was killed, or whose exit waits on what a run left open."""
    while os.getppid() == parent and psutil.pid_exists(parent) and monotonic() < _deadline:
        sleep(0.5)
    for process in [*psutil.Process().children(recursive=True), psutil.Process()]:
        with suppress(psutil.Error):
            process.kill()


def _run(job: Job, caller: tuple[int, str | None, int]) -> list[Outcome]:
    global _deadline
    _deadline = math.inf
    _prepare(*caller)
    try:
        return run_job(job.parcel.open(job.members), job.numerics, job.report)
    finally:
        sys.stdout.flush()
        _deadline = monotonic() + 3 * _IDLE_SECONDS
