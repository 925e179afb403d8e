"""`count`: what a call does, in numbers that have no noise."""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from rlnb._internals.dispatch import TorchDispatchMode, tree_leaves
from rlnb.lab._display import html_table
from rlnb.lab._timing import Candidates, as_candidates
from rlnb.seeding import rewinding_randomness


@dataclass(frozen=True)
class Count:
    python_calls: int  # calls of functions written in Python
    operations: int  # tensor operations dispatched; a foreach call is one
    allocations: int  # new storages that those operations returned
    bytes: int
    by_operation: Counter[str]


class Counts(dict[str, Count]):
    """A `Count` for each name. In a notebook it shows as a table."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(f"Counts for {', '.join(self)}")  # the numbers differ between versions

    def _repr_html_(self) -> str:
        rows = [
            {
                "candidate": name,
                "Python calls": tally.python_calls,
                "tensor operations": tally.operations,
                "allocations": tally.allocations,
                "bytes allocated": tally.bytes,
                "most frequent": ", ".join(
                    f"{operation} ×{times}"
                    for operation, times in tally.by_operation.most_common(3)
                ),
            }
            for name, tally in self.items()
        ]
        return html_table(rows, "The work in one call")


def count(candidates: Candidates) -> Counts:
    """Count the Python calls, tensor operations and allocations of each candidate.

    Each is called three times: to fill its caches, to count operations, and to count calls.
    """
    counts = Counts()
    with rewinding_randomness():
        for name, candidate in as_candidates(candidates).items():
            candidate.prepare()()
            call, counter = candidate.prepare(), KernelCounter()
            with counter:
                call()
            counts[name] = Count(
                _count_python_calls(candidate.prepare()),
                counter.operations.total(),
                len(counter.sizes),
                sum(counter.sizes),
                counter.operations,
            )
    return counts


class KernelCounter(TorchDispatchMode):
    """Tallies the tensor operations that run inside a `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: Counter[str] = Counter()
        self.sizes: list[int] = []
        self.random_numbers = 0

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        given = _storages((args, kwargs))
        result = operation(*args, **(kwargs or {}))
        self.operations[operation.overloadpacket.__name__] += 1
        self.sizes += [size for address, size in _storages(result).items() if address not in given]
        if torch.Tag.nondeterministic_seeded in operation.tags:
            self.random_numbers += tree_leaves(result)[0].numel()
        return result


def _storages(tree: Any) -> dict[int, int]:
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    storages = [t.untyped_storage() for t in tensors if t.layout == torch.strided]
    return {storage.data_ptr(): storage.nbytes() for storage in storages if storage.nbytes()}


def _count_python_calls(call: Callable[[], Any]) -> int:
    calls = 0

    def tally(frame: Any, event: str, argument: Any) -> None:
        nonlocal calls
        calls += event == "call"

    before = sys.getprofile()
    sys.setprofile(tally)
    try:
        call()
    finally:
        sys.setprofile(before)
    return calls
