"""The replay rows of `python -m rlnb bench`."""

from functools import partial

from torchrl.data import LazyMemmapStorage

from rlnb.lab import Benchmark
from rlnb.lessons.replay import _workloads as work


def _growth(name: str, what: str, large: int, prioritized: bool, target: float | None) -> Benchmark:
    title = f"{what}: rlnb at {large:,} rows, against rlnb at 10,000"
    make = partial(work.slicing_at_two_sizes, 10_000, large, prioritized)
    return Benchmark(f"replay/{name}", title, make, target, baseline="small buffer")


BENCHMARKS = [
    Benchmark("replay/sample", "Sample 256 of 100,000 rows", work.sampling, target=2.2),
    Benchmark("replay/extend", "Extend by 4 rows", work.extending, target=5),
    Benchmark("replay/slices", "Extend, then sample 32 slices of 8", work.slicing, target=6),
    _growth("slices-growth", "Extend, then slices", 1_000_000, False, 0.6),
    Benchmark(
        "replay/prioritized",
        "Prioritized sample and update at 1,000,000 rows, against a uniform sample",
        work.prioritizing,
        target=0.35,
        baseline="torchrl uniform",
    ),
    _growth("prioritized-slices-growth", "Extend, then prioritized slices", 1_000_000, True, None),
    Benchmark("replay/prefetch", "Sample 256 rows with prefetch=3", work.prefetching),
    Benchmark("replay/epoch", "Write 2,048 rows, and read them in 32 minibatches", work.epoch),
    Benchmark(
        "replay/memmap",
        "Sample 256 of 100,000 memory-mapped rows",
        partial(work.sampling, storage=LazyMemmapStorage),
    ),
    Benchmark(
        "replay/wide",
        "Sample 256 rows with two observations of 7,056 numbers",
        partial(work.sampling, rows=2_000, width=84 * 84),
    ),
    Benchmark("replay/lanes", "Extend and sample a storage of two dimensions", work.in_lanes),
]
