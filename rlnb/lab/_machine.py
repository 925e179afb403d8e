"""The state of the process that a measurement depends on: recorded, set and restored."""

import io
import logging
import platform
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from rlnb._devices import accelerator_in_use
from rlnb._internals.threads import swap_thread_limit
from rlnb.seeding import seed_everything


def start(seed: int = 0) -> torch.device:
    """Prepare a notebook for a lesson, and return the GPU if there is one, else the CPU.

    This seeds torch, NumPy and `random`, silences TorchRL's progress log, and sets torch to one
    thread, so that a ratio does not depend on the number of cores. It also turns off cuDNN's
    TF32, whose coarser rounding would fail the check that candidates agree.
    """
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    # Colab also has the old `gym`, which prints a notice when TorchRL first imports it.
    with suppress(ImportError), redirect_stderr(io.StringIO()):
        import_module("gym")
    seed_everything(seed)
    torch.set_num_threads(1)
    swap_thread_limit(1)
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def describe_machine() -> dict[str, Any]:
    """The hardware and the versions that a figure was measured with."""
    return {
        "cpu": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_initialized() else None,
        "threads": torch.get_num_threads(),
        "system": platform.system(),
        "python": platform.python_version(),
        **{name: _version(name) for name in ("torch", "torchrl", "tensordict", "rlnb")},
    }


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:  # a clone on `sys.path`
        return "not installed"


def summarise_machine(machine: dict[str, Any]) -> str:
    hardware = " + ".join(filter(None, [machine["cpu"], machine["gpu"]]))
    threads = "1 thread" if machine["threads"] == 1 else f"{machine['threads']} threads"
    return f"{hardware}, {threads}, torch {machine['torch']}, torchrl {machine['torchrl']}"


def synchronise() -> None:
    """Wait for the work queued on a GPU. Without this, a clock measures only the queueing."""
    if accelerator_in_use():
        torch.accelerator.synchronize()


@contextmanager
def using_threads(threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    limit = swap_thread_limit(threads or before)
    try:
        yield
    finally:
        swap_thread_limit(limit)
        torch.set_num_threads(before)
