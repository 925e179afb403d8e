"""Each workload that a lesson puts on the GPU builds on a second device, runs and agrees there."""

import inspect
from functools import partial

import pytest

import rlnb
from rlnb.benchmarks.rows import ROWS
from rlnb.lab import _comparison
from rlnb.lessons.recurrent import across_resets


def unwrapped(make):
    make = partial(make)  # A partial of a partial is flattened.
    return make.func, inspect.signature(make.func).bind_partial(*make.args, **make.keywords)


def one_benchmark_for_each_workload():
    found = {}
    for benchmark in [*ROWS, rlnb.lab.Benchmark("resets", "", across_resets)]:
        function, given = unwrapped(benchmark.make)
        if "device" in given.signature.parameters:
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
    function, given = unwrapped(row.make)
    given.arguments["device"] = device
    if "steps" in given.signature.parameters:  # Each operation is slow here.
        given.arguments["steps"] = 12
    result = rlnb.compare(function(*given.args, **given.kwargs), row.baseline, row.check)
    assert result.errors == {}
