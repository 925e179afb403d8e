"""Amdahl's law, applied to the stock calls that a profile caught."""

import linecache
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rlnb.lab.profiler._edits import Edit, Place, Sources, add_fused, use_rlnbs
from rlnb.lab.profiler._phases import Call, Sample
from rlnb.lab.profiler._techniques import TECHNIQUES, is_stock, serves

Shares = Mapping[Sample, float]

_UPDATE_PHASES = ("loss layers", "loss overhead", "backward", "optimizer", "target update")
_OUTSIDE_AN_UPDATE = ("env", "wrapper", "collection", "replay buffer")

# A layer's time is arithmetic, which stays, and the cost of calling it, which a fast path cuts.
# Samples cannot tell the two apart. But calling costs at most this part of a layer's time,
_CALLING_IN_A_LAYER = 0.6
# and, however large the layers are, at most this much for each second of overhead around them.
_CALLING_PER_OVERHEAD = {"capture": 0.45, "collect": 0.1, "non_functional": 0.2, "rollout": 0.1}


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
    """What one technique could do for the profiled loop, and what to change."""

    technique: str
    share: float  # of the whole time: all the work that the technique touches
    overhead: float  # of the whole time: that work, less the layers and their backward pass
    file: str  # with `line` and `source`, the line to change, or else the call that did the work
    line: int
    source: str
    change: str  # what the line should read; words, if there are no `edits`
    edits: tuple[Edit, ...] = ()  # every line to change, that one first

    @property
    def ceiling(self) -> float:
        """The gain of the whole loop if that work took no time at all."""
        return amdahl(self.share)

    @property
    def expected(self) -> float:
        """The gain to expect of the whole loop, from the technique's usual speed-up. A guide."""
        calling = min(
            _CALLING_IN_A_LAYER * (self.share - self.overhead),
            _CALLING_PER_OVERHEAD.get(self.technique, 0) * self.overhead,
        )
        return amdahl(self.overhead + calling, TECHNIQUES[self.technique].speedup)


def advise(shares: Shares, calls: Mapping[int, Call], sources: Sources) -> dict[str, Advice]:
    """Advice by technique, the highest expected gain first."""
    found: dict[str, dict[Sample, float]] = defaultdict(dict)
    for sample, share in shares.items():
        technique, call = sample.technique, calls.get(sample.call)
        if technique not in TECHNIQUES or call is None or sample.phase == "env":
            continue
        if serves(technique, call.subject):
            found[technique][sample] = share
    advice = []
    for technique, own in found.items():
        subjects = [calls[sample.call].subject for sample in own]
        edits = _edits(technique, subjects, _busiest_first(own), sources)
        advice.append(_advice(technique, own, shares, edits, type(subjects[0]).__name__))
    advice += _capture_advice(shares, sources)
    return {entry.technique: entry for entry in sorted(advice, key=lambda entry: -entry.expected)}


def _edits(technique: str, subjects: list[Any], lines: list[Place], sources: Sources) -> list[Edit]:
    edits: list[Edit] = []
    if technique in ("rollout", "sampler"):
        method = "rand" if technique == "sampler" else technique
        edits = [edit for line in lines for edit in sources.method_to_function(line, method)]
    elif not TECHNIQUES[technique].classes:
        edits = sources.where_called(technique, use_rlnbs(technique))
    for cls in dict.fromkeys(map(type, subjects)):
        if is_stock(cls, technique):
            rewrite = add_fused if technique == "fused" else use_rlnbs(cls.__name__)
            edits += sources.where_called(cls.__name__, rewrite)
    return list(dict.fromkeys(edits))


def _advice(technique: str, own: Shares, every: Shares, edits: list[Edit], cls: str = "") -> Advice:
    share = _total(own)
    if technique == "non_functional" and _total(own, "loss"):
        # A network that runs once instead of twice is also differentiated once.
        share += _total(every, "backward") * _total(own, "loss") / _total(every, "loss")
    overhead = sum(part for s, part in own.items() if not s.in_layer and s.phase != "backward")
    if edits:
        first = edits[0]
    else:
        file, line = _busiest_first(own)[0]
        source = linecache.getline(file, line).strip()
        first = Edit(file, line, source, TECHNIQUES[technique].in_words.format(cls))
    # A sum of fractions can round to just above 1.
    return Advice(technique, min(share, 1), min(overhead, 1), *first, tuple(edits))


def _capture_advice(shares: Shares, sources: Sources) -> list[Advice]:
    eager = {sample: share for sample, share in shares.items() if not sample.captured}
    if not _total(eager, "backward"):
        return []
    if function := update_function(eager):
        own = {sample: share for sample, share in eager.items() if function in sample.functions}
    else:
        own = {sample: share for sample, share in eager.items() if sample.phase in _UPDATE_PHASES}
    # A replay still calls the optimizer and the target updater.
    own = {s: share for s, share in own.items() if s.phase not in ("optimizer", "target update")}
    edits = sources.capture(function) if function else []
    return [_advice("capture", own, shares, edits)]


def update_function(shares: Iterable[Sample]) -> Place | None:
    """The user's innermost function that learns from a batch, and neither collects nor draws it."""
    phases: dict[Place, set[str]] = defaultdict(set)
    for sample in shares:
        for function in sample.functions:
            phases[function].add(sample.phase)
    for sample in (sample for sample in shares if sample.phase == "backward"):
        for function in reversed(sample.functions):
            seen = phases[function]
            if seen > {"backward", "optimizer"} and seen.isdisjoint(_OUTSIDE_AN_UPDATE):
                return function
    return None


def _busiest_first(shares: Shares) -> list[Place]:
    by_line: dict[Place, float] = defaultdict(float)
    for sample, share in shares.items():
        by_line[sample.line or ("", 0)] += share
    return sorted(by_line, key=lambda line: -by_line[line])


def _total(shares: Shares, phase: str = "") -> float:
    return sum(share for sample, share in shares.items() if sample.phase.startswith(phase))
