"""Sharing jobs out with joblib.

A joblib task here only hands its job to a process and waits. That is because a pool is shared
fate: when one of loky's workers dies, it kills the rest, and Dask runs tasks on threads that share
one random state. With an executor of one process each, a crash costs one job on any backend.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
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
    finally:
        _stop(call)


# The executors of each call, by the thread that waits on them; None once it has ended. A later
# call starts new processes, since these have imported files that may be edited in between.
_executors: dict[str, dict[int, ProcessPoolExecutor] | None] = {}
_lock = threading.Lock()


def _supervise(call: str, job: Job) -> tuple[int, list[Outcome]]:
    thread = threading.get_ident()
    try:
        with _lock:
            own = _executors.setdefault(call, {})
            if own is None:
                return job.number, []
            if thread not in own:
                own[thread] = _start(job.numerics.threads)
            future = own[thread].submit(_run, job)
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
        initializer=_prepare,
        initargs=(os.getpid(), multiprocessing.get_start_method(allow_none=True)),
    )


def _stop(call: str) -> None:
    with _lock:
        own, _executors[call] = _executors.get(call) or {}, None
    for executor in list(own.values()):
        executor.shutdown(kill_workers=True)


def _prepare(parent: int, start_method: str | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The caller gets it too, and decides.
    # loky makes itself the default, which the workers of a ParallelEnv would not know.
    multiprocessing.set_start_method(None if start_method == "loky" else start_method, force=True)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()


def _end_with(parent: int) -> None:
    """A run whose kernel has been killed has nobody to give its rows to."""
    while os.getppid() == parent and psutil.pid_exists(parent):
        threading.Event().wait(0.5)
    for process in [*psutil.Process().children(recursive=True), psutil.Process()]:
        with suppress(psutil.Error):
            process.kill()


def _run(job: Job) -> list[Outcome]:
    return run_job(job.parcel.open(job.members), job.numerics, job.report)
