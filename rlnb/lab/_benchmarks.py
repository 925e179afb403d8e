"""A named workload that `python -m rlnb bench` can run."""

from collections.abc import Callable
from dataclasses import dataclass

from rlnb.lab._agreement import Check
from rlnb.lab._comparison import Baseline, Comparison, compare
from rlnb.lab._timing import Candidates


@dataclass(frozen=True)
class Benchmark:
    """`make()` returns candidates, one of them named "rlnb"."""

    name: str
    title: str
    make: Callable[[], Candidates]
    baseline: Baseline = None
    check: bool | Check = True
    device: str = "cpu"
    seconds: float = 2.0
    rounds: int | None = None

    def run(self, seconds: float | None = None) -> Comparison:
        """Build the workload and measure it on one thread."""
        return compare(
            self.make(),
            self.baseline,
            self.check,
            seconds=seconds or self.seconds,
            rounds=self.rounds,
            threads=1,
            title=self.title,
        )
