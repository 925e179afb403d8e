import pytest

from rlnb.lab import Disagreement, compare
from rlnb.lessons import targets as lesson
from rlnb.targets import SoftUpdate


@pytest.mark.parametrize(
    "benchmark", [b for b in lesson.BENCHMARKS if "1024" not in b.title], ids=lambda b: b.name
)
def test_all_contenders_agree(benchmark):
    result = compare(benchmark.make(), benchmark.baseline, benchmark.check, seconds=0.01, rounds=1)
    assert not result.errors
    assert result.speedup("rlnb") > 0


def test_the_race_notices_an_update_that_does_nothing(monkeypatch):
    monkeypatch.setattr(SoftUpdate, "step", lambda self: None)
    with pytest.raises(Disagreement, match="'rlnb' disagrees"):
        compare(lesson.candidates(8), seconds=0.01, rounds=1)
