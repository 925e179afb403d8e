import gc
import multiprocessing
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rlnb
from rlnb.lab.profiler import PHASES, _report
from tests.lab.profiler.loop import until_sampled

needs_timer = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no interval timer")


def process_state():
    timer = hasattr(signal, "setitimer") and (
        signal.getsignal(signal.SIGALRM),
        signal.getitimer(signal.ITIMER_REAL),
    )
    switch = round(sys.getswitchinterval(), 5)
    hooks = sys.getprofile(), sys.gettrace(), list(gc.callbacks)
    return timer, switch, hooks, set(threading.enumerate())


def test_the_phases_sum_to_the_wall_time(method):
    started = time.perf_counter()
    with rlnb.profile() as p:
        inner_start = time.perf_counter()
        until_sampled(p)
        inner = time.perf_counter() - inner_start
    assert inner <= p.total <= time.perf_counter() - started
    assert sum(p.seconds.values()) == pytest.approx(p.total)
    assert 0 < p.overhead < 1
    assert f"{p.overhead:.1%}" in p.notes[0]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_nothing_is_left_behind_by_an_exception(method, error):
    before = process_state()
    with pytest.raises(error), rlnb.profile() as p, p.span("failing"):
        until_sampled(p)
        raise error
    assert process_state() == before
    assert p.seconds["failing"] > 0


@needs_timer
def test_an_interrupt_in_the_middle_of_a_sample(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt  # a real SIGINT would be ignored in a background job

    before = process_state()
    with pytest.raises(KeyboardInterrupt), rlnb.profile() as p:
        monkeypatch.setattr(p._reader, "read", interrupt)
        time.sleep(30)
    assert process_state() == before


@needs_timer
def test_an_alarm_of_the_users_is_left_alone():
    previous = signal.signal(signal.SIGALRM, mine := lambda *_: None)
    try:
        with rlnb.profile() as p:
            assert signal.getsignal(signal.SIGALRM) is mine
            until_sampled(p)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert p.method == "thread" and any("second thread" in note for note in p.notes)


LATE_ALARM = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])  # held up, as on a busy machine
import rlnb
with rlnb.profile():
    while signal.SIGALRM not in signal.sigpending():
        pass
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
"""


@needs_timer
def test_an_alarm_that_is_still_on_its_way_does_not_end_the_process():
    assert subprocess.run([sys.executable, "-c", LATE_ALARM], timeout=300).returncode == 0


LSTM_UNDER_ALARMS = """
import ctypes, torch, rlnb
lstm, x = torch.nn.LSTM(3, 32), torch.randn(10, 32, 3, requires_grad=True)
with rlnb.profile(interval=1e-4) as p:
    for _ in range(1500):
        lstm(x)[0].sum().backward()
    signal_stack = (ctypes.c_size_t * 3)()  # stack_t, which begins with the address
    ctypes.CDLL(None).sigaltstack(None, signal_stack)
