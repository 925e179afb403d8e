"""Each workload that a lesson puts on the GPU builds on a second device, runs and agrees there."""

import inspect
from functools import partial

import pytest

import rlnb
from rlnb.lab import _comparison
from rlnb.lessons import gather


def one_benchmark_for_each_workload():
    found = {}
    for benchmark in gather("BENCHMARKS"):
        function = benchmark.make
        while isinstance(function, partial):
            function = function.func
        if "device" in inspect.signature(function).parameters:
            found.setdefault(function, benchmark)
    return list(found.values())


@pytest.fixture(autouse=True)
def _no_timing(monkeypatch):
    def call_each_again(candidates, *_):
        for candidate in candidates.values():
            candidate.prepare()()
        return {name: [1.0] for name in candidates}, {}

    monkeypatch.setattr(_comparison, "time_interleaved", call_each_again)


@pytest.mark.parametrize("row", one_benchmark_for_each_workload(), ids=lambda row: row.name)
def test_a_workload(device, row):
    result = rlnb.compare(row.make(device=device), row.baseline, row.check)
    assert result.errors == {}
