"""Amdahl's law, applied to the stock calls that a profile caught."""

import linecache
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from rlnb.lab.profiler._phases import Sample
from rlnb.lab.profiler._techniques import TECHNIQUES


def amdahl(share: float, speedup: float = math.inf) -> float:
    """The gain of a whole program when `share` of its time runs `speedup` times faster.

    gain = 1 / (1 - share + share / speedup)
    """
    if not 0 <= share <= 1:
        raise ValueError(f"share is a fraction of the time, from 0 to 1; got {share!r}.")
    if not speedup > 0:
        raise ValueError(f"speedup is a positive ratio, such as 2.0; got {speedup!r}.")
    left = 1 - share + share / speedup
    return 1 / left if left else math.inf


@dataclass(frozen=True)
class Advice:
    """What one technique could do for the profiled loop."""

    technique: str
    share: float  # of the whole time: all the work that the technique touches
    overhead: float  # of the whole time: that work, less the layers and their backward pass
    file: str  # with `line` and `source`, the user's call that did most of that work
    line: int
    source: str
    change: str

    @property
    def ceiling(self) -> float:
        """The gain of the whole loop if that work took no time at all."""
        return amdahl(self.share)


def advise(shares: Mapping[Sample, float]) -> dict[str, Advice]:
    """Advice by technique, the highest ceiling first."""
    converted = {sample.line for sample in shares if sample.converted}
    found: dict[str, dict[Sample, float]] = defaultdict(dict)
    for sample, share in shares.items():
        if sample.technique in TECHNIQUES and sample.phase != "env":
            is_done = sample.technique == "non_functional" and sample.line in converted
            if not is_done:
                found[sample.technique][sample] = share
    advice = [_advice(technique, own, shares) for technique, own in found.items()]
    return {entry.technique: entry for entry in sorted(advice, key=lambda entry: -entry.share)}


def _advice(technique: str, own: dict[Sample, float], every: Mapping[Sample, float]) -> Advice:
    share = _total(own)
    if technique == "non_functional" and _total(own, "loss"):
        # A network that runs once instead of twice is also differentiated once.
        share += _total(every, "backward") * _total(own, "loss") / _total(every, "loss")
    by_line: dict[tuple[str, int], float] = defaultdict(float)
    for sample, part in own.items():
        by_line[sample.line or ("", 0)] += part
    file, line = max(by_line, key=by_line.__getitem__)
    overhead = sum(part for sample, part in own.items() if not sample.in_layer)
    source = linecache.getline(file, line).strip()
    change = TECHNIQUES[technique].change
    # A sum of fractions can round to just above 1.
    return Advice(technique, min(share, 1), min(overhead, 1), file, line, source, change)


def _total(shares: Mapping[Sample, float], phase: str = "") -> float:
    return sum(share for sample, share in shares.items() if sample.phase.startswith(phase))