assert p.method == "timer" and signal_stack[0]
"""


@needs_timer
def test_alarms_inside_the_lstm_kernel_leave_the_heap_whole():
    # In a new process that ignores PYTHONFAULTHANDLER: pytest's faulthandler hides the fault.
    assert subprocess.run([sys.executable, "-E", "-c", LSTM_UNDER_ALARMS]).returncode == 0


def test_outside_the_main_thread_and_nested():
    def work():
        with rlnb.profile() as p, p.span("work"):
            until_sampled(p)
        return p

    before = process_state()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result().seconds["work"] > 0
    with rlnb.profile() as outer:
        assert work().seconds["work"] > 0
        until_sampled(outer)
    assert process_state() == before


def test_it_keeps_no_frame_alive_and_does_not_grow(method):
    def work():
        tensor = torch.zeros(1)
        with rlnb.profile(interval=0.001) as p:
            until_sampled(p, 100)
        return p, weakref.ref(tensor)

    gc.disable()
    try:
        p, tensor = work()
        assert tensor() is None
    finally:
        gc.enable()
    assert len(p._seconds) <= 2


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_a_compiled_function_is_compiled_once(method):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    @torch.compile(backend=backend)
    def function(x):
        y = x.sin()
        time.sleep(0.02)  # A graph break: signals arrive while the compiler watches for frames.
        return y.cos()

    x = torch.randn(3)
    function(x)
    before = len(graphs), dict(torch._dynamo.utils.counters["frames"])
    with rlnb.profile() as p:
        while p.samples < 5:
            torch.testing.assert_close(function(x), x.sin().cos())
    assert (len(graphs), dict(torch._dynamo.utils.counters["frames"])) == before


def test_it_says_when_other_processes_ran(monkeypatch):
    monkeypatch.setattr(multiprocessing, "active_children", list)  # Other tests may leave some.
    with rlnb.profile() as alone:
        until_sampled(alone)
    with rlnb.profile() as p:
        worker = multiprocessing.get_context("spawn").Process(target=time.sleep, args=(0.1,))
        worker.start()
        worker.join()
    assert not alone.other_processes
    assert any("Other processes" in note for note in p.notes)


def test_it_notices_a_worker_that_it_never_waits_for():
    worker = multiprocessing.get_context("spawn").Process(target=time.sleep, args=(60,))
    worker.start()
    try:
        with rlnb.profile() as p:
            pass
    finally:
        worker.terminate()
        worker.join()
    assert p.other_processes


@pytest.fixture
def queue(monkeypatch):
    """A stand-in for CUDA: a list of seconds of queued work, which `synchronize` waits out."""
    queued = []

    def synchronize():
        while queued:
            time.sleep(queued[0])
            queued.clear()

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.accelerator, "synchronize", synchronize)
    return queued


def test_queued_device_work_is_inside_the_block_and_its_span(queue, method):
    queue.append(0.01)
    with rlnb.profile() as p:
        assert not queue
        with p.span("kernel"):
            queue.append(0.1)
        assert not queue
        queue.append(0.1)
    assert not queue
    assert p.total >= 0.2
    assert p.seconds["kernel"] > 0.05 or method == "thread"  # A busy machine can starve a watcher.
    assert any("GPU" in note for note in p.notes)


@needs_timer
def test_each_sample_waits_for_the_device_but_not_during_a_capture(queue, monkeypatch):
    with rlnb.profile() as p:
        queue.append(0.01)
        until_sampled(p)
        assert not queue
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        queue.append(0.01)
        until_sampled(p)
        assert queue


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_real_kernel_ends_inside_its_span():
    x = torch.randn(4096, 4096, device="cuda")
    with rlnb.profile() as p, p.span("matmul"):
        for _ in range(50):
            x @ x
    assert torch.cuda.current_stream().query()
    assert p.shares["matmul"] > 0.5 and p.gpu_wait > 0


def test_the_display_shows_every_phase_and_keeps_names_as_text(monkeypatch):
    name = "<b>$x^$</b>"
    with rlnb.profile() as p, p.span(name):
        until_sampled(p)
    assert [label.get_text() for label in p.plot().axes[0].get_yticklabels()][:-1] == list(PHASES)
    assert name not in _report.html(p) and "&lt;b&gt;$x^$" in _report.html(p)
    assert "too few samples" in repr(p)

    shown = []
    monkeypatch.setattr("IPython.display.display", shown.append)
    p._ipython_display_()
    assert [item.text for item in shown] == ["Profile by phase", "Chart of the time in each phase"]
    assert shown[1].png.startswith(b"\x89PNG")


def test_misuse_names_the_cure():
    for interval in [0, -1, "fast", float("nan"), lambda: None]:
        with pytest.raises(ValueError, match="seconds between samples"):
            rlnb.profile(interval)
    p = rlnb.profile()
    with pytest.raises(RuntimeError, match="belongs inside"), p.span("early"):
        pass
    with p:
        with pytest.raises(RuntimeError, match=r"after its .* block ends"):
            _ = p.shares
        with pytest.raises(TypeError, match="with a string"), p.span(3):
            pass
    with pytest.raises(RuntimeError, match="runs once"), p:
        pass
